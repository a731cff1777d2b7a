"""How repeated measurements are reported."""

import numpy as np


def spread(values):
    low, median, high = (float(f"{value:.3g}") for value in np.percentile(list(values), (0, 50, 100)))
    return {"median": median, "min": low, "max": high}
