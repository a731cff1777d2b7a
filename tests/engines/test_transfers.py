"""Every backend and mode, unequal parallelism, and other kinds of cache: each against one plain engine."""

from functools import partial

import pytest

from tests.support import sabotage
from tests.support.checkpoints import checkpoint
from tests.support.media import IDS, tokens
from tests.support.parity import Pair, assert_same, assert_split, pair
from tests.support.servers import CPU_FLAGS, ROOT, plain
from tests.support.verify import assert_verified

pytestmark = pytest.mark.full

NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}}
CHUNKED = {"max_num_batched_tokens": 100, "max_num_seqs": 16}  # so that KV moves while it is computed
SMALL_BUFFER = {"backend": "p2p", "buffer_size": "128KiB"}  # a page of all layers has 64 KiB


def role(**engine):
    return {"engine": CHUNKED | engine}


def exercise(servers, transport):
    """Short and tail prompts, all at once; then one whose start decode has cached."""
    for _, trace in servers.at_once([partial(servers.complete, tokens(n, n)) for n in (2, 32, 33, 100, 333)]):
        assert_split(trace, transport=transport)
    answer, trace = servers.complete(tokens(333, 333) + tokens(1, 40))
    assert_split(trace, transport=transport)
    servers.split.wait_until_idle()
    return answer, trace


@pytest.fixture(scope="module")
def llama():
    with plain(checkpoint("llama"), CPU_FLAGS) as reference:
        yield reference


@pytest.mark.parametrize(
    ("transport", "args"),
    [
        pytest.param("mooncake", {"prefill": role(tensor_parallel_size=2)}, id="mooncake-tp2-to-tp1"),
        pytest.param("mooncake", {"decode": role(tensor_parallel_size=2)}, id="mooncake-tp1-to-tp2"),
        pytest.param(
            "mooncake",
            {
                "prefill": role(
                    pipeline_parallel_size=2, enforce_eager=False, compilation_config={"mode": 2, "backend": "eager"}
                )
            },
            id="mooncake-pp2-to-pp1",
        ),
        pytest.param("p2p", {"transfer": SMALL_BUFFER, "prefill": role(tensor_parallel_size=2)}, id="get-tp2-to-tp1"),
    ],
)
def test_parallelism(cluster, llama, transport, args):
    with cluster.split(llama.model, engine=CPU_FLAGS, **args) as split:
        _, trace = exercise(servers := Pair(split, llama.wait()), transport)
        assert trace["kv_tokens_transferred"] == 372 - 320
        answer, _ = servers.complete(prompt := tokens(13, 50), max_tokens=90, extra_body=IDS)
        split.wait_until_saved()
        assert servers.complete(prompt + answer["choices"][0]["token_ids"] + tokens(14, 10))[1]["pool_tokens"] == 96


@pytest.mark.parametrize(
    ("mode", "args"),
    [
        ("put", {"decode": role(tensor_parallel_size=2)}),
        ("put_async", {"prefill": {"replicas": 2}, "decode": {"replicas": 2}}),
    ],
)
def test_early_kv_waits_in_the_buffer_and_overflows_into_the_pool(cluster, llama, mode, args):
    with cluster.split(llama.model, engine=CPU_FLAGS, transfer=SMALL_BUFFER | {"mode": mode}, **args) as split:
        servers = Pair(split, llama.wait())
        assert_split(servers.complete(tokens(0, 20))[1], transport="p2p")
        assert split.status()["connectors"][0]["kv_bytes_spilled"] == 0
        _, trace = exercise(servers, "p2p")
        assert split.status()["connectors"][0]["kv_bytes_spilled"] > 2 * trace["kv_bytes"] * 0.9


def test_ngram_speculation_on_decode(cluster, llama):
    with cluster.split(llama.model, engine=CPU_FLAGS, decode=role(**NGRAM)) as split:
        servers = Pair(split, llama.wait())
        exercise(servers, "mooncake")
        repeating = {"max_tokens": 40, "extra_body": {"allowed_token_ids": [700, 701]}}
        assert_split(servers.complete([700, 701, 701] * 12, **repeating)[1])


