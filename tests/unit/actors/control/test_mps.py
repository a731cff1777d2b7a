"""Under MPS, a process that ends while its kernels run may harm the others on its GPU, so they are replaced too."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ray_epd.actors.control import events as e
from ray_epd.actors.control.supervisor.startup import Startup
from ray_epd.actors.control.supervisor.writer import Writer
from tests.unit.actors.control.states import after, decided, fleet, version, worker

THREE = version(encoder=1, prefill=1)


def sharing(first, how="mps", *others):
    """`first` shares a GPU with prefill-0, and decode-0 has another."""
    gpus = (first, "cuda:0"), (worker("prefill-0", THREE), "cuda:0"), (worker("decode-0", THREE), "cuda:1")
    return fleet(
        THREE, *(replace(w, member=replace(w.member, devices=(gpu,), sharing=how)) for w, gpu in gpus), *others
    )


def gone(state):
    return {name for name, tracked in state.workers.items() if tracked.gone} - {"encoder-0"}


@pytest.mark.parametrize(("how", "replaced"), [("mps", {"prefill-0"}), ("turns", set())])
def test_a_death_takes_the_other_workers_of_that_gpu_with_it(how, replaced):
    assert gone(after(sharing(worker("encoder-0", THREE), how), e.WorkerDied("encoder-0", "killed"))) == replaced


@pytest.mark.parametrize(("end", "replaced"), [(e.CutDrainShort, {"prefill-0"}), (e.Drained, set())])
def test_so_does_a_worker_that_outlasts_its_drain(end, replaced):
    assert gone(after(sharing(worker("encoder-0", THREE, "draining")), end("encoder-0"))) == replaced


def test_so_does_a_start_that_hangs():
    state = sharing(worker("encoder-0", THREE, "probing", age=3601))
    assert gone(after(state, *decided(state))) == {"prefill-0"}


@pytest.mark.parametrize(
    ("error", "cause", "harms"),
    [
        ("bad weights", None, False),
        ("its engine has died (CUDA out of memory)", None, False),
        ("its engine has died (an illegal memory access)", None, True),
        ("See root cause above. Failed core proc(s): {'EngineCore': -11}", None, True),
        ("no reply in 300 s", None, True),
        ("it was killed", "it was killed", True),
    ],
)
def test_a_failed_start_costs_its_neighbours_only_if_it_ends_amid_kernels(error, cause, harms):
    state = sharing(worker("encoder-0", THREE, "probing"))
    startup = Startup(Writer(state), None, SimpleNamespace(cause_of_death=lambda _: asyncio.sleep(0, cause)))
    amid_kernels = asyncio.run(startup._ended_amid_kernels(state.workers["encoder-0"], error))
    assert bool(gone(after(state, e.StartFailed("encoder-0", error, amid_kernels)))) == harms


def test_an_unwanted_start_first_ends_its_step():
    outdated = worker("encoder-0", version(encoder=1, engine={"max_num_seqs": 8}), "probing")
    state = sharing(outdated, "mps", worker("encoder-1", THREE, "placing", age=1000))
    assert decided(state) == []
    assert decided(after(state, e.StepDone("encoder-0"))) == [e.Remove("encoder-0")]
