"""Time to the first token of two questions about one image, on SmolVLM with two workers of each kind."""

import time
from statistics import median

from tests.support.media import ask, image
from tests.support.servers import SMOLVLM, SMOLVLM_FLAGS, Cluster

ROUNDS = 6
LONG = "Say what stands in each corner, which colour is the brightest, which is the darkest, and which you would pick. "


def run():
    two = {role: {"replicas": 2} for role in ("prefill", "decode")}
    with Cluster() as cluster, cluster.split(SMOLVLM, engine=SMOLVLM_FLAGS, routing={}, **two) as split:
        _first_token(split, ROUNDS * 2, "Warm up.")
        questions = {"short": "Which colours?", "long": LONG * 3}
        return {
            name: _summary([_round(split, 2 * n + i, question) for n in range(ROUNDS)])
            for i, (name, question) in enumerate(questions.items())
        }


def _round(split, seed, question):
    return _first_token(split, seed, "What is it?"), _first_token(split, seed, question)


def _first_token(split, seed, question):
    messages, began = ask(image(seed), question), time.monotonic()
    options = {"model": split.model, "max_tokens": 4, "logprobs": True, "stream": True}
    with split.openai.chat.completions.create(messages=messages, **options) as stream:
        arrivals = [(time.monotonic() - began, chunk.id) for chunk in stream if chunk.choices[0].logprobs]
    split.wait_until_idle()
    trace = split.trace(arrivals[0][1])
    return arrivals[0][0], trace["route"]["prefill"] or trace["route"]["decode"]


def _summary(rounds):
    return {
        "first_s": round(median(first for (first, _), _ in rounds), 2),
        "second_s": round(median(second for _, (second, _) in rounds), 2),
        "ratios": [round(second / first, 3) for (first, _), (second, _) in rounds],
        "on_another_worker": sum(a != b for (_, a), (_, b) in rounds),
    }
