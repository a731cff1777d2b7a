"""The real `Fleet` on the simulation's clock, while the files of its model or of a LoRA are overwritten."""

import asyncio
import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec import structs

from ray_epd.actors.control.supervisor.startup import Startup
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.actors.control.transitions import weights
from ray_epd.actors.control.transitions.weights import identify
from ray_epd.actors.weights.model_files import ModelFiles, with_commit
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from tests.simulation.ray_double import Launcher
from tests.unit.actors.control import states
from tests.unit.actors.control.running import apply, kill_decode

OLD = ModelFiles("old", "config", "tokenizer", "monday")
NEW = replace(OLD, weights="new", written="tuesday")
BROKEN = replace(OLD, weights="broken", written="wednesday")


def named_at_a_start(*reports, wall=0.0):
    state = states.fleet(version := states.version(), wall=wall).with_spec(current=None, target=version)
    for node, files in reports:
        state, name = identify(state, state.target, files, node, rewritten=False)
    return name


def test_a_restart_gives_weights_the_same_name_only_if_they_have_a_fingerprint():
    copies = [(node, replace(OLD, written=node, is_sampled=True)) for node in "ab"]
    assert named_at_a_start(*copies) == named_at_a_start(*copies[::-1], wall=9.0) != named_at_a_start(copies[0])
    on_a_hub = states.version().config
    in_a_bucket = states.version(engine={"model_weights": "s3://bucket/model"}).config
    for config, commits, is_same in ((on_a_hub, "aa", True), (on_a_hub, "ab", False), (in_a_bucket, "aa", False)):
        starts = [("a", with_commit(ModelFiles(), config, commit)) for commit in commits]
        assert (named_at_a_start(starts[0], wall=1.0) == named_at_a_start(starts[1], wall=2.0)) == is_same


@pytest.fixture
def with_files(monkeypatch, on_a_running_fleet):
    """Runs a check on fleets of several shapes. Their nodes all see `disk.files`, and `disk.lora` as a LoRA's id."""
    disk, configure, load = SimpleNamespace(), Launcher.configure, Launcher.load

    async def reading(*args):
        return replace(await configure(*args), files=disk.files)

    async def checking(launcher, role, version, commit, node, check=Launcher.check):
        return replace(await check(launcher, role, version, commit, node), files=disk.files)

    async def loading(launcher, worker, name):
        if disk.files is BROKEN:
            raise DeploymentError("its logprobs are not finite")
        return await load(launcher, worker, name)

    async def probing(_, prefill, decode):
        assert prefill.weights == decode.weights

    async def adding(_, worker, adapter):
        if disk.lora is None or adapter.id not in (0, disk.lora):
            raise DeploymentError("cannot be read")
        disk.held[worker] = disk.lora
        return structs.replace(adapter, id=disk.lora)

    doubles = {"configure": reading, "check": checking, "load": loading, "probe_kv": probing, "add_adapter": adding}
    for name, double in (doubles | {"files_written": lambda *_: asyncio.sleep(0, disk.files.written)}).items():
        monkeypatch.setattr(Launcher, name, double, raising=False)

    def run(check, **args):
        for seed in range(6):
            disk.files, disk.lora, disk.held = OLD, 1, {}
            on_a_running_fleet(partial(check, disk), [seed], **args)

    return run


def names(fleet):
    return {worker.weights for worker in fleet._registry.members.workers if worker.state == "ready"}


def test_a_replacement_that_finds_other_weights_takes_the_whole_fleet_with_it(with_files):
    async def check(disk, operations, fleet):
        (old,), disk.files = names(fleet), NEW
        kill_decode(operations)
        await asyncio.sleep(200)
        members = fleet._registry.members
        assert members.state == "ready" and names(fleet) == {members.weights} != {old}
        assert members.update.id == 2 and any("files of" in event.message for event in members.events)

    with_files(check)


@pytest.mark.ci
def test_a_replacement_that_finds_the_same_weights_saved_again_replaces_nobody(with_files):
    async def check(disk, operations, fleet):
        old, disk.files = names(fleet), replace(OLD, written="friday")
        kill_decode(operations)
        await asyncio.sleep(60)
        assert (fleet._registry.members.state, fleet._registry.members.update.id, names(fleet)) == ("ready", 1, old)

    with_files(check)


@pytest.mark.ci
def test_broken_weights_cost_no_serving_worker_and_mended_ones_are_taken(with_files):
    async def check(disk, operations, fleet):
        disk.files = BROKEN
        kill_decode(operations)
        await asyncio.sleep(15)
        survivors = {worker.id for worker in fleet._registry.members.workers if worker.state == "ready"}
        await asyncio.sleep(200)
        members = fleet._registry.members
        assert {worker.id for worker in members.workers if worker.state == "ready"} == survivors
        assert "not finite" in members.error and "put the old files back" in members.error and members.update.id == 2
        disk.files = NEW
        await asyncio.sleep(300)
        assert fleet._registry.members.state == "ready" and len(names(fleet)) == 1

    with_files(check)


