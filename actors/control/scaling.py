"""Plans how to get from the existing workers to the wanted replica counts. Pure functions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_epd.actors.engine import handoff
from ray_epd.actors.placement import resolve_device
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, Role, check_roles

PARTNER: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}


class ResizePlan(NamedTuple):
    roles: list[Role | None]  # for each existing worker, its role from now on; None if it leaves
    new: list[Role]  # one entry for each worker to start


def relabels(config: Config) -> bool:
    """Whether a running worker can change between prefill and decode, which needs both to be configured alike.

    On Ascend it cannot, since vllm-ascend chooses kernels and quantisation by the role as it loads.
    """
    if not handoff.kind(config).serves_both_roles or resolve_device(config) == "npu":
        return False
    prefill, decode = (
        (config.engine_of(role), config.role(role).model_dump(exclude={"replicas", "engine"})) for role in PARTNER
    )
    return prefill == decode and config.prefill.replicas > 0


def check(config: Config, wanted: Mapping[Role, int], takes_media: bool) -> None:
    """Raises DeploymentError if the fleet cannot be resized to these replica counts under its present config."""
    if wanted["encoder"] and not takes_media:
        raise DeploymentError("encoder: the model takes no media, so there is nothing to encode")
    if wanted["prefill"] and not config.prefill.replicas:
        raise DeploymentError("prefill: decode was started without a KV connector; set `prefill.replicas` above 0")
    if mistake := next(config.beyond_autoscale(wanted), None):
        raise DeploymentError(mistake)
    check_roles(config, [role for role, count in wanted.items() if count])


def carried_over(config: Config, old: Config, present: Mapping[Role, int]) -> dict[Role, int]:
    """Returns the replica counts that an autoscaled fleet keeps in an update: the present ones, within the new limits.

    If the update raises a role's `replicas`, the role gets at least that many. If it lowers them, at most that many.
    """
    numbers, floors = dict[Role, int](), dict[Role, int]()
    for role in ROLES:
        (least, most), given, before = config.replica_bounds(role), config.role(role).replicas, old.role(role).replicas
        count = present.get(role, 0)
        count = max(count, given) if given > before else min(count, given) if given < before else count
        numbers[role] = max(least, min(most, count))
        floors[role] = min(numbers[role], given)  # the config's own numbers are known to fit
    first = dict(numbers)
    while any(config.beyond_autoscale(numbers)):
        numbers[max((r for r in ROLES if numbers[r] > floors[r]), key=lambda r: numbers[r] / first[r])] -= 1
    return numbers


def plan(workers: Sequence[tuple[Role, bool]], wanted: Mapping[Role, int], may_relabel: bool) -> ResizePlan:
    """Decides which workers leave, which change their role, and which are new.

    `workers` has each worker's role and whether it is ready. A role with too many workers first gives up those that are
    not ready, and then the last in the list. With `may_relabel`, a ready surplus worker switches between prefill and
    decode instead of leaving, if the other role has too few.
    """
    have = Counter(role for role, _ in workers)
    lacking, surplus = Counter(wanted) - have, have - Counter(wanted)
    roles: list[Role | None] = [role for role, _ in workers]
    last_first = reversed(range(len(workers)))
    unready_first = sorted(last_first, key=lambda index: workers[index][1])
    for index in unready_first:
        role, ready = workers[index]
        if surplus[role]:
            surplus[role] -= 1
            roles[index] = None
            if may_relabel and ready and role in PARTNER and lacking[PARTNER[role]]:
                lacking[PARTNER[role]] -= 1
                roles[index] = PARTNER[role]
    return ResizePlan(roles, list(lacking.elements()))
