"""ray-epd and one vLLM server side by side, with a model that costs nothing, so that only the serving path is left."""

from contextlib import contextmanager
from functools import partial

from ray_epd.app.client.local_cluster import descendants
from tests.support.checkpoints import checkpoint
from tests.support.servers import CPU_FLAGS, ROOT, Cluster, plain


@contextmanager
def side_by_side(family, flags, api=None, **args):
    """Every request of ours is split, unless `args` say otherwise."""
    model = checkpoint(family)
    flags = CPU_FLAGS | {"worker_extension_cls": "benchmarks.free_model.Extension"} | flags
    with (
        plain(
            model, flags | (api or {}) | {"distributed_executor_backend": "uni"}, environment={"PYTHONPATH": str(ROOT)}
        ) as theirs,
        Cluster() as cluster,
        cluster.split(model, engine=flags, api=api or {}, **args) as ours,
    ):
        theirs.wait()
        ours.processes, theirs.processes = cluster.processes, partial(descendants, theirs.home)
        yield ours, theirs
