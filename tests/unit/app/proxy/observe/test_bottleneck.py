"""The bottleneck is named together with the change that would help."""

import pytest

from ray_epd.app.proxy.observe import bottleneck
from ray_epd.configs.schema import ROLES
from ray_epd.connectors.records import Usage

IDLE = Usage()


@pytest.mark.parametrize(
    ("encoder", "prefill", "decode", "command"),
    [
        ([IDLE], [IDLE], [Usage(1, 0, 1)], None),
        ([Usage(0.5, 3)], [IDLE], [IDLE], None),
        ([Usage(1, 2)], [Usage(0.9, 1)], [Usage(1, 0, 60)], "--encoder 2"),
        ([], [Usage(1, 4)], [Usage(1, 9, 60)], "--decode 2"),
        ([IDLE], [Usage(0.2), Usage(0.3)], [Usage(1, 0, 8)], "--prefill 1 --decode 2"),
        ([IDLE], [Usage(0.5), Usage(0.5)], [Usage(1, 0, 8)], "--decode 2"),
        ([IDLE], [Usage(1, 5)], [Usage(0.1), IDLE], "--prefill 2 --decode 1"),
    ],
)
def test_the_bottleneck_comes_with_the_change_that_helps(encoder, prefill, decode, command):
    usage = {"encoder": encoder, "prefill": prefill, "decode": decode}
    found = bottleneck.find(usage, {role: len(usage[role]) for role in ROLES}, True)
    assert (found and found.command) == (command and f"epd scale {command}")


def test_nothing_is_advised_while_more_workers_are_starting():
    found = bottleneck.find({"encoder": [Usage(1, 5)]}, {"encoder": 3}, True)
    assert (found.role, found.command) == ("encoder", "")


def test_a_proxy_that_uses_its_core_is_the_bottleneck():
    encoder, decode = (bottleneck.Bottleneck(role, "", {}, "") for role in ("encoder", "decode"))
    assert bottleneck.with_proxy(decode, 0.5) is decode and bottleneck.with_proxy(encoder, 0.97) is encoder
    found = bottleneck.with_proxy(decode, 0.97)
    assert found.role == "proxy" and "97%" in found.reason and "proxy.replicas" in found.reason
