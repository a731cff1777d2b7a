"""The makers' published figures for each accelerator, under Ray's name for it."""

from typing import NamedTuple

from ray_epd.configs.errors import DeploymentError


class Accelerator(NamedTuple):
    name: str
    memory_gib: float  # as much as a process can use
    memory_gb_per_s: float
    tflops: dict[int, float]  # dense, keyed by the operands' width in bits
    peer_gb_per_s: float  # one way, to the other devices of its node
    host_gb_per_s: float  # one way
    tera_exps: float  # 10^12 exponentials a second, for softmax: 16 per clock on each multiprocessor


_A100, _HOPPER = {16: 312.0}, {16: 989.0, 8: 1979.0}
ACCELERATORS = (
    Accelerator("A100-40G", 39.5, 1555, _A100, 300, 32, 2.4),
    Accelerator("A100-80G", 79.2, 2039, _A100, 300, 32, 2.4),
    Accelerator("H100", 79.2, 3350, _HOPPER, 450, 64, 3.9),
    Accelerator("H200", 139.8, 4800, _HOPPER, 450, 64, 3.9),
    Accelerator("H20", 95.0, 4000, {16: 148.0, 8: 296.0}, 450, 64, 2.5),
    Accelerator("B200", 178.4, 8000, {16: 2250.0, 8: 4500.0, 4: 9000.0}, 900, 64, 4.5),
    Accelerator("L40S", 44.4, 864, {16: 362.0, 8: 733.0}, 32, 32, 5.7),
    Accelerator("L4", 22.0, 300, {16: 121.0, 8: 242.0}, 32, 32, 1.9),
    # Huawei publishes few figures, and its variants differ. These figures are commonly quoted for the 910B3, whose
    # 8-bit rate is for INT8. Its rate of exponentials is assumed to equal an A100's.
    Accelerator("Ascend910B", 61.0, 1600, {16: 313.0, 8: 626.0}, 196, 32, 2.4),
)
_OTHER_NAMES = {"a100": "a100-80g", "ascend910b3": "ascend910b", "910b": "ascend910b"}


def named(name: str) -> Accelerator:
    wanted = name.lower().replace(" ", "")
    for accelerator in ACCELERATORS:
        if accelerator.name.lower() == _OTHER_NAMES.get(wanted, wanted):
            return accelerator
    known = ", ".join(accelerator.name for accelerator in ACCELERATORS)
    raise DeploymentError(f"--accelerator: '{name}' is none of {known}; for another one, use `epd profile` on it")
