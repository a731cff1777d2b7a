"""Serves the status page at /epd/ and /epd. The page holds no data: its script fetches that from our routes."""

import base64
import hashlib
from functools import cache
from http import HTTPStatus
from importlib.resources import files

from starlette.responses import HTMLResponse


@cache
def _page() -> tuple[str, str]:
    """Returns the HTML, and a Content-Security-Policy that lets it run only its own script and talk only to us."""
    html, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; connect-src 'self'"
    return f"{html}<style>{style}</style><script>{script}</script>", f"{policy}; img-src data:; form-action 'none'"


def response(status: HTTPStatus) -> HTMLResponse:
    html, policy = _page()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy})
