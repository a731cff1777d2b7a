"""Changes the config of a running application, in both ways, while clients check each greedy answer."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import yaml

from ray_epd.app import RequestError, connect
from tests.support.media import ask, image
from tests.support.sabotage import sabotage
from tests.support.servers import eventually
from tests.support.traffic import go_on, steady


def merged(args, changes):
    result = deepcopy(args)
    for key, value in changes.items():
        result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


class Operator:
    def __init__(self, cluster, split, key=None):
        self.cluster, self.split, self.key = cluster, split, key
        self.epd = connect(split.url, api_key=key)
        self.serve_config = deepcopy(split.serve_config)

    @property
    def args(self):
        return self.serve_config["applications"][0]["args"]

    def changed(self, changes):
        config = deepcopy(self.serve_config)
        config["applications"][0]["args"] = merged(self.args, changes)
        return config

    def command(self, *words):
        line = [Path(sys.executable).parent / "epd", *words, "--url", self.split.url]
        environment = self.cluster.environment | ({"VLLM_API_KEY": self.key} if self.key else {})
        return subprocess.run(line, env=os.environ | environment, capture_output=True, text=True, check=False)

    def apply(self, changes, *options):
        """Runs `epd apply`. Later changes build on this one if it has succeeded."""
        config, path = self.changed(changes), self.cluster.home / "applied.yaml"
        path.write_text(yaml.safe_dump(config))
        result = self.command("apply", path, *options)
        print(result.stdout, result.stderr)
        if result.returncode == 0 and not options:
            self.serve_config = config
            self.wait_for_serve("RUNNING")
        return result

    @contextmanager
    def applying(self, changes):
        """Runs `apply` meanwhile, and yields a function that waits for its result."""
        with ThreadPoolExecutor(1) as thread:
            yield thread.submit(self.apply, changes).result

    def deploy(self, changes, wait=True):
        """Does what `serve deploy` does, and gives the outcome as `apply` would."""
        config, before = self.changed(changes), self.split.status()["update"]["id"]
        self.cluster.deploy(config)
        eventually(lambda: self.split.status()["update"]["id"] > before, 120, 0.5)
        if not wait:
            return None
        eventually(lambda: self.split.status()["update"]["state"] != "running", 600, 0.5)
        error = self.split.status()["update"]["error"]
        self.wait_for_serve("DEPLOY_FAILED" if error else "RUNNING")
        self.serve_config = self.serve_config if error else config
        return SimpleNamespace(returncode=int(bool(error)), stderr=error or "")

    def wait_for_serve(self, status):
        def has_it():
            with suppress(RequestError, KeyError):  # its controller may be restarting
                return self.cluster.applications()["epd"]["status"] == status
            return False

        eventually(has_it, 300, 0.5)

    def wait_until_ready(self):
        eventually(lambda: self.split.status()["state"] == "ready", 300, 0.5)

    def pids(self, *roles):
        return {w["pid"] for w in self.split.status()["workers"] if not roles or w["role"] in roles}

    def stream(self, number, **options):
        """Returns the text of a greedy answer about the image of this number, and its last piece."""
        question = ask(image([number, 14]), f"Question {number}")
        pieces = list(self.epd.stream(question, max_tokens=24, ignore_eos=True, temperature=0, **options))
        assert pieces[-1].finish_reason == "length"
        return "".join(piece.text for piece in pieces), pieces[-1]

    @contextmanager
    def under_load(self):
        """Raises if a request fails or an answer changes. Yields the traces."""
        expected = [self.stream(number)[0] for number in range(4)]
        assert len(set(expected)) > 1

        def send(serial):
            text, last = self.stream(serial % 4)
            assert text == expected[serial % 4]
            return last.id

        with sabotage(self.cluster, "slow"), steady(send, clients=2) as ids:  # slow, to leave the cores to the update
            go_on(ids, 4)
            yield ids
            go_on(ids, 4)
        print(f"{len(ids)} answers")
