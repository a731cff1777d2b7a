"""How a job asks the engine's KV connector to hold or to load pages: our connector, or a stock one."""

import os
import socket
from contextlib import ExitStack
from typing import Any

from msgspec.structs import asdict

from ray_epd.configs.schema import Config, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.plugin_params import KVParams, KVResult, Settings


class OwnHandoff:
    stock = False

    def __init__(self, settings: Settings) -> None:
        self.config: dict[str, Any] = {
            "kv_connector": "EPDKVConnector",
            "kv_connector_module_path": "ray_epd.connectors.plugins.kv_plugin",
            "kv_connector_extra_config": settings.dump(),
        }

    def to_hold(self, job: m.Job) -> dict[str, Any]:
        return KVParams(hold=True).dump()

    def held(self, job: m.Job, engine: int, result: dict[str, Any] | None) -> dict[str, Any] | None:
        """The fields of HeldKV that say where the pages are, or None if none are held."""
        return result and asdict(KVResult.load(result))

    def to_load(self, kv: m.HeldKV) -> dict[str, Any]:
        return KVParams(source=kv).dump()


class StockHandoff:
    """Speaks the `kv_transfer_params` of NIXL, vLLM's Mooncake connector and vllm-ascend's."""

    stock = True

    def __init__(self, config: Config, role: Role, worker_id: str, host: str) -> None:
        """These connectors bind their ports themselves, so the best we can do is to name free ones."""
        port = _free_ports(host, config.ranks(role) + 1)
        self._bootstrap = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        os.environ["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(port)
        os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"], os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = host, str(port + 1)
        self._engine_id, self._data_parallel = worker_id, config.parallel_size(role, "data") > 1
        self.config: dict[str, Any] = {
            "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
            **config.transfer.connector,
            "engine_id": worker_id,
            "kv_port": port + 1,
            "kv_load_failure_policy": "fail",  # the proxy then computes again, and the trace shows it
        }

    def to_hold(self, job: m.Job) -> dict[str, Any]:
        return {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": job.id}

    def held(self, job: m.Job, engine: int, result: dict[str, Any] | None) -> dict[str, Any] | None:
        mooncake = {  # it returns nothing, and expects the router to know
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": job.id,
            "remote_engine_id": self._engine_id + (f"_dp{engine}" if self._data_parallel else ""),
            "remote_bootstrap_addr": self._bootstrap,
        }
        return {"stock": result or mooncake}

    def to_load(self, kv: m.HeldKV) -> dict[str, Any]:
        return dict(kv.stock)


Handoff = OwnHandoff | StockHandoff


def _free_ports(host: str, count: int) -> int:
    """The first of `count` free ports in a row."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    while True:
        with ExitStack() as bound:
            first = int(bound.enter_context(socket.create_server((host, 0), family=family)).getsockname()[1])
            try:
                for port in range(first + 1, first + count):
                    bound.enter_context(socket.create_server((host, port), family=family))
            except (OSError, OverflowError):
                continue
            return first