@pytest.mark.ci
def test_applying_the_same_config_rolls_to_files_that_have_changed(with_files):
    async def check(disk, operations, fleet):
        old = names(fleet)
        assert (await apply(operations)).update is None
        disk.files = NEW
        preview = await apply(operations, dry_run=True)
        assert preview.update is None and [change.key for change in preview.differences] == ["the model's files"]
        assert (await apply(operations)).update == 2
        await asyncio.sleep(300)
        assert fleet._registry.members.update.state == "done" and len(names(fleet) - old) == len(names(fleet)) == 1
        assert (await apply(operations)).update is None

    with_files(check)


@pytest.mark.parametrize("is_configured", [False, True])
@pytest.mark.ci
def test_all_workers_take_a_changed_lora_and_a_deleted_one_is_unloaded(with_files, is_configured):
    async def check(disk, operations, fleet):
        lora = m.Adapter(
            name="a", path="/loras/a", base=fleet._writer.state.current.base, id=1, is_configured=is_configured
        )
        await operations.tell_fleet(m.SetAdapter(lora))
        disk.lora = 2
        kill_decode(operations)
        await asyncio.sleep(60)
        members = fleet._registry.members
        assert [adapter.id for adapter in members.adapters] == [2] and members.state == "ready"
        assert {disk.held.get(worker.id) for worker in members.workers} == {2}
        disk.lora = None
        kill_decode(operations)
        await asyncio.sleep(60)
        members = fleet._registry.members
        assert [adapter.path for adapter in members.adapters] == [""] * is_configured and members.state == "ready"

    with_files(check, api={"lora_modules": ["a=/loras/a"]})


class Fleet:
    """A fleet whose workers find files."""

    def __init__(self, *found):
        self.state = states.fleet(states.version())
        self.names = {self.finds(files, node) for files, node in found}

    def finds(self, files, node, rewritten=False):
        self.state, name = weights.identify(self.state, self.state.versions[-1], files, node, rewritten=rewritten)
        return name


def test_nodes_whose_files_differ_fail_the_first_start():
    fleet = Fleet()
    fleet.state = states.fleet(None, to=states.version())
    fleet.finds(OLD, "a")
    with pytest.raises(DeploymentError, match="differ between nodes"):
        fleet.finds(NEW, "b")


@pytest.mark.parametrize("part", ["config", "tokenizer"])
def test_the_fleet_does_not_roll_to_files_that_its_proxies_would_misread(part):
    with pytest.raises(DeploymentError, match="config, tokenizer"):
        Fleet((OLD, "a")).finds(replace(NEW, **{part: "other"}), "a")


@pytest.mark.parametrize("rewritten", [False, True])
def test_sampled_files_on_a_new_node_are_new_only_if_a_known_copy_was_written_to(rewritten):
    fleet = Fleet((sampled := replace(OLD, is_sampled=True), "a"))
    name = fleet.finds(replace(sampled, written="friday"), "b", rewritten)
    assert (name not in fleet.names) == (fleet.state.update is not None) == rewritten


def test_nodes_with_copies_of_their_own_roll_to_the_same_large_weights():
    def copy(content, written):
        return ModelFiles(content, "config", "tokenizer", written, is_sampled=True)

    fleet = Fleet(*((copy("old", node), node) for node in "ab"))
    first = fleet.finds(copy("new", "later"), "a", rewritten=True)
    assert fleet.finds(copy("new", "still later"), "b", rewritten=True) == first
    assert len(fleet.names) == 1 and first not in fleet.names


@pytest.mark.parametrize("first", ["a", "a new node"])
def test_a_change_that_the_samples_miss_must_reach_every_node(first):
    def copy(written):
        return ModelFiles("same samples", "config", "tokenizer", written, is_sampled=True)

    fleet = Fleet(*((copy(node), node) for node in "ab"))
    new = fleet.finds(copy("later"), first, rewritten=True)
    with pytest.raises(DeploymentError, match="on some nodes only"):
        fleet.finds(copy("b"), "b")
    assert fleet.finds(copy("still later"), "b") == new


@pytest.mark.parametrize("module", ["b=/l/{}", {"name": "b", "path": "/l/{}"}, '{"name": "b", "path": "/l/{}"}'])
def test_a_configured_lora_is_wanted_by_its_whole_path(module):
    version = states.version(api={"lora_modules": json.loads(json.dumps([module]).replace("{}", "sql-v2"))})
    wanted = [m.Adapter(name="b", path=path, base=version.base, is_configured=True) for path in ("/l/sql-v2", "/l/sql")]
    assert [version.uses(adapter) for adapter in wanted] == [True, False]


def test_a_new_encoder_that_uses_no_lora_leaves_its_id_as_it_is():
    async def add_adapter(_, adapter):
        return adapter

    version = states.version(encoder=1)
    lora = m.Adapter(name="a", path="/loras/a", base=version.base, id=7)
    writer = Writer(states.fleet(version).with_spec(adapters={"a": lora}))
    starting = Startup(writer, None, SimpleNamespace(add_adapter=add_adapter))
    asyncio.run(starting._add_adapters(states.worker("encoder-0", version).member, version))
    assert writer.state.spec.adapters == {"a": lora}
