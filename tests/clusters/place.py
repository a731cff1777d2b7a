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
    gangs = [
        (gang(f"{role}-{n}-test", role, version), role) for role in ROLES[::-1] for n in range(version.wanted[role])
    ]
    async with asyncio.timeout(60):
        await asyncio.gather(*(launcher.reserve(ids, role, version, None) for ids, role in gangs))
    placed = []
    for name, first, role in [(name, ids[0], role) for ids, role in gangs for name in ids]:
        worker = await launcher.locate(name)
        group = ray.util.placement_group_table(ray.util.get_placement_group(f"epd/{first}"))
        seen = await ray.get_actor(f"epd/{name}").__ray_call__.remote(lambda _: dict(__import__("os").environ))
        placed.append(
            {
                "role": role,
                "threads": seen.get("OMP_NUM_THREADS"),
                "rendezvous": worker.rendezvous,
                "node": worker.node,
                "devices": worker.devices,
                "bundle_nodes": list(group["bundles_to_node_id"].values()),
                "visible": seen.get("CUDA_VISIBLE_DEVICES" if config.device == "cuda" else "ASCEND_RT_VISIBLE_DEVICES"),
            }
        )
    for ids, _ in gangs:
        await launcher.remove(ids[0])
    return placed


async def compete(args):
    """Asks for two gangs at once, of which the cluster has room for one, and then for a lone worker."""
    version, launcher = Version.of(parse(args), "", {}), RayLauncher("epd")
    asked = {
        asyncio.create_task(launcher.reserve(gang(name, "decode", version), "decode", version, None)): name
        for name in ("decode-0-test", "decode-1-test")
    }
    async with asyncio.timeout(60):
        (first,), (second,) = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
        await launcher.reserve(["prefill-0-test"], "prefill", version, None)
        await asyncio.sleep(1)
        meanwhile = {"waits": not second.done(), "free": ray.available_resources()["GPU"]}
        await launcher.remove(asked[first])
        await second
    for name in (asked[second], "prefill-0-test"):
        await launcher.remove(name)
    return meanwhile


def gang(name, role, version):
    return [name, *(f"{name}-r{rank}" for rank in range(1, version.gang_size(role)))]


if __name__ == "__main__":
    ray.init(sys.argv[1], namespace="serve", log_to_driver=False)
    print(json.dumps(asyncio.run((compete if sys.argv[3:] == ["compete"] else place)(json.loads(sys.argv[2])))))
