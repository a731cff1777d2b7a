"""What operators ask of the fleet, through a proxy."""

from ray_epd.configs.schema import Role
from ray_epd.connectors.messages.fleet import Adapter, Difference
from ray_epd.connectors.records import Message


class Apply(Message, frozen=True):
    """Begins an update, or with `dry_run` only describes it.

    Replies: Applied, once the change is saved, or Refused.
    """

    entry: bytes  # the application's entry in a Serve config, as JSON
    dry_run: bool
    request: str  # a random id; if the message is sent again, it gets the first one's answer


class Rollback(Message, frozen=True):
    """Like Apply, for the config that served before the present one.

    Replies: Applied, or Refused.
    """

    dry_run: bool
    request: str


class Applied(Message, frozen=True, kw_only=True):
    differences: list[Difference]
    costs: list[str]
    update: int | None  # the update's id; None if none has begun
    last_event: int  # the id of the last event before the update


class SetAdapter(Message, frozen=True):
    """Lists a LoRA on every proxy, or takes one off the list.

    Replies: nothing, or Refused.
    """

    adapter: Adapter
    configured: bool = False  # `api.lora_modules` has a LoRA of this name, which an unload must hide as well


class Scale(Message, frozen=True):
    """Sets how many workers these roles should have.

    Replies: Scaled, before any worker has started or left, or Refused.
    """

    replicas: dict[Role, int]


class Scaled(Message, frozen=True):
    replicas: dict[Role, int]  # the new counts of all roles


class Refused(Message, frozen=True):
    reason: str
