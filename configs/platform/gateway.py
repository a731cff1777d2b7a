"""The `args` of the gateway's Serve application."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.fields import Section, Size, describe_error

GATEWAY_IMPORT_PATH = "ray_epd.app:gateway"
GATEWAY = "Gateway"  # the name of its one deployment

_Share = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class GatewayConfig(Section):
    applications: dict[str, _Share]  # each one's share of the traffic for a model that several of them serve
    body_size: Size = 256 << 20
    memory: Size = 4 << 30  # for the bodies of all requests in one replica

    @field_validator("applications", mode="before")
    @classmethod
    def _a_list_means_equal_shares(cls, given: Any) -> Any:
        names = list(given) if isinstance(given, list | tuple | Mapping) else None
        if names is None or not all(isinstance(name, str) and name for name in names):
            raise ValueError("give applications' names, as in [vlm, ocr], or their shares, as in {vlm: 9, vlm-next: 1}")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"'{twice[0]}' is listed twice")
        return given if isinstance(given, Mapping) else dict.fromkeys(names, 1.0)

    @field_validator("applications")
    @classmethod
    def _one_takes_traffic(cls, shares: dict[str, float]) -> dict[str, float]:
        if not any(shares.values()):
            raise ValueError("name at least one application, with a share above 0")
        return shares


def parse_gateway(args: Mapping[str, Any]) -> GatewayConfig:
    """Returns the config for the gateway's `args`. Raises DeploymentError with one line for each mistake."""
    try:
        return GatewayConfig.model_validate(args)
    except ValidationError as error:
        mistakes = [describe_error(GatewayConfig, detail) for detail in error.errors()]
    raise DeploymentError("the gateway's config has mistakes:\n" + "\n".join(f"  {line}" for line in mistakes))
