"""Reads and writes our application's entry in Serve's config.

Serve takes only a whole config, with every application, and has no compare-and-set. But its controller is an actor that
does one thing at a time. So we send it a function that reads, compares and writes in one step, and no deploy can come
in between. The functions are nested so that Ray sends their code, since the controller may not have ray-epd installed.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import ValidationError
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.context import _get_global_client
from ray.serve.schema import APIType, ServeApplicationSchema

from ray_epd.actors.control.spec import Entry
from ray_epd.actors.control.supervisor.serve import ServeReading
from ray_epd.actors.fleet.ray_calls import ask_ray
from ray_epd.configs import redact
from ray_epd.configs.errors import DeploymentError, our_error
from ray_epd.configs.file import FLEET, IMPORT_PATH

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_ERROR_CHARS = 1000


class RayServeLink:
    """`ServeLink` in `actors/control/supervisor/serve.py` says what each method promises."""

    def __init__(self, application: str) -> None:
        self._application = application

    async def read(self) -> ServeReading:
        name = self._application

        def read(controller: Any) -> tuple[Any, ...]:
            applications = controller.application_state_manager
            status = applications.list_app_statuses(APIType.DECLARATIVE).get(name)
            return *controller._read_config_checkpoint()[:2], status, applications.get_deployments_statuses(name)

        while True:
            with suppress(RayTaskError):  # the controller could not read its own config from Ray
                deployed_at, config, status, deployments = await _in_controller(read)
                break
            await asyncio.sleep(_RETRY_S)
        ours = next((app for app in config.applications if app.name == name), None) if config and status else None
        if ours is None or ours.import_path != IMPORT_PATH or status.status == "DELETING":
            return ServeReading(deployed_at, None)
        is_replacing_fleet = any(found.name == FLEET and found.status != "HEALTHY" for found in deployments)
        entry = ours.model_dump(mode="json", exclude_unset=True)
        reading = ServeReading(deployed_at, entry, get_app_code_version(ours), is_replacing_fleet)
        if status.status != "DEPLOY_FAILED":
            return reading
        errors = {failing.name: failing.message for failing in deployments if failing.status == "DEPLOY_FAILED"}
        failed: Literal["build", "fleet", "proxies"] = "fleet" if FLEET in errors else "proxies" if errors else "build"
        error = our_error(errors.get(FLEET) or next(iter(errors.values()), status.message))
        return replace(reading, error=redact.text(" ".join(error.split())[-_ERROR_CHARS:]), failed=failed)

    def check(self, entry: Entry) -> None:
        try:
            ServeApplicationSchema.model_validate(entry)
        except ValidationError as error:
            reasons = "; ".join(detail["msg"] for detail in error.errors())
            raise DeploymentError(f"Serve would refuse this beside the file's `deployments`: {reasons}") from None

    async def write(self, entry: Entry, instead_of: ServeReading) -> None:
        name, expected = self._application, (instead_of.deployed_at, instead_of.entry)

        def write(controller: Any) -> None:
            deployed_at, config, _ = controller._read_config_checkpoint()
            # The saved config still lists an application that Python code has deleted or replaced since.
            statuses = controller.application_state_manager.list_app_statuses(APIType.DECLARATIVE)
            live = {name for name, status in statuses.items() if status.status != "DELETING"}
            entries = {app.name: app for app in config.applications if app.name in live}
            if name in entries and (deployed_at, entries[name].model_dump(mode="json", exclude_unset=True)) == expected:
                config.applications = list((entries | {name: ServeApplicationSchema.model_validate(entry)}).values())
                controller.apply_config(config, deployment_time=deployed_at)

        try:
            await _in_controller(write)
        except RayTaskError as error:  # the next round tries again, until the rollout's deadline
            logger.warning("Serve did not take the config: %r", error.cause)


async def _in_controller(function: Callable[[Any], Any]) -> Any:
    while True:
        try:
            client: Any = await ask_ray(_get_global_client)
            return await client._controller.__ray_call__.remote(function)
        except (RayActorError, OutOfMemoryError) as error:
            logger.warning("Serve's controller does not answer: %s", error)
            await asyncio.sleep(_RETRY_S)
