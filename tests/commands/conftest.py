import json
import signal
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from ray_epd.app import cli
from ray_epd.app.client.local_cluster import HOST


class _Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        script, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        script.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=json.loads(body or "null")))
        answers = script.answers[self.path.partition("?")[0]] or [(404, {"detail": "Not Found"})]
        if script.key and self.headers["Authorization"] != f"Bearer {script.key}":
            answers = [(401, {"error": "Unauthorized"})]
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if (answer := answer() if callable(answer) else answer) is not None:
            status, content = answer if isinstance(answer, tuple) else (200, answer)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    """A server that gives the `answers` of each path in turn, and then the last one for ever.

    An answer is JSON, a status with JSON, None to hang up, or a function that returns one of these.
    """
    with HTTPServer((HOST, 0), _Scripted) as server:
        server.answers, server.seen, server.key = defaultdict(list), [], None
        server.url = f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def epd(scripted, monkeypatch, capsys):
    """Runs the command against the scripted server, in this process. Returns its status, stdout and stderr."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in ("VLLM_API_KEY", "EPD_READ_KEY", "EPD_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["epd", *map(str, arguments), "--url", scripted.url])
        code = 0
        try:
            cli.main()
        except SystemExit as ending:
            code = ending.code or 0
        out, err = capsys.readouterr()
        return (1, out, err + code) if isinstance(code, str) else (code, out, err)

    return run
