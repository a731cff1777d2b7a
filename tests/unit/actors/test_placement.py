from msgspec.structs import replace

from ray_epd.actors import placement
from ray_epd.actors.control import events as e
from tests.unit.actors.control import states

NODE = {"CPU": 16, "GPU": 8}


def workers(*sizes):
    return [placement.Placement(({"CPU": 1, "GPU": size},)) for size in sizes]


def test_a_worker_goes_to_the_fullest_node_that_has_room():
    free = {"empty": NODE, "half": {"CPU": 15, "GPU": 4}, "no core": {"GPU": 4}, "full": {"CPU": 15}}
    assert [placement.fullest_node({"CPU": 1, "GPU": size}, free) for size in (4, 8, 9)] == ["half", "empty", None]


def test_workers_that_cannot_be_packed_are_a_shortage():
    assert placement.shortage(workers(4, 4, 8), [NODE, NODE]) is None
    assert placement.shortage(workers(*[0.2] * 5), [{"CPU": 5, "GPU": 1}]) is None
    assert "the others leave no node" in placement.shortage(workers(4, 4, 4), [{"CPU": 16, "GPU": 6}] * 2)


def test_the_largest_workers_start_first():
    version = states.version(decode=2, prefill=1, device="cuda")
    large = version.config.prefill.model_copy(update={"engine": {"tensor_parallel_size": 8}})
    version = replace(version, config=version.config.model_copy(update={"prefill": large}))
    assert states.decided(states.fleet(version)) == [e.StartWorker("prefill"), *[e.StartWorker("decode")] * 2]


def test_a_worker_that_needs_a_type_of_device_goes_before_those_that_take_any():
    typed = {"CPU": 1, "GPU": 1, "accelerator_type:H100": 0.001}
    nodes = [NODE, NODE | {"accelerator_type:H100": 1}]
    assert placement.packing_order(typed, nodes) < placement.packing_order({"CPU": 1, "GPU": 4}, nodes)
