"""The body of a request to /epd/scale: the number of workers for each role that it names."""

from pydantic import Field, ValidationError

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.fields import Section, describe_error
from ray_epd.configs.schema import MOST_REPLICAS, ROLES, Role


class _Replicas(Section):
    encoder: int = Field(default=0, ge=0, le=MOST_REPLICAS, strict=True)
    prefill: int = Field(default=0, ge=0, le=MOST_REPLICAS, strict=True)
    decode: int = Field(default=1, ge=1, le=MOST_REPLICAS, strict=True)


def parse_replicas(body: bytes) -> dict[Role, int]:
    """Returns the number of workers for each role that the body names. Raises DeploymentError for a bad body."""
    try:
        given = _Replicas.model_validate_json(body)
    except ValidationError as error:
        raise DeploymentError(
            "; ".join(describe_error(_Replicas, detail, "body") for detail in error.errors())
        ) from None
    return {role: getattr(given, role) for role in ROLES if role in given.model_fields_set}
