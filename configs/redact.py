"""Pure functions that remove secrets from what others may read: bug reports, logs, the status, a rollout's plan."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

HIDDEN = "<hidden>"

# Matches names that suggest a secret. Only whole words count, so `max_num_batched_tokens` and `tokenizer` do not.
_SECRET_NAME = re.compile(
    r"(?<![a-z])((api|access|secret|private)?keys?|(access|auth)?token|secrets?|pass(wd|word|phrase)?|pwd|credentials?"
    r"|connection.?string|auth|authorization|cookies?|headers|signature)(?![a-z])",
    re.I,
)
# Names that only look secret: their "token" is a model's token, and their "headers" are header names. The match is
# case-sensitive, since an environment variable such as IMAGE_TOKEN may be a secret.
_HARMLESS_WORDS = re.compile(
    r"(?<![A-Za-z])((first|per|bos|eos|pad|unk|sep|cls|mask|image|video|audio)_token|token_gap|token2wav"
    r"|allowed_headers|AUTH_MODE)(?![A-Za-z])"
)
# Names such as `stop_token_ids` and `num_key_value_heads` are harmless too, if their values are small numbers.
_NAMES_A_NUMBER = re.compile(r"(?<![a-z])(?<!api_)(?<!access_)(?<!secret_)(?<!private_)(token|key)_(?=[a-z])", re.I)
_SMALL_NUMBER = re.compile(r"-?\d{1,6}(\.\d+)?(e-\d+)?")
_PATTERNS = (
    (re.compile(r"(?<=://)[^/\s]*@"), f"{HIDDEN}@"),  # a URL's user and password
    (re.compile(r"(://[^\s?]*\?)\S+"), rf"\1{HIDDEN}"),  # its query, which may be signed
    (re.compile(r"\bhf_[A-Za-z0-9]{20,}"), HIDDEN),
    (re.compile(r"\b0x[0-9a-f]{8,}\b|(?<![\w.])\d{14,}\b", re.I), HIDDEN),  # memory addresses in error messages
)
_QUOTED_PAIR = re.compile(r"""(["'])([\w.-]+)\1\s*:\s*(["'])(.*?)\3""")  # as an error quotes a mapping or broken JSON
_SHORTEST_SECRET = 6  # a shorter secret may occur in ordinary words, so it is hidden only under its own key


def redacted(report: dict[str, Any], secrets: Iterable[str]) -> dict[str, Any]:
    """Returns the report with its secrets hidden.

    A value is hidden if its key's name suggests a secret. Those values, and the given `secrets`, are also hidden
    wherever they occur inside another string.
    """
    known = sorted({s for s in (*secrets, *secrets_in(report)) if len(s) >= _SHORTEST_SECRET}, key=len, reverse=True)

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: HIDDEN if _is_secret(name, item) else clean(item) for name, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, str):
            return value
        if inner := _parsed(value):
            return json.dumps(clean(inner))
        for secret in known:
            value = value.replace(secret, HIDDEN)
        for pattern, replacement in _PATTERNS:
            value = pattern.sub(replacement, value)
        return _QUOTED_PAIR.sub(_hide_value, value)

    return dict(clean(report))


def text(message: str, *settings: Any) -> str:
    """Returns the message without the secrets that `settings` hold, and without anything else that looks secret."""
    return str(redacted({"": message}, secrets_in(list(settings)))[""])


def _hide_value(pair: re.Match[str]) -> str:
    return pair[0][: pair.start(4) - pair.start()] + HIDDEN + pair[3] if _is_secret(pair[2], pair[4]) else pair[0]


def secrets_in(value: Any, *, secret: bool = False) -> Iterator[str]:
    """Yields each value, at any depth, that lies under a key whose name suggests a secret.

    `secret` says that `value` as a whole already lies under such a key.
    """
    if isinstance(value, dict):
        for name, item in value.items():
            yield from secrets_in(item, secret=secret or _is_secret(name, item))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, secret=secret)
    else:
        if secret:
            yield str(value)
        if isinstance(value, str) and (inner := _parsed(value)):
            yield from secrets_in(inner, secret=secret)


def _is_secret(name: str, value: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)  # splits a name in camel case
    if name in ("PWD", "OLDPWD", "pass_config"):  # the shell's folders, and vLLM's compiler passes
        return False
    words = _HARMLESS_WORDS.sub("", words)
    if all(_SMALL_NUMBER.fullmatch(str(item)) for item in (value if isinstance(value, list) else [value])):
        words = _NAMES_A_NUMBER.sub("_", words)
    return bool(_SECRET_NAME.search(words)) and not isinstance(value, bool | None)


def _parsed(text: str) -> Any:
    """Returns the object that `text` spells in JSON, if any, since vLLM takes nested arguments as JSON text too."""
    try:
        return json.loads(text) if text.lstrip().startswith("{") else None
    except ValueError:
        return None
