"""A file with several applications."""

import pytest
import yaml

from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError


def model(name, **args):
    return {"name": name, "route_prefix": f"/{name}", "import_path": file.IMPORT_PATH, "args": {"model": name} | args}


def gateway(applications):
    return {"name": "gateway", "import_path": "ray_epd.app:gateway", "args": {"applications": applications}}


def written(folder, *applications, **top):
    (path := folder / "config.yaml").write_text(yaml.safe_dump({"applications": list(applications), **top}))
    return path


def test_an_application_is_chosen_by_its_name_or_prefix_or_for_being_the_only_one(tmp_path):
    path = written(tmp_path, gateway(["vlm", "ocr"]), model("vlm"), model("ocr"))
    assert [served.config.model for served in file.read_all(path)] == ["vlm", "ocr"]
    assert file.read(path, "ocr").entry == file.read(path, route_prefix="/ocr").entry == model("ocr")
    assert file.read(path, "vlm", "/ocr").name == "vlm"
    assert file.read(written(tmp_path, gateway(["vlm"]), model("vlm"))).name == "vlm"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, "several applications: choose one with `--app vlm` or `--app ocr`"),
        ("orc", "no ray-epd application named 'orc': use `--app vlm` or `--app ocr`"),
        ("gateway", "is a gateway.*run `serve deploy .*config.yaml`"),
    ],
)
def test_an_unclear_choice_names_the_choices(tmp_path, name, expected):
    with pytest.raises(DeploymentError, match=expected):
        file.read(written(tmp_path, model("vlm"), model("ocr"), gateway(["vlm"])), name)


def test_a_mistake_names_its_application_and_holds_up_no_other(tmp_path):
    path = written(tmp_path, model("vlm"), model("ocr", decod={}) | {"transfer": {}})
    assert file.read(path, "vlm").config.model == "vlm"
    for read in (lambda: file.read(path, "ocr"), lambda: file.read_all(path)):
        with pytest.raises(DeploymentError, match=r"applications\.1\.transfer: .*\n  ocr: decod: unknown key"):
            read()


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (model("ocr") | {"name": "vlm"}, "2 are named 'vlm'"),
        (model("ocr") | {"route_prefix": "/vlm"}, "vlm and ocr are at '/vlm'"),
        (model("ocr") | {"route_prefix": "/vlm/v1"}, "'/vlm/v1' hides routes of vlm"),
        (gateway(["vlm", "orc"]), "gateway: applications: 'orc' is no ray-epd application of this file, which has vlm"),
        (gateway(["gateway"]), "'gateway' is no ray-epd application"),
        (gateway({"vlm": -1}), "gateway: applications.vlm"),
    ],
)
def test_applications_that_cannot_run_side_by_side_are_one_mistake(tmp_path, other, expected):
    (mistake,) = file.examine(written(tmp_path, model("vlm"), other)).mistakes
    assert expected in mistake


def test_applications_without_a_route_do_not_collide(tmp_path):
    path = written(tmp_path, *(model(name) | {"route_prefix": None} for name in ("a", "b")), model("c"))
    assert len(file.read_all(path)) == 3
