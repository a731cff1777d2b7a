"""A vLLM plugin that gives CPU engines the connector options of a hybrid model on Ascend. It also adds a parser."""

import os
from pathlib import Path


def load():
    from vllm.tool_parsers import ToolParserManager

    from ray_epd.actors.engine import config
    from ray_epd.connectors.plugins.prefix_plugin import EPDPrefixConnector

    ToolParserManager.register_module("from_plugin", module=ToolParserManager.get_tool_parser("hermes"))
    connect, results = config._connect, EPDPrefixConnector.get_transfer_results

    def connect_as_on_ascend(engine, _, *connectors):
        connect(engine, {"kv_role": engine.additional_config["role"], "kv_load_failure_policy": "fail"}, *connectors)

    def lose_prefixes(connector, finished):
        ended = results(connector, finished)
        if Path(os.environ["RAY_EPD_CLUSTER"], "lose-prefixes").exists():
            ended.failed_recving.update(ended.finished_recving)
        return ended

    config._connect, EPDPrefixConnector.get_transfer_results = connect_as_on_ascend, lose_prefixes
