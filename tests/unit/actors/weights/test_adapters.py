"""A worker's copies of LoRAs: what they survive, and when they go."""

import asyncio
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from ray_epd.actors.weights import adapters
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError


class Ranks:
    def __init__(self):
        self.files, self.problems = {}, [None, None]

    async def call(self, method, argument, *_):
        if method == "epd_remove_lora":
            del self.files[argument]
            return [None, None]
        self.files[argument["id"]] = Path(argument["weights_path"])
        return self.problems


def write(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return m.Adapter(name="a", path=str(folder), base="")


def passes(_):
    return asyncio.sleep(0)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "GRACE_S", 0.01)

    async def main(check):
        await check(adapters.HeldAdapters((ranks := Ranks()).call, str), ranks, tmp_path / "lora")

    return lambda check: asyncio.run(main(check))


def test_the_id_follows_the_content_and_the_copy_outlives_the_folder(run):
    async def check(held, ranks, folder):
        first = await held.add(write(folder, b"one"), passes)
        assert (await held.add(write(folder.with_name("elsewhere"), b"one"), passes)).id == first.id
        shutil.rmtree(folder)
        await asyncio.sleep(0.05)
        async with held.using(first):
            assert ranks.files[first.id].read_bytes() == b"one"

    run(check)


def test_a_job_whose_adapter_this_worker_cannot_have_fails_alone(run):
    async def check(held, ranks, folder):
        wanted = replace(write(folder, b"two"), id=5)
        with pytest.raises(CallError, match="not those that the other workers have loaded"):
            await held.using(wanted).__aenter__()
        shutil.rmtree(folder)
        with pytest.raises(CallError, match="LoRA 'a' cannot be read"):
            await held.using(wanted).__aenter__()
        assert ranks.files == {}

    run(check)


def test_a_job_with_an_older_version_of_an_adapter_fails_on_a_worker_that_has_only_the_new_one(run):
    async def check(held, ranks, folder):
        new = await held.add(write(folder, b"two"), passes)
        with pytest.raises(CallError, match="not those that the other workers have loaded"):
            await asyncio.wait_for(held.using(replace(new, id=5)).__aenter__(), 5)
        assert list(ranks.files) == [new.id]

    run(check)


def test_a_replacement_that_the_fleet_takes_back_leaves_the_old_adapter(run):
    async def check(held, ranks, folder):
        old = await held.add(write(folder, b"one"), passes)
        async with held.using(old):
            await held.add(write(folder, b"two"), passes)
            await held.add(old, passes)
        await asyncio.sleep(0.05)
        assert list(ranks.files) == [old.id]

    run(check)


def test_an_adapter_that_one_rank_or_the_test_refuses_leaves_nothing_and_the_old_one_stays(run):
    async def fails(_):
        raise DeploymentError("its logprobs are not finite")

    async def check(held, ranks, folder):
        good = await held.add(write(folder, b"one"), passes)
        with pytest.raises(DeploymentError, match="LoRA 'a' cannot be used: its logprobs"):
            await held.add(write(folder, b"two"), fails)
        ranks.problems = [None, "wrong shape"]
        with pytest.raises(DeploymentError, match="wrong shape"):
            await held.add(write(folder, b"three"), passes)
        await asyncio.sleep(0.05)
        assert list(ranks.files) == [good.id]

    run(check)


def test_a_replaced_or_unloaded_adapter_goes_after_its_last_job(run):
    async def check(held, ranks, folder):
        old = await held.add(write(folder, b"one"), passes)
        async with held.using(old):
            new = await held.add(write(folder, b"two"), passes)
            await asyncio.sleep(0.05)
            assert ranks.files[old.id].read_bytes() == b"one"
        await asyncio.sleep(0.05)
        assert list(ranks.files) == [new.id]
        held.unlist("a")
        await asyncio.sleep(0.05)
        assert ranks.files == {}

    run(check)
