"""How long decode waits for the KV of 1,024 tokens after prefill has ended: computed in four chunks, and in one."""

from benchmarks.figures import spread
from benchmarks.stacks import ray_epd
from tests.support.media import tokens

ROUNDS, TOKENS = 5, 1024


def run():
    four, one = _waits(TOKENS // 4), _waits(TOKENS)
    return {"four_chunks_ms": four, "one_chunk_ms": one, "ratio": round(four["median"] / one["median"], 2)}


def _waits(chunk):
    waits = []
    with ray_epd(encoder={"replicas": 0}, prefill={"engine": {"max_num_batched_tokens": chunk}}) as split:
        for n in range(ROUNDS + 1):
            answer = split.openai.completions.create(model=split.model, prompt=tokens(n, TOKENS + 1), max_tokens=1)
            trace = split.trace(answer.id)
            assert (trace["kv_tokens_transferred"], trace["recomputes"]) == (TOKENS, 0)
            ends = {stage["name"]: stage["end_ms"] for stage in trace["stages"]}
            waits.append(ends["transfer"] - ends["prefill"])
    return spread(waits[1:])
