"""The CPU time of a stack's processes, by their kind."""

import re
from collections import Counter
from contextlib import contextmanager, suppress

import psutil

_KINDS = {
    "engines": r"^VLLM::",
    "workers": r"^ray-epd::|^ray::\w*Worker\b|fork_server",
    "proxy": r"^ray::ServeReplica:\w+:\w*[pP]roxy|api_server",
    "fleet": r"^ray::(ServeReplica|Janitor|Connector)",
    "ingress": r"^ray::(ProxyActor|HAProxyManager)|haproxy",
}
OURS = ("engines", "workers", "proxy", "fleet")  # the others run Ray's code


def _kind(process):
    title = " ".join(process.cmdline())
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, title)), "rest of Ray")


@contextmanager
def cpu_seconds(processes):
    """Yields a Counter that, once the block has ended, has the seconds that each kind has used in it."""

    def read():
        seconds = Counter()
        for process in processes:
            with suppress(psutil.Error):
                seconds[_kind(process)] += sum(process.cpu_times()[:2])
        return seconds

    used, before = Counter(), read()
    yield used
    used.update(read() - before)
