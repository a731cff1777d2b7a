"""Sends the same request to the split server and to plain vLLM, and compares all that a client can see."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.servers import plain

_DIFFERS_BY_NATURE = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "system_fingerprint"}


def assert_same(ours, theirs, tolerance=1e-3, path="response"):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for key in theirs.keys() - _DIFFERS_BY_NATURE:
            assert_same(ours[key], theirs[key], tolerance, f"{path}.{key}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), path
        for index, (our, their) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(our, their, tolerance, f"{path}[{index}]")
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, abs=tolerance), path
    else:
        assert ours == theirs, path


def assert_split(trace, encoded=0, reused=0, transport="mooncake"):
    """A right answer proves little, since a failed transfer is recomputed. This is the other half."""
    route = trace["route"]
    assert str(route["prefill"]).startswith("prefill") and route["decode"].startswith("decode"), trace
    assert trace["transport"] == transport and trace["kv_tokens_transferred"] > 0, trace
    assert (trace["recomputes"], trace["attempts"]) == (0, 1), trace
    assert (trace["media_encoded"], trace["media_reused"]) == (encoded, reused), trace
    assert trace["decoded_in_proxy"] is None, trace
    assert sum(stage["name"] == "encode" and stage["bytes"] > 0 for stage in trace["stages"]) == encoded, trace


class Pair:
    def __init__(self, split, reference, tolerance=1e-3):
        self.split, self.reference, self.tolerance = split, reference, tolerance

    def both(self, send):
        with ThreadPoolExecutor(2) as threads:
            return tuple(threads.map(send, (self.split, self.reference)))

    def same(self, send):
        """Returns our response and its trace."""
        ours, theirs = self.both(send)
        assert_same(ours, theirs, self.tolerance)
        return ours, self.split.trace(ours["id"])

    def chat(self, messages, **options):
        defaults = {"model": self.split.model, "max_tokens": 6, "temperature": 0, "logprobs": True}
        return self.same(lambda s: s.openai.chat.completions.create(messages=messages, **defaults | options).to_dict())

    def complete(self, prompt, our_headers=None, **options):
        options = {"model": self.split.model, "max_tokens": 6, "temperature": 0, "logprobs": 1} | options

        def send(server):
            headers = {"extra_headers": our_headers} if server is self.split else {}
            return server.openai.completions.create(prompt=prompt, **headers | options).to_dict()

        return self.same(send)

    def at_once(self, calls):
        with ThreadPoolExecutor(len(calls)) as threads:
            return list(threads.map(lambda call: call(), calls))


@contextmanager
def pair(cluster, model, engine, api=None, tolerance=1e-3, **args):
    with (
        plain(model, engine | (api or {})) as reference,
        cluster.split(model, engine=engine, api=api or {}, **args) as split,
    ):
        yield Pair(split, reference.wait(), tolerance)
