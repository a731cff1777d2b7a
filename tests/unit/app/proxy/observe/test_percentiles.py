import numpy as np

from ray_epd.app.proxy.observe.percentiles import percentiles


def test_values_are_interpolated_and_rounded_for_json():
    assert percentiles([1, 2, 3, 4]).rounded(1, "p50", "p90", "p99") == {"p50": 2.5, "p90": 3.7, "p99": 4.0}


def test_counts_weight_the_values():
    assert percentiles([5, 1], counts=[5, 95]) == (1, 1, 5, 1.2)


def test_no_values_give_null_in_json():
    assert percentiles(np.array([])).rounded(4, "p50", "p99") == {"p50": None, "p99": None}
