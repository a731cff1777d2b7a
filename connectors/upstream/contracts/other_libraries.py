"""The private names that we use in Ray, torch, FastAPI, pydantic and Python.

Where a name is compiled or is only text, its entry names the nearest thing that the source has.
`tests/contracts/of_other_libraries.py` and `of_listeners.py` check how these names behave.
"""

from ray_epd.connectors.upstream.entries import PrivateName

_SERVE_CLIENT = "ray.serve._private.client:ServeControllerClient"
SERVE = (
    PrivateName(
        target="ray.serve.context:_get_global_client",
        why="Serve's public API does not give its host, port or URL. This client has `http_config` and `root_url`.",
    ),
    PrivateName(
        target=f"{_SERVE_CLIENT}._controller",
        why="Nothing public gives the handle of Serve's controller, in which we read and write its config in one step.",
    ),
    *(
        PrivateName(
            target=f"ray.serve._private.controller:ServeController.{method}",
            why="Otherwise only the dashboard gives or takes Serve's config, and it has no compare-and-set.",
        )
        for method in ("_read_config_checkpoint", "apply_config")
    ),
    *(
        PrivateName(
            target=f"ray.serve._private.application_state:ApplicationStateManager.{method}",
            why="Which applications live, and which have failed, must be read in the same step as the config.",
        )
        for method in ("list_app_statuses", "get_deployments_statuses")
    ),
    PrivateName(
        target="ray.serve._private.deploy_utils:get_app_code_version",
        why="A replica knows its `code_version`, but nothing public says which config has that version.",
    ),
    PrivateName(
        target=f"{_SERVE_CLIENT}.get_serve_status",
        why="`serve.status()` describes every replica, which is too slow to ask each second.",
    ),
    PrivateName(
        target="ray.serve._private.thirdparty.get_asgi_route_name:get_asgi_route_name",
        why="Serve names a request in its access log only by the `routes` and `router` that it finds on the ASGI app.",
    ),
    PrivateName(
        target="ray.serve._private.haproxy_templates:HAPROXY_CONFIG_TEMPLATE",
        why="Serve has no setting for the addresses in two of its `bind` lines, so we rewrite those lines.",
    ),
)

RAY = (
    *(
        PrivateName(
            target=f"ray.experimental.internal_kv:_internal_kv_{operation}",
            why="Ray's key-value store, which its fault tolerance keeps when the head node is lost, has no public API.",
        )
        for operation in ("get", "put", "list", "del")
    ),
    PrivateName(
        target="ray._private.state:GlobalState.get_draining_nodes",
        why="`ray.nodes()` does not show which nodes are draining.",
    ),
    PrivateName(
        target="ray._private.state:available_resources_per_node",
        why="`ray.nodes()` does not show what each node has free.",
    ),
    PrivateName(
        target="ray._private.ray_logging:get_worker_log_file_name",
        why="We find an actor's log files by their names, since Ray's `get_log` needs the dashboard and has no bound.",
    ),
    PrivateName(
        target="ray.util.placement_group:placement_group",
        why="Its `_soft_target_node_id` prefers a node without requiring it, which no public option does.",
    ),
    PrivateName(
        target="ray._common.constants:HEAD_NODE_RESOURCE_NAME",
        why="Only the resource `node:__internal_head__` names the head node before the cluster is known.",
    ),
)

TORCH = PrivateName(
    target="torch.distributed.distributed_c10d:ProcessGroupGloo",
    why=(
        "torch's public groups are parts of the one global group, which is vLLM's. So we build ours from `_Options`, "
        "`_devices` and `_timeout`, and on an NPU from torch_npu's `ProcessGroupHCCL`, which is untested without one."
    ),
)

VALIDATION = (
    PrivateName(
        target="fastapi._compat:ModelField._type_adapter",
        why="vLLM makes the routes, so a field's validator can be changed only afterwards, on our copy of the field.",
    ),
    PrivateName(
        target="pydantic_core:SchemaValidator",
        why="Without its `_use_prebuilt`, nested models would keep the validators that report every bad entry.",
    ),
)

HUGGING_FACE = PrivateName(
    target="huggingface_hub._revision:ResolvedRevision.resolved",
    why="Only this attribute of vLLM's `revision` names the commit that a worker has loaded. A folder's has none.",
)

PYTHON = (
    PrivateName(
        target="argparse:ArgumentParser._option_string_actions",
        why="A parser has no public way to say how a flag takes its values.",
    ),
    PrivateName(
        target="argparse:_AppendAction",
        why="Only an action's class says whether its flag may be repeated.",
    ),
)
