"""The pure parts of `epd verify`: its plan, its judgement, and what it shows and saves."""

import asyncio
import json
import socket
from itertools import product
from pathlib import Path

import pytest
from msgspec.structs import replace

from ray_epd.app.cli import verify
from ray_epd.app.client.local_cluster import HOST
from ray_epd.app.proxy.observe.trace import RouteTaken, Trace
from ray_epd.app.proxy.routing import policy
from ray_epd.app.proxy.routing.cache_index import CacheIndex
from ray_epd.app.proxy.routing.policy import Pin
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.app.proxy.routing.snapshot import Snapshot, WorkerState
from ray_epd.app.proxy.verify import advice, evidence, logprobs, plan
from ray_epd.app.proxy.verify.logprobs import Generated
from ray_epd.configs import redact
from ray_epd.configs.schema import Config
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing
from ray_epd.connectors.messages import Member
from ray_epd.connectors.records import EngineFacts
from tests.support.verify import epd_verify

ENGINE = EngineFacts(
    dtype="bfloat16",
    kv_dtype="auto",
    quantization=None,
    block=16,
    chunk=2048,
    max_model_len=32768,
    caches_prefixes=True,
)
SPEC = CacheSpec(Hashing(16, "sha256"), (Group(0, 16, None, 1024),), "ns", pooled=True)


def fleet(encoders=1, prefills=1, decodes=1, nodes=1, spec=SPEC, modalities=("image",), **engine):
    counts = {"encoder": encoders, "prefill": prefills, "decode": decodes}
    workers = [
        Member(
            id=f"{role[0]}{n}",
            role=role,
            state="ready",
            node=f"node{n % nodes}",
            cache=None if role == "encoder" else spec,
        )
        for role, count in counts.items()
        for n in range(count)
    ]
    return plan.FleetFacts(workers, {worker.id: replace(ENGINE, **engine) for worker in workers}, modalities)


def planned(*args, **options):
    everything = plan.checks(fleet(*args, **options))
    skips = {skip.name: skip.reason for skip in everything if isinstance(skip, plan.Skip)}
    return [check for check in everything if isinstance(check, plan.Check)], skips


def test_every_pair_worker_encoder_and_pool_is_checked():
    checks, skips = planned(5, 3, 4, nodes=3)
    prefills, decodes = ["p0", "p1", "p2"], ["d0", "d1", "d2", "d3"]
    assert skips == {}
    for name in ("short prompt", "long prompt several chunks"):
        assert {c.workers for c in checks if c.name in name} == set(product(prefills, decodes))
    for name in ("whole request", "full page", "page and a token", "several chunks", "cached prefix"):
        assert {worker for c in checks if c.name == name for worker in c.workers} == {*prefills, *decodes}
    pools = [c for c in checks if c.kind == "pool"]
    assert sorted(c.reference for c in pools) == sorted(c.pin.decode for c in pools) == [*decodes, *prefills]
    assert {c.pin.pool for c in pools if "another node" in c.name} == {"node0", "node1", "node2"}
    alone = [c.pin for c in checks if c.kind == "media" and not c.pin.prefill]
    assert {pin.encoder for pin in alone} == {f"e{n}" for n in range(5)}
    assert {pin.decode for pin in alone} == {*prefills, *decodes}


def test_a_large_fleet_takes_few_rounds_and_no_worker_is_twice_in_one():
    checks, _ = planned(8, 24, 24, nodes=7)
    rounds = plan.rounds(checks)
    assert sum(map(len, rounds)) == len(set(checks)) == len(checks) > 1200
    assert len(rounds) < 2 * 24 + 20
    for side_by_side in rounds:
        workers = [worker for check in side_by_side for worker in check.workers]
        assert len(workers) == len(set(workers))


@pytest.mark.parametrize(("length", "block"), list(product((16, 64, 384, 1024, 4096), (16, 576))))
def test_every_prompt_fits_the_model(length, block):
    spec = replace(SPEC, groups=(Group(0, block, None),))
    checks, skips = planned(spec=spec, max_model_len=length, block=block, chunk=128)
    assert all(c.modality or 2 <= c.tokens <= length - plan.STEPS - 1 for c in checks)
    assert all(c.pin.prefix % block == 0 and c.pin.prefix + 2 <= c.tokens for c in checks if c.pin.prefix)
    assert all(c.tokens - 1 > 128 for c in checks if c.name == "several chunks")
    names = {c.name for c in checks} | skips.keys()
    assert names >= {"short prompt", "full page", "several chunks", "cached prefix", "prefix from a pool"}


