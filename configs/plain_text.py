"""Makes what a library has logged or raised fit to be shown in an error of ours."""

import re

_COLOUR = re.compile(r"(?:\x1b|\\x1b)\[[0-9;]*[A-Za-z]")  # also as `repr` spells it
_SCAFFOLDING = re.compile(
    r"""Traceback\ \(most\ recent\ call\ last\):
      | ^(?P<indent>[ ]*)File\ ".*",\ line\ \d+.*(?:\n(?P=indent)[ ]+\S.*)*  # a frame, with its source
      | ^[ ]*(?:During\ handling\ of\ the\ above|The\ above\ exception\ was|\[Previous\ line\ repeated).*
      | ray::[\w:.]+\(\)\ \(pid=.*  # where Ray ran the call
    """,
    re.MULTILINE | re.VERBOSE,
)


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def plain(text: str) -> str:
    """Returns the text without colour codes and empty lines. Of a traceback, only the exceptions' own lines stay."""
    lines = _SCAFFOLDING.sub("", without_colour(text)).splitlines()
    return "\n".join(line.rstrip() for line in lines if line.strip())


def one_line(text: str) -> str:
    return " ".join(plain(text).split())
