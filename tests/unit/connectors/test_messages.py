"""The protocol is explicit: each call names its replies, and each server refuses what is not meant for it."""

import asyncio
import re

import msgspec
import pytest

from ray_epd.actors.fleet.registry import Registry
from ray_epd.actors.worker.jobs import Jobs
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.plugin_params import KVParams
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.rpc.wire import CallError, Peers, listen

WHERE = {"worker": m.Address("127.0.0.1", 1, ""), "job": "j", "tokens": 5}
KINDS_OF_KV = [m.PendingKV(**WHERE), m.HeldKV(**WHERE, tables=((3, 1),), cached_tokens=2), m.StockKV(params={"a": 1})]


def descendants(kind):
    return {found for child in kind.__subclasses__() for found in (child, *descendants(child))}


def test_the_wire_decodes_every_message():
    assert descendants(m.Message) == set(m.ALL)


def test_every_message_is_a_call_that_names_its_replies_or_one_of_those_replies():
    replies = {kind: kind.__doc__.partition("Replies:")[2] for kind in m.ALL if "Replies:" in (kind.__doc__ or "")}
    named = set(re.findall(r"\w+", " ".join(replies.values())))
    others = {kind for kind in m.ALL if kind not in replies and kind.__name__ not in named}
    assert others == {m.Prefilled, m.PendingKV, m.Outputs}  # a base, a part of a Job, and the wire's own


@pytest.mark.parametrize("kv", KINDS_OF_KV, ids=lambda kv: type(kv).__name__)
def test_a_job_keeps_the_kind_of_its_kv_on_the_wire(kv):
    job = m.Job(id="d", stage="decode", request=[], kv=kv)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(job), type=m.Job) == job


@pytest.mark.parametrize("kv", KINDS_OF_KV[:2], ids=lambda kv: type(kv).__name__)
def test_the_plugin_gets_the_kind_of_kv_that_the_job_had(kv):
    assert KVParams.load(KVParams(source=kv).dump()).source == kv


SERVERS = {
    "worker": lambda: Jobs().handle,
    "connector": lambda: PoolServer(4096, None).handle,
    "fleet": lambda: Registry().handle,
    "proxy": lambda: lambda message, _: Observer(Membership(), "replica").answer(message),
}


@pytest.mark.parametrize("server", SERVERS)
def test_a_call_of_another_conversation_is_an_error(server):
    async def main():
        await Peers().call(await listen("127.0.0.1", SERVERS[server]()), m.Pair("name"))

    with pytest.raises(CallError, match="does not answer Pair"):
        asyncio.run(main())