@pytest.mark.parametrize(
    ("options", "skipped", "kinds"),
    [
        ({"prefills": 0}, {"hand-off", "prefix from a pool"}, {"whole", "media"}),
        ({"prefills": 0, "encoders": 0}, {"hand-off", "prefix from a pool", "image"}, {"whole"}),
        ({"encoders": 0}, set(), {"whole", "hand-off", "pool", "media"}),
        ({"encoders": 0, "modalities": ()}, set(), {"whole", "hand-off", "pool"}),
        ({"spec": None}, {"prefix from a pool"}, {"whole", "hand-off", "media"}),
        (
            {"spec": None, "caches_prefixes": False},
            {"prefix from a pool", "cached prefix"},
            {"whole", "hand-off", "media"},
        ),
        ({"prefills": 0, "decodes": 0}, set(), set()),
    ],
)
def test_what_does_not_apply_is_skipped(options, skipped, kinds):
    checks, skips = planned(**options)
    assert (skips.keys(), {check.kind for check in checks}) == (skipped, kinds)


def test_a_pin_takes_its_workers_however_busy_and_no_others():
    workers = {role: [] for role in ("encoder", "prefill", "decode")}
    for member in fleet(1, 2, 2).workers:
        workers[member.role].append(WorkerState(member, jobs=1000 * member.id.endswith("1")))
    snapshot, demand = Snapshot(workers, {}, CacheIndex()), Demand(5)
    route = policy.pinned(demand, Pin("d1", "p1"), snapshot)
    assert (route.prefill.member.id, route.decode.member.id, route.use_encoders) == ("p1", "d1", False)
    assert policy.pinned(demand, Pin("p1", encoder="e0"), snapshot).prefill is None
    assert policy.pinned(demand, Pin("d1", "p1", "e7"), snapshot) is None


def steps(*tops):
    return [Generated(max(top, key=top.get), top) for top in tops]


def test_distance_is_the_mean_difference():
    ours, theirs = steps({1: -1.0, 2: -2.0}, {3: -0.5, 4: -3.0}), steps({1: -1.1, 2: -1.9}, {3: -0.5, 4: -2.8})
    assert logprobs.distance(ours, theirs) == logprobs.distance(theirs, ours) == pytest.approx(0.1)


def test_a_near_tie_may_fall_either_way():
    ours, theirs = steps({1: -1.0, 2: -1.01}, {5: -0.1}), steps({1: -1.01, 2: -1.0}, {6: -4.0})
    assert logprobs.distance(ours, theirs) == pytest.approx(0.01)


@pytest.mark.parametrize(
    "theirs",
    [[], steps({n: -5 - n % 100 / 50 for n in range(100, 120)}), [Generated(0, {0: float("nan")})]],
    ids=["nothing", "other tokens as unlikely", "nan"],
)
def test_answers_with_nothing_in_common_are_far_apart(theirs):
    assert logprobs.distance(steps({n: -5 - n / 50 for n in range(20)}), theirs) > 1


def test_the_tolerance_follows_the_coarsest_numbers_and_the_noise_but_not_a_fault():
    kinds = [{"dtype": "float32"}, {"dtype": "float16"}, {}, {"kv_dtype": "fp8"}]
    floors = [logprobs.floor([replace(ENGINE, dtype="float32"), replace(ENGINE, **kind)]) for kind in kinds]
    assert floors == sorted(set(floors))
    assert [logprobs.tolerance(0.1, noise) for noise in ([], [0, 0.001], [5, 5, 0.001])] == [0.1] * 3
    assert 0.1 < logprobs.tolerance(0.1, [0.05]) < logprobs.tolerance(0.1, [0.29]) == logprobs.widest(0.1)


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({}, None),
        ({"recomputes": 1}, "computed again"),
        ({"route": RouteTaken([], "p0", "d0")}, "e0 left no embedding"),
        ({"route": RouteTaken(["e0"], None, "d0")}, "ran whole"),
        ({"kv_tokens_transferred": 0}, "no KV crossed"),
        ({"kv_tokens_transferred": 32}, "only 32 of 49"),
        ({"cached_tokens": 16}, "hit a cache"),
    ],
)
def test_a_right_answer_on_another_route_fails(changes, told):
    async def detour():
        valid = {"route": RouteTaken(["e0"], "p0", "d0"), "prompt_tokens": 50, "kv_tokens_transferred": 49}
        return evidence.detour(Pin("d0", "p0", "e0"), Trace(**valid | changes))

    found = asyncio.run(detour())
    assert told in found if told else found is None


