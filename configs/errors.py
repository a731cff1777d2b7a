"""Errors that stop a deployment, worded for the person who wrote its config."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class DeploymentError(Exception):
    """The deployment cannot start. The message says what to change."""


def unknown_key(key: str, valid: Iterable[str]) -> str:
    """Returns the message for a key that does not exist, with the most similar valid one."""
    nearest = get_close_matches(key, list(valid), n=1, cutoff=0)
    return f"unknown key; the nearest valid one is '{nearest[0]}'"


def our_error(report: str) -> str:
    """Returns the last DeploymentError's message in a traceback from Serve, or else the whole traceback."""
    ours = re.findall(r"DeploymentError: (.+(?:\n  \S.*)*)", report)
    return str(ours[-1]) if ours else report.strip()
