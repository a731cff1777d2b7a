"""A Ray driver that places a deployment's workers as the fleet does, and prints what they were given."""

import asyncio
import json
import sys

import ray

from ray_epd.actors.fleet.lifecycle import Launcher
from ray_epd.actors.fleet.owner import Owner
from ray_epd.actors.fleet.registry import Roster
from ray_epd.configs.schema import ROLES, parse


async def place(args):
    config, roster = parse(args | {"placement_timeout_s": 60}), Roster()
    launcher = Launcher("epd", config, ray.remote(num_cpus=0)(Owner).remote(), roster)
    ids = [launcher.enlist(role) for role in ROLES[::-1] for _ in range(config.role(role).replicas)]
    await asyncio.gather(*map(launcher.place, ids))
    placed = []
    for worker in list(roster.workers.values()):
        group = ray.util.placement_group_table(ray.util.get_placement_group(worker.actor))
        seen = await launcher.actors[worker.id].__ray_call__.remote(lambda _: dict(__import__("os").environ))
        placed.append(
            {
                "role": worker.role,
                "threads": seen.get("OMP_NUM_THREADS"),
                "node": worker.node,
                "devices": worker.devices,
                "bundle_nodes": list(group["bundles_to_node_id"].values()),
                "visible": seen.get("CUDA_VISIBLE_DEVICES" if config.device == "cuda" else "ASCEND_RT_VISIBLE_DEVICES"),
            }
        )
        await launcher.remove(worker.id)
    return placed


if __name__ == "__main__":
    ray.init(sys.argv[1], log_to_driver=False)
    print(json.dumps(asyncio.run(place(json.loads(sys.argv[2])))))
