"""How the control plane starts, places and ends data-parallel ranks. `tests/simulation/` has whole schedules."""

from dataclasses import replace

import pytest
from msgspec import structs

from ray_epd.actors import placement
from ray_epd.actors.control import events as e
from ray_epd.actors.control import summary
from ray_epd.actors.control.spec import Weights
from ray_epd.actors.engine.failure_diagnosis import waited_in_vain
from ray_epd.actors.fleet.ray_launcher import _node_by_node
from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.actors.worker.spec import Configured, Whereabouts
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from tests.unit.actors.control.states import after, at_rest, fleet, version

FILES = ModelFiles("old", "config", "tokenizer", "monday")


def placed(**pins):
    """Returns a state with a gang of two on the nodes a and b, and the gang's id."""
    state = at_rest(fleet(structs.replace(version(engine={"data_parallel_size": 2}), **pins)))
    (gang,) = state.workers
    return after(state, e.StepDone(gang, Whereabouts("a", 1, ()), (Whereabouts("b", 2, ()),))), gang


def configured(gang, *files, is_moe=True):
    first, second = (
        e.ConfigResolved(Configured("bfloat16", b"", files=own, is_moe=is_moe), node)
        for own, node in zip(files, "ab", strict=True)
    )
    return e.StepDone(gang, first, (second,))


def test_proxies_see_each_rank_and_each_of_its_nodes_gets_a_pool():
    state, gang = placed()
    members = summary.members(state)
    assert [(w.id, w.rank, w.gang, w.node) for w in members.workers] == [
        (gang, 0, gang, "a"),
        (f"{gang}-r1", 1, gang, "b"),
    ]
    assert (members.wanted["decode"], members.wanted_workers("decode")) == (1, 2)
    assert at_rest(state).status.pools.keys() == {"a", "b"}


def test_the_ranks_of_a_model_without_experts_start_again_as_independent_workers():
    state, gang = placed()
    state = at_rest(after(state, configured(gang, FILES, FILES, is_moe=False)))
    assert [(w.member.rank, w.member.gang, w.devices) for w in state.workers.values()] == [(0, "", 1), (1, "", 1)]
    assert state.status.removing == (gang, f"{gang}-r1") and state.current.replicas["decode"] == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_no_gang_loads_new_weights_on_one_node_and_old_ones_on_another(rank):
    state, gang = placed(weights=Weights.of(FILES))
    files = [replace(FILES, weights="new") if one == rank else FILES for one in (0, 1)]
    with pytest.raises(DeploymentError, match="differ between nodes"):
        after(state, configured(gang, *files))


def test_a_gang_that_must_fit_one_node_is_told_of_span_nodes():
    state = at_rest(fleet(version(engine={"data_parallel_size": 4})))
    error = at_rest(after(state, e.Ticked(21))).status.troubles["decode"]
    assert "needs 4 CPU, 4 GPU on a single node" in error and "set `decode.span_nodes`" in error


@pytest.mark.parametrize(
    ("span_nodes", "given", "each", "blocks"), [(True, 3, 3, 4), (False, 9, 2, 1), (False, 1, 0.25, 1)]
)
def test_the_ranks_on_one_node_share_a_replicas_resources(span_nodes, given, each, blocks):
    engine = {"data_parallel_size": 4, "tensor_parallel_size": 2}
    config = parse({"model": "m", "decode": {"engine": engine, "span_nodes": span_nodes, "resources": {"x": given}}})
    where = placement.place(config, "decode", "cuda", 4)
    assert where.bundles == ({"CPU": 1, "GPU": 2, "x": each},) * 4 and len(where.blocks) == blocks
    assert where.actor_options()["num_gpus"] == 2


@pytest.mark.parametrize(
    ("backend", "tensor", "blocks"),
    [("deepep_low_latency", 1, [8, 8]), ("deepep_low_latency", 2, [8] * 4), ("naive", 1, [1] * 16)],
)
def test_deepep_gets_its_gpus_eight_to_a_node(backend, tensor, blocks):
    engine = {"data_parallel_size": 16, "tensor_parallel_size": tensor, "all2all_backend": backend}
    config = parse({"model": "m", "decode": {"span_nodes": True, "engine": engine}})
    assert [block["GPU"] for block in placement.place(config, "decode", "cuda", 16).blocks] == blocks


@pytest.mark.parametrize(
    ("error", "is_anothers"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer", True),
        ("DistBackendError: NCCL error: remote process exited or there was a network error", True),
        ("RuntimeError: NCCL error: unhandled cuda error", False),
        ("RuntimeError: Failed: CUDA error /DeepEP/csrc/deep_ep.cpp:1 'an illegal memory access'", False),
        ("ValueError: no", False),
    ],
)
def test_a_ranks_own_fault_is_not_put_down_to_its_gang(error, is_anothers):
    assert waited_in_vain(f"ERROR {error}\n") == is_anothers


def test_neighbouring_ranks_share_a_node():
    assert _node_by_node({0: "b", 1: "a", 2: "b", 3: "a", 4: "c"}) == [0, 2, 1, 3, 4]
