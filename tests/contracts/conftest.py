import os

import pytest


@pytest.fixture(scope="session")
def built():
    """A decode worker's EngineConfig for a tiny model that takes images. A test must copy what it changes."""
    from ray_epd.actors.engine import config as engine_config
    from ray_epd.actors.engine.handoff import OwnHandoff
    from ray_epd.configs.schema import parse
    from ray_epd.connectors.messages import Address
    from ray_epd.connectors.messages.plugin_params import Settings
    from tests.support.servers import CPU_FLAGS

    args = {"model": os.environ["TINY_QWEN_VL"], "engine": CPU_FLAGS, "api": {"enable_scale_out": True}}
    settings = Settings(Address("127.0.0.1", 1, ""), "p2p", "tcp", "get", 1 << 20)  # nothing dials this address
    return engine_config.build(parse(args), "decode", "cpu", settings, OwnHandoff(settings), 0)


@pytest.fixture(scope="module")
def api(built):
    """The API layer as `build.start` assembles it, but without our wrappers. Requests reach it within this process."""
    from tests.contracts.api_layer import api_layer

    with api_layer(built) as layer:
        yield layer
