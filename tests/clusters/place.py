"""A Ray driver that places a deployment's workers as the fleet does, and prints what they were given."""

import asyncio
import json
import sys

import ray

from ray_epd.actors.control.spec import Version
from ray_epd.actors.fleet.ray_launcher import RayLauncher
from ray_epd.configs.schema import ROLES, parse


async def place(args):
    config, launcher = parse(args), RayLauncher("epd")
    version = Version.of(config, "", {})
    roles = {f"{role}-{n}-test": role for role in ROLES[::-1] for n in range(config.role(role).replicas)}
    async with asyncio.timeout(60):
        await asyncio.gather(*(launcher.reserve(worker, role, version, None) for worker, role in roles.items()))
    placed = []
    for name, role in roles.items():
        worker = await launcher.locate(name)
        group = ray.util.placement_group_table(ray.util.get_placement_group(f"epd/{name}"))
        seen = await ray.get_actor(f"epd/{name}").__ray_call__.remote(lambda _: dict(__import__("os").environ))
        placed.append(
            {
                "role": role,
                "threads": seen.get("OMP_NUM_THREADS"),
                "node": worker.node,
                "devices": worker.devices,
                "bundle_nodes": list(group["bundles_to_node_id"].values()),
                "visible": seen.get("CUDA_VISIBLE_DEVICES" if config.device == "cuda" else "ASCEND_RT_VISIBLE_DEVICES"),
            }
        )
        await launcher.remove(name)
    return placed


if __name__ == "__main__":
    ray.init(sys.argv[1], namespace="serve", log_to_driver=False)
    print(json.dumps(asyncio.run(place(json.loads(sys.argv[2])))))
