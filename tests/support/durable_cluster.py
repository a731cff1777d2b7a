"""A cluster with Ray's fault tolerance on RocksDB, whose GCS or whole head node can be killed and started again."""

import subprocess
import time
from contextlib import suppress
from unittest import mock

import psutil

from ray_epd.app.client import local_cluster
from ray_epd.app.client.connection import RequestError
from ray_epd.app.client.local_cluster import free_port
from tests.support.servers import Cluster, eventually


class DurableCluster(Cluster):
    """Clients use `worker_port`, where Serve listens on the other nodes, since the head's own port goes with it."""

    def __init__(self, session):
        super().__init__(f"--port={free_port()}", session=session)
        self.worker_port, self._restarted = self.hold_port(), []
        self.environment |= {
            "RAY_gcs_storage": "rocksdb",
            "RAY_gcs_storage_path": str(self.home / "gcs"),
            "RAY_gcs_rpc_server_reconnect_timeout_s": "600",
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(self.worker_port),
        }
        (self.home / "gcs").mkdir()

    def restart_gcs(self, after_s):
        """`ray start` is stopped first, since it would end the rest of the head node when it saw the GCS die."""
        psutil.Process(self._head.pid).suspend()
        (gcs,) = (process for process in self.processes() if process.name() == "gcs_server")
        command, environment = gcs.cmdline(), gcs.environ()
        gcs.kill()
        time.sleep(after_s)
        self._restarted.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        eventually(self._answers, 120, 0.5)

    def restart_head(self, after_s):
        for process in [*psutil.Process(self._head.pid).children(recursive=True), *self._restarted, self._head]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait()
        time.sleep(after_s)
        (self.home / "ray.log").unlink()  # it names the old dashboard
        # `ray start` refuses an address that another node on this machine uses.
        blind = "from ray._private import services; services.find_gcs_addresses = set"
        with mock.patch.object(local_cluster, "_RAY_COMMAND", blind + local_cluster._RAY_COMMAND):
            self.__enter__()

    def _answers(self):
        with suppress(RequestError):
            return self.listing("nodes")
        return False