def test_auto_falls_back_to_p2p_in_one_line_when_mooncake_cannot_load(cluster, llama, tmp_path):
    (tmp_path / "mooncake.py").write_text("raise ImportError('libibverbs.so.1: cannot open shared object file')")
    with cluster.split(llama.model, engine=CPU_FLAGS, environment={"PYTHONPATH": f"{tmp_path}:{ROOT}"}) as split:
        exercise(Pair(split, llama.wait()), "p2p")
    lines = [
        line for log in cluster.logs.glob("worker-*.err") for line in log.read_text().splitlines() if "ibverbs" in line
    ]
    assert len(lines) == 1 and "KV will move by p2p" in lines[0]


def test_a_stock_connector(cluster, llama):
    connector = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
    with cluster.split(llama.model, engine=CPU_FLAGS, transfer={"backend": "vllm", "connector": connector}) as split:
        exercise(Pair(split, llama.wait()), "NixlConnector")
        passed, skipped = assert_verified(split)
        assert "cached prefix" in passed and "prefix from a pool" in skipped


def in_step(servers, prompt):
    """vLLM's own prefill and decode kernels for GDN differ by bfloat16's rounding.

    Our decode worker computes the last prompt token. So the single engine is made to generate that one.
    """

    def send(server):
        ours = server is servers.split
        options = {
            "temperature": 0,
            "logprobs": 2 if servers.tolerance < 0.01 else 0,
            "extra_body": {"allowed_token_ids": [700]},
        }
        return server.openai.completions.create(
            model=server.model, prompt=prompt + [700] * ours, max_tokens=7 - ours, **options
        )

    ours, theirs = servers.both(send)
    assert_same(
        ours.choices[0].logprobs.top_logprobs,
        theirs.choices[0].logprobs.top_logprobs[1:],
        servers.tolerance,
        "response.choices",
    )
    return ours, servers.split.trace(ours.id)


# Plain vLLM needs this, as its CPU kernel for rotary embeddings is wrong for MLA. test_cpu_answers.py goes without.
MLA = {"block_size": 16, "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
GDN = {"dtype": "bfloat16", "max_model_len": 2048}
TP2 = {"prefill": {"engine": {"tensor_parallel_size": 2}}}


@pytest.mark.parametrize(
    ("model", "engine", "args", "compare", "lengths"),
    [
        pytest.param(
            "sliding_window", {}, {"prefill": role()}, Pair.complete, (2, 48, 49, 65, 81, 333), id="sliding-window"
        ),
        pytest.param("mla", MLA, TP2, Pair.complete, (2, 16, 17, 18, 333), id="mla-tp2-to-tp1"),
        pytest.param("gdn", GDN | {"max_num_batched_tokens": 600}, {}, in_step, (2, 100, 544, 545, 1200), id="gdn"),
        # Two ranks sum in another order, which moves logprobs by a few of bfloat16's steps of 0.03.
        pytest.param(
            "gdn", GDN | {"block_size": 1088}, TP2 | {"tolerance": 0.15}, in_step, (2, 100, 1200), id="gdn-tp2-to-tp1"
        ),
    ],
)
def test_other_caches_match_and_a_corrupt_page_does_not(cluster, model, engine, args, compare, lengths):
    with pair(cluster, checkpoint(model), CPU_FLAGS | engine, decode={"engine": sabotage.ENGINE}, **args) as servers:
        for prompt in [*(tokens(n, n) for n in lengths), tokens(lengths[-1], lengths[-1]) + tokens(1, 40)]:
            assert_split(compare(servers, prompt)[1])
            servers.split.wait_until_idle()
        with sabotage.sabotage(cluster, "corrupt"), pytest.raises(AssertionError, match=r"response\.choices"):
            compare(servers, tokens(7, 33))
