import pytest

from ray_epd.configs.packing import within_budget


@pytest.mark.parametrize(
    ("waiting", "taken", "max_devices", "admitted"),
    [
        pytest.param({"a": 1, "b": 1}, [1], 2, ["a"], id="an admitted worker counts against the next"),
        pytest.param({"a": 2, "b": 1}, [1], 2, ["b"], id="a large worker does not block a small one"),
        pytest.param({"a": 0.8, "b": 0.2}, [0.8, 0.8], 2, ["b"], id="a fraction must fit on one device"),
        pytest.param({"a": 8, "b": 8}, [8], None, ["a", "b"], id="no limit"),
    ],
)
def test_workers_are_admitted_while_they_fit_the_device_budget(waiting, taken, max_devices, admitted):
    assert within_budget(waiting, taken, max_devices) == admitted
