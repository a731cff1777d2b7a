"""No other host can reach a private cluster. tests/engines/test_listeners.py has the other kinds of engines."""

import pytest

from tests.support.listeners import assert_only_on_loopback, listeners
from tests.support.media import ask, image
from tests.support.parity import assert_split

pytestmark = pytest.mark.ci


def test_everything_listens_on_loopback_only(cluster, split):
    answer = split.openai.chat.completions.create(model=split.model, messages=ask(image(8801), "Who?"), max_tokens=2)
    assert_split(split.trace(answer.id), encoded=1)
    assert_only_on_loopback(cluster, "ray-epd::encoder", "ray-epd::prefill", "ray-epd::decode")
    assert cluster.port in {listener.port for listener in listeners(cluster.processes())}