@pytest.mark.parametrize(
    ("args", "transport", "setting"),
    [
        ({}, "mooncake", "`transfer.backend: p2p`"),
        ({"transfer": {"protocol": "rdma"}}, "mooncake", "`transfer.protocol: tcp`"),
        ({"transfer": {"mode": "put"}}, "p2p", "`transfer.mode: get`"),
        ({"transfer": {"backend": "vllm"}}, "NixlConnector", "`transfer.backend: auto`"),
        ({"decode": {"engine": {"tensor_parallel_size": 2}}}, "p2p", "same parallel sizes"),
    ],
)
def test_the_advice_fits_the_config(args, transport, setting):
    check = plan.Check("hand-off", "short prompt", Pin("d0", "p0"), "d0")
    assert setting in advice.after(check, [check], Config(model="m", **args), transport)


def test_a_check_of_several_things_gets_the_advice_of_the_simpler_one_that_failed():
    named = {check.name: check for check in planned()[0]}

    def told(name, *others):
        return advice.after(named[name], [named[n] for n in (name, *others)], Config(model="m"), "p2p")

    assert "enable_prefix_caching" in told("cached prefix")
    assert told("cached prefix", "short prompt") == told("image and hand-off") == told("short prompt")
    assert told("image and hand-off", "image from an encoder") == told("image from an encoder") != told("short prompt")


def test_a_report_keeps_its_settings_and_loses_its_secrets():
    kept = {"max_num_batched_tokens": 8, "tokenizer": "org/name", "hf_token": True, "kv_bytes": "1073741824"}
    secret = {
        "model": "https://me:SECRET1@hub.test/model?sig=SECRET2",
        "api": {"api_key": ["SECRET3", 7654321], "ssl_keyfile_password": "x"},
        "hf_token": "SECRET4",
        "model_loader_extra_config": '{"aws_secret_access_key": "SECRET5", "threads": 4}',
        "environment": {"VLLM_API_KEY": "SECRET6", "MC_authToken": "SECRET7"},
        "problem": f"SECRET4 and SECRET8 and hf_{'a' * 30} at 0x7f3a12345678 or 139887654321000",
    }
    clean = redact.redacted({"kept": kept, "rest": secret}, ["SECRET8", "a"])
    assert clean["kept"] == kept
    for word in ("SECRET", "7654321", "aaaa", "7f3a", '"x"'):
        assert word not in json.dumps(clean)
    assert "hub.test/model" in clean["rest"]["model"] and "threads" in clean["rest"]["model_loader_extra_config"]


@pytest.mark.parametrize(
    "name", ["secretAccessKey", "accessKeyId", "sasToken", "connection_string", "MC_PWD", "DB_PASS"]
)
def test_a_secret_is_known_however_its_name_is_spelt(name):
    kept = {"pass_config": {"fuse_norm_quant": 1}}
    assert redact.redacted({name: "x"} | kept, []) == {name: redact.HIDDEN} | kept


def test_a_report_overwrites_nothing_and_finds_another_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "now")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    paths = [verify.save({"run": run}) for run in range(2)]
    assert [(path.parent, json.loads(path.read_text())) for path in paths] == [(here, {"run": 0}), (here, {"run": 1})]
    monkeypatch.chdir("/proc")  # not even root can write there
    assert Path(verify.save({})).parent == tmp_path


def test_the_table_shows_each_links_speed_and_each_failure_with_its_advice():
    def check(name, nbytes, speed, problem=None):
        figures = {"distance": 0.01, "tolerance": 0.15, "transport": "p2p", "bytes": nbytes, "gb_per_s": speed}
        return {"kind": "hand-off", "name": name, "ok": not problem, "workers": ["p0", "d0"], **figures} | {
            "problem": problem,
            "advice": "`this`",
        }

    skipped = [{"name": "pool", "reason": "there is none", "workers": []}]
    checks = [check("long", 9000, 41.5), check("short", 10, 0.01, "it differs")]
    lines = verify.summary({"checks": checks, "skipped": skipped, "seconds": 3}).splitlines()
    assert " ".join(lines[1].split()) == "hand-off p0 -> d0 1/2 0.01 of 0.15 41.5 p2p FAILED"
    assert lines[3:] == [
        "Skipped pool: there is none",
        "FAILED short, p0 -> d0: it differs",
        "  Try `this`.",
        "1 of 2 checks FAILED in 3 s.",
    ]


@pytest.mark.ci
def test_the_command_fails_clearly_if_nothing_answers(tmp_path):
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        ran = epd_verify(url := f"http://{HOST}:{deaf.getsockname()[1]}", "--json", folder=tmp_path)
    assert (ran.returncode, ran.stdout, list(tmp_path.iterdir())) == (1, "", [])
    assert ran.stderr.startswith(f"epd: no answer from {url}")
