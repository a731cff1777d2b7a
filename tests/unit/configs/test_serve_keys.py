"""Keys of the Serve file that Serve would ignore, and mistakes that hide each other."""

from pathlib import Path

import pytest

from ray_epd.configs import file, serve_keys
from ray_epd.configs.errors import DeploymentError

ROOT = Path(__file__).parents[3]


@pytest.fixture
def written(tmp_path):
    def written(top="", application="", args="{model: m}"):
        ours = f"  - import_path: ray_epd.app:build\n    {application}\n    args: {args}\n"
        (path := tmp_path / "config.yaml").write_text(f"{top}\napplications:\n{ours}")
        return path

    return written


@pytest.mark.parametrize(
    ("top", "application", "expected"),
    [
        ("http_option: {port: 1}", "", "http_option: unknown key; the nearest valid one is 'http_options'"),
        ("HTTP-Options: {}", "", "the nearest valid one is 'http_options'"),
        ("http_options: {prot: 1}", "", "http_options.prot: unknown key; the nearest valid one is 'port'"),
        ("port: 1", "", "port: belongs under `http_options`"),
        ("transfer: {}", "", "transfer: belongs under `args`"),
        ("", "transfer: {}", "applications.0.transfer: belongs under `args`"),
        ("", "tranfser: {}", "unknown key; 'transfer' belongs under `args`"),
        ("", "max-model-len: 9", "belongs under `args.engine`"),
        ("", "api_key: k", "belongs under `args.api`"),
        ("", "pool_size: 1GiB", "in a section of `args`, such as `transfer`"),
        ("", "http_options: {}", "applications.0.http_options: belongs at the top of the file"),
        ("", "route_prefx: /a", "the nearest valid one is 'route_prefix'"),
        ("", "env_vars: {}", "belongs under `runtime_env`"),
        ("", "runtime_env: {HF_TOKEN: t}", "runtime_env.HF_TOKEN: belongs under `env_vars`"),
        ("", "deployments: [{name: Fleet, ray_actor_options: {num_cpu: 1}}]", "ray_actor_options.num_cpu: unknown"),
        ("x-shared: &t {}", "transfer: *t", "applications.0.transfer: belongs under `args`"),
    ],
)
def test_a_slip_is_refused_with_its_place(written, top, application, expected):
    with pytest.raises(DeploymentError) as refusal:
        file.read(written(top, application))
    _, line = str(refusal.value).splitlines()
    assert expected in line


@pytest.mark.parametrize(
    ("top", "args"),
    [
        ("x-engine: &e {seed: 1}", "{model: m, engine: *e}"),
        ("x-engine: {}", "{model: m}"),
        ("engine: &e {seed: 1}", "{model: m, engine: {<<: *e}}"),
        ("defaults: {a: [&m m]}", "{model: *m}"),
    ],
)
def test_keys_that_hold_anchors_or_are_set_aside_are_left_alone(written, top, args):
    assert file.examine(written(top, args=args))[1:] == ([], [])


@pytest.mark.parametrize("top", ["description: ours", "name: ours", "version: 2", "owner: us", "config_id: a\n" * 2])
def test_another_key_without_effect_is_only_a_doubt(written, top):
    assert file.read(written(top)).config.model == "m" and len(file.examine(written(top)).doubts) == 1


def test_no_mistake_hides_another_and_the_rest_of_the_config_remains(written):
    args = "{model: m, decod: {}, routing: {split: no}, engine: {dtyp: half, seed: 1}, limits: {media_networks: [x]}}"
    (served,), mistakes, _ = file.examine(written("http_options: {port: x}", "transfer: {}", args))
    places = [mistake.replace(" in ", ":").partition(":")[0] for mistake in mistakes]
    in_args = ["decod", "routing.split", "engine.dtyp", "limits.media_networks.0"]
    assert sorted(places) == sorted(["applications.0.transfer", "http_options.port", *in_args])
    assert served.config.engine == {"seed": 1}


@pytest.mark.parametrize("args", ["{}", "[a]", "m", "{model: [m]}", "&loop {engine: *loop}"])
def test_args_without_a_model_give_no_config(written, args):
    applications, mistakes, _ = file.examine(written(args=args))
    assert not applications and mistakes


@pytest.mark.parametrize("path", [ROOT / "serve_config.yaml", *ROOT.glob("configs/*.yaml")], ids=lambda path: path.name)
def test_our_own_files_have_no_key_without_effect(path):
    assert file.examine(path)[1:] == ([], [])


def test_the_keys_are_those_of_serves_schema():
    from ray.runtime_env import RuntimeEnv
    from ray.serve import config, schema

    models = {
        "": schema.ServeDeploySchema,
        "http_options": schema.HTTPOptionsSchema,
        "grpc_options": schema.gRPCOptionsSchema,
        "applications": schema.ServeApplicationSchema,
        "logging_config": schema.LoggingConfig,
        "deployments": schema.DeploymentSchema,
        "ray_actor_options": schema.RayActorOptionsSchema,
        "autoscaling_config": config.AutoscalingConfig,
    }
    theirs = {section: set(model.model_fields) for section, model in models.items()}
    theirs["applications"] -= {"host", "port"}  # it has them only to refuse them
    theirs["runtime_env"] = {key for key in RuntimeEnv.known_fields if not key.startswith("_")}
    assert {section: set(keys.split()) for section, keys in serve_keys.SECTIONS.items()} == theirs
