"""serve_config.yaml as people save it."""

import re
from pathlib import Path

import pytest

from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError

ROOT = Path(__file__).parents[3]
TEXT = (ROOT / "serve_config.yaml").read_text()
COMMENTED = f"# 配置，настройки, إعدادات 🙂\n{TEXT}"  # noqa: RUF001


def deployment(tmp_path, data):
    """Engine arguments reach vLLM as words on a command line."""
    (tmp_path / "config.yaml").write_bytes(data)
    served = file.read(tmp_path / "config.yaml")
    words = {key: str(value) for key, value in served.config.engine.items()}
    return served.config.model_dump() | {"engine": words}, *served[2:]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(TEXT.encode("utf-8-sig"), id="bom"),
        pytest.param(COMMENTED.encode(), id="other scripts"),
        pytest.param(COMMENTED.replace("\n", "\r\n").encode("utf-16"), id="utf-16"),
        pytest.param(re.sub(r": (\d+|false)(?=[}\n])", r': "\1"', TEXT).encode(), id="quoted"),
        pytest.param(
            TEXT.replace("encoder: {replicas: 1}", "encoder:\n      #  replicas: 2").encode(), id="empty section"
        ),
    ],
)
def test_it_gives_the_same_deployment(tmp_path, data):
    assert data != TEXT.encode() and deployment(tmp_path, data) == deployment(tmp_path, TEXT.encode())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (f"# 配置\n{TEXT}".encode("gbk"), "save the file as UTF-8"),
        (TEXT.replace("  port", "\tport").encode(), r"(?s)'\\t'.*line 4"),
        (TEXT.replace("8000", "80 00").encode(), "http_options.port .* must be a number"),
        (TEXT.replace("decode: {replicas: 1", "decode: {replicas: “1”").encode(), "decode.replicas: .* valid integer"),
        (b"", "has no application with"),
    ],
    ids=["legacy encoding", "tab", "port", "curly quotes", "empty"],
)
def test_or_an_error_that_names_the_cause(tmp_path, data, cause):
    with pytest.raises(DeploymentError, match=cause):
        deployment(tmp_path, data)
