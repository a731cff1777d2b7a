"""How far the roofline's estimates were from measurements on GPUs, and which cases no measurement covers. Pure."""

from typing import NamedTuple

from ray_epd.app.planner.accelerators import Accelerator
from ray_epd.app.planner.checkpoint.architecture import Architecture
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.configs.schema import ROLES, Config

Factors = tuple[float, float]  # the least and the most that a predicted figure is multiplied by


class Ranges(NamedTuple):
    """The ranges of the ratio of measured to predicted figures. Four in five measurements lay within them.

    `benchmarks/estimates.py` computes the ranges, and a test checks that the constants below match its results.
    """

    ttft: Factors
    itl: Factors
    throughput: Factors


OF_TEXT = Ranges(ttft=(0.59, 1.29), itl=(0.9, 1.15), throughput=(0.88, 1.11))
OF_IMAGES = OF_TEXT._replace(throughput=(0.66, 0.99))
_TEXT_VALUES, _LONGEST_PROMPT, _LARGEST_IMAGE = (7e9, 75e9), 8192, 2100
_MULTIMODAL_VALUES = (4e9, 9e9)


def unchecked(model: Architecture, device: Accelerator, config: Config, load: OfferedLoad) -> list[str]:
    """Lists the features of this case that none of the GPU measurements covered."""
    values, usual = model.values.total(), load.usual
    least, most = _MULTIMODAL_VALUES if usual.image else _TEXT_VALUES
    workers = [role for role in ROLES if config.role(role).replicas and (role != "encoder" or model.tower)]
    cases = {
        f"the {device.name}{' with images' * bool(usual.image)}": device.name not in _devices(load),
        f"a model of {values / 1e9:.3g}B parameters": not least <= values <= most,
        f"prompts of over {_LONGEST_PROMPT:,} tokens": usual.prompt > _LONGEST_PROMPT,
        f"images of over {_LARGEST_IMAGE:,} tokens": usual.image > _LARGEST_IMAGE,
        "TTFT and ITL with images": usual.image,
        "experts": model.expert_share,
        "MLA": model.is_latent,
        "recurrent, windowed or sparse layers": not (model.has_plain_attention or model.is_latent),
        "moving KV between workers": config.prefill.replicas,
        "workers that share a device": any(config.role(role).device_fraction < 1 for role in workers),
        "pipeline and data parallelism": any(config.ranks(r) > config.parallel_size(r, "tensor") for r in workers),
    }
    return [case for case, applies in cases.items() if applies]


def _devices(load: OfferedLoad) -> tuple[str, ...]:
    return ("A100-80G", "H20") if load.usual.image else ("H100", "H200", "B200")
