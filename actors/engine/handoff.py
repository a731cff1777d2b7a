"""How a job asks its engine to hold KV pages or to load them.

This is the one place that knows how our KV plugin differs from a stock connector (`transfer.backend: vllm`).
"""

import os
import socket
from contextlib import ExitStack
from typing import Any, ClassVar, Protocol

from msgspec.structs import asdict

from ray_epd.configs.schema import Config, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.plugin_params import KVParams, KVResult, Settings

Params = dict[str, Any]  # vLLM's `kv_transfer_params`


class Handoff(Protocol):
    """Builds the `kv_transfer_params` for the KV connector in a worker's engine."""

    config: dict[str, Any]  # for vLLM's KVTransferConfig
    cuts_last_token: ClassVar[bool]  # the connector drops a prefill prompt's last token itself, so we must not
    shares_prefixes: ClassVar[bool]  # our prefix plugin may run beside the connector
    serves_both_roles: ClassVar[bool]  # an engine with this connector can both prefill and decode
    needs_release: ClassVar[bool]  # the connector holds prefill's pages until it is told to release them

    def to_hold(self, job: m.Job) -> Params:
        """The params with which the engine keeps a prefill request's pages after the request has ended."""

    def held(self, where: m.PendingKV, result: Params | None, gang_rank: int | None) -> m.Prefilled | None:
        """Makes a prefill job's result from the params of its last output. None if no pages are held."""

    def to_load(self, kv: m.AnyKV) -> Params:
        """The params with which a decode request loads these pages instead of computing them."""

    def loaded(self, job: m.Job, external_tokens: int) -> m.Loaded | None:
        """Returns the report of a KV load, made from vLLM's count of externally cached tokens.

        None if the ranks report their loads themselves.
        """


def kind(config: Config) -> type[Handoff]:
    return StockHandoff if config.transfer.backend == "vllm" else OwnHandoff


def create(config: Config, role: Role, worker_id: str, settings: Settings) -> Handoff:
    if kind(config) is StockHandoff:
        return StockHandoff(config, role, worker_id, settings.worker.host)
    return OwnHandoff(settings)


class OwnHandoff:
    """Speaks to `connectors/plugins/kv_plugin.py`."""

    cuts_last_token: ClassVar[bool] = False
    shares_prefixes: ClassVar[bool] = True
    serves_both_roles: ClassVar[bool] = True
    needs_release: ClassVar[bool] = True

    def __init__(self, settings: Settings) -> None:
        self.config: dict[str, Any] = {
            "kv_connector": "EPDKVConnector",
            "kv_connector_module_path": "ray_epd.connectors.plugins.kv_plugin",
            "kv_connector_extra_config": settings.dump(),
        }

    def to_hold(self, job: m.Job) -> Params:
        return KVParams(hold=True).dump()

    def held(self, where: m.PendingKV, result: Params | None, gang_rank: int | None) -> m.Prefilled | None:
        return m.HeldKV(**asdict(where), **asdict(KVResult.load(result))) if result else None

    def to_load(self, kv: m.AnyKV) -> Params:
        assert isinstance(kv, m.ReadableKV)
        return KVParams(source=kv).dump()

    def loaded(self, job: m.Job, external_tokens: int) -> m.Loaded | None:
        return None


class StockHandoff:
    """Speaks the `kv_transfer_params` of NIXL, vLLM's Mooncake connector and vllm-ascend's."""

    cuts_last_token: ClassVar[bool] = True
    shares_prefixes: ClassVar[bool] = False
    serves_both_roles: ClassVar[bool] = False
    needs_release: ClassVar[bool] = False

    def __init__(self, config: Config, role: Role, worker_id: str, host: str) -> None:
        """Sets the connectors' ports in this process's environment, so call it before the engine starts.

        The connectors bind those ports themselves, later. The best that we can do is to name ports that are free now.
        """
        port = _free_ports(host, config.ranks(role) + 1)
        url_host = f"[{host}]" if ":" in host else host
        self._bootstrap = f"http://{url_host}:{port}"
        os.environ["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(port)
        os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"], os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = host, str(port + 1)
        self._engine_id = worker_id
        self.config: dict[str, Any] = {
            "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
            **config.transfer.connector,
            "engine_id": worker_id,
            "kv_port": port + 1,
            "kv_load_failure_policy": "fail",  # the proxy then makes another attempt, which shows in the trace
        }

    def to_hold(self, job: m.Job) -> Params:
        return {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": job.id}

    def held(self, where: m.PendingKV, result: Params | None, gang_rank: int | None) -> m.Prefilled | None:
        """vLLM's Mooncake connector returns no result. It expects a router to tell decode where the pages are."""
        for_mooncake = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": where.job,
            "remote_engine_id": self._engine_id + ("" if gang_rank is None else f"_dp{gang_rank}"),
            "remote_bootstrap_addr": self._bootstrap,
        }
        return m.StockKV(params=result or for_mooncake)

    def to_load(self, kv: m.AnyKV) -> Params:
        assert isinstance(kv, m.StockKV)
        return dict(kv.params)

    def loaded(self, job: m.Job, external_tokens: int) -> m.Loaded | None:
        return m.Loaded(job=job.id, transport=self.config["kv_connector"], tokens=external_tokens)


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
