"""Runs schemathesis against a server's own OpenAPI document. It loads this module for its hooks."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import schemathesis

ROOT = Path(__file__).parents[2]
_QUESTION = [{"role": "user", "content": "Hello"}]
_PROMPTS = {
    "/v1/chat/completions/batch": {"messages": [_QUESTION]},
    "/v1/chat/completions": {"messages": _QUESTION},
    "/v1/completions": {"prompt": "Hello there"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": _QUESTION, "max_tokens": 2},
    "/inference/v1/generate": {"token_ids": [5, 6, 7], "sampling_params": {"max_tokens": 2}},
    "/generative_scoring": {"query": "Hello", "items": ["there"], "label_token_ids": [1000]},
}
_MOST_TOKENS = 4


def fuzz(server, *options):
    """Returns a record of each answer: its `path`, `status`, whether it `failed` and, if so, `body` and `answer`."""
    with tempfile.TemporaryDirectory() as folder:
        answers = Path(folder) / "answers"
        environment = os.environ | {"PYTHONPATH": str(ROOT), "SCHEMATHESIS_HOOKS": __name__, "NO_PROXY": "*"}
        environment |= {"FUZZ_MODEL": server.model, "FUZZ_ANSWERS": str(answers)}
        command = [Path(sys.executable).parent / "schemathesis", "run", f"{server.url}/openapi.json", *options]
        command += ["--checks", "not_a_server_error", "--continue-on-failure", "--no-shrink", "--max-redirects", "0"]
        command += ["--suppress-health-check", "all", "--generation-database", "none", "--request-timeout", "120"]
        run = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, check=False)
        assert answers.exists() and "Network Error" not in run.stdout, run.stdout[-8000:] + run.stderr[-8000:]
        return [json.loads(line) for line in answers.read_text().splitlines()]


@schemathesis.hook
def before_call(_, case, kwargs):
    """A body that is random throughout seldom gets far, so half of them keep a few fields beside a sound prompt."""
    case.body = body = _harmless(case.body)
    if not isinstance(body, dict):
        return
    rng = random.Random(repr(body))
    prompt = next((fields for path, fields in _PROMPTS.items() if case.path.startswith(path)), None)
    if prompt and "derender" not in case.path and rng.random() < 0.5:
        body = prompt | {name: body[name] for name in rng.sample(list(body), min(len(body), 3))}
    if rng.random() < 0.9:
        body["model"] = os.environ["FUZZ_MODEL"]
    limit = "max_output_tokens" if "responses" in case.path else "max_tokens"
    if prompt and body.get(limit) is None:
        body[limit] = _MOST_TOKENS
    case.body = body


@schemathesis.hook
def after_call(_, case, response):
    """A stream that fails has status 200, and says so in its last event. A 501 names what is not supported."""
    text = response.content.decode(errors="replace")
    failed = (response.status_code >= 500 and response.status_code != 501) or '"code":500' in text.replace(" ", "")
    record = {"path": case.path, "status": response.status_code, "failed": failed}
    details = {"body": ascii(case.body)[:4000], "answer": text[-500:]} if failed else {}
    with Path(os.environ["FUZZ_ANSWERS"]).open("a") as file:
        print(json.dumps(record | details), file=file)


def _harmless(value):
    """No URL is left that the server could fetch."""
    if isinstance(value, dict):
        return {key: _harmless(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_harmless, value)]
    return "data:," if isinstance(value, str) and ("//" in value or "http" in value.lower()) else value
