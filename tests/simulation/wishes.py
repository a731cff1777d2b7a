"""The configs that a simulated operator asks for, and the record of what may therefore be in force."""

import math
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

from ray_epd.configs import digests
from ray_epd.configs.schema import ROLES
from tests.simulation.ray_double import DIES_LOADING, REFUSED
from tests.simulation.serve_double import BROKEN_TEMPLATE, FLEET_FAILS_EARLY, FLEET_FAILS_LATE, parse

GOOD = ("in place", "numbers", "one role", "all roles", "hand-off", "model", "api", "pools", "proxies", "ranks")
BAD = ("refused", "dies loading", "proxy fails", "fleet fails")
_COUNTS = [(0, 0, 1), (1, 0, 1), (0, 0, 2), (0, 1, 1), (0, 1, 1), (0, 1, 1), (1, 1, 1), (0, 1, 2), (0, 2, 1)]


@dataclass(eq=False)
class Wish:
    args: dict
    kind: str
    by_serve: bool
    splits: bool  # the application began with prefill, so decode keeps its plugin even while there is none
    until: float = math.inf  # when it was known to be out of force for good

    def __post_init__(self):
        self.config = parse(self.args)
        self.replicas = {role: self.config.role(role).replicas for role in ROLES}  # resizes change them
        self.counts = {role: {count} for role, count in self.replicas.items()}  # all that they have been

    number = property(lambda self: self.args["limits"]["requests"])

    def workers(self, role):
        return self.replicas[role] * self.config.parallel_size(role, "data")

    @cached_property
    def settings(self):
        prefill = self.config.prefill.model_copy(update={"replicas": int(self.splits)})
        return {role: digests.settings(self.config.model_copy(update={"prefill": prefill}), role, {}) for role in ROLES}

    def resize(self, replicas):
        self.replicas |= replicas
        for role, count in replicas.items():
            self.counts[role].add(count)


def first_args(rng, split):
    args = {
        "model": "model-1",
        "device": "cuda",
        "engine": {},
        **{role: {"replicas": count, "engine": {}} for role, count in numbers(rng, True).items()},
        "proxy": {"replicas": 1},
        "routing": {"split": split},
        "limits": {"requests": 1},
        "placement_timeout_s": 8,
        "canary_timeout_s": 15,
    }
    return _bounded(args | {"autoscale": {"max_devices": rng.choice([3, 4])}} if rng.random() < 0.25 else args)


def with_gangs(rng, args):
    """`args` with other numbers of data-parallel ranks. Most such replicas may span nodes."""
    args = deepcopy(args)
    for role, sizes in (("prefill", [1, 2]), ("decode", [2, 2, 3])):
        args[role]["engine"]["data_parallel_size"] = size = rng.choice(sizes)
        args[role]["span_nodes"] = size > 1 and rng.random() < 0.85
    if "autoscale" in args:
        args["autoscale"]["max_devices"] = 11
    return args


def _bounded(args):
    if "autoscale" in args:
        most = {"encoder": 1, "prefill": 2 if args["prefill"]["replicas"] else 0, "decode": 2}
        args["autoscale"] |= {"min_replicas": {"prefill": 0}, "max_replicas": most}
    return args


def numbers(rng, splits):
    """Other numbers of workers that the running ones could work with."""
    encoders, prefills, decodes = rng.choice(_COUNTS)
    return {"encoder": encoders, "prefill": prefills * splits, "decode": decodes}


def changed(rng, before, kind, number, splits):
    """`args` with a change of this kind. `limits.requests` is the config's number, so no two configs are the same."""
    args = deepcopy(before)
    args["limits"]["requests"] = number
    # These two last only until the next change, since they make a schedule slower, or excuse a lack of room.
    args["proxy"]["replicas"] = 2 if kind == "proxies" or rng.random() < 0.1 else 1
    args["decode"]["engine"].pop("tensor_parallel_size", None)
    # The autoscaler may leave only decode with a worker, and a bad config must break a role that has one.
    role = "decode" if "autoscale" in args else rng.choice([role for role in ROLES if args[role]["replicas"]])
    match kind:
        case "in place":
            args["routing"]["split"] = rng.choice(["always", "auto"])
        case "numbers":
            for role, count in numbers(rng, splits).items():
                args[role]["replicas"] = count
        case "one role":
            args[role]["engine"]["max_num_seqs"] = number
        case "all roles":
            args["engine"]["max_num_batched_tokens"] = number
        case "hand-off":
            args["engine"]["max_model_len"] = number
        case "model":
            args["model"] = f"model-{number}"
        case "api":
            args["api"] = {"response_role": f"role-{number}"}
        case "ranks" if "autoscale" not in args:
            args["decode"]["engine"]["tensor_parallel_size"] = 2
        case "gangs":
            args = with_gangs(rng, args)
        case "pools":
            args["transfer"] = {"pool_size": number << 20}
        case "refused" | "dies loading" | "proxy fails" | "fleet fails":
            args = changed(rng, args, rng.choice(["in place", "in place", "all roles", "model"]), number, splits)
            if kind == "proxy fails":
                args["api"] = {"chat_template": BROKEN_TEMPLATE}
            elif kind == "fleet fails":
                args["api"] = {"chat_template": rng.choice([FLEET_FAILS_EARLY, FLEET_FAILS_LATE])}
            else:
                args[role]["engine"]["max_num_seqs"] = REFUSED if kind == "refused" else DIES_LOADING
    return _bounded(args)
