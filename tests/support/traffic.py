"""Clients that keep asking while something else is done."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from tests.support.servers import eventually

_serials = count()


@contextmanager
def steady(send, clients=4):
    """Each calls `send(serial)` again and again. Yields the list of results, and raises what any call has raised."""
    results, over = [], threading.Event()

    def client():
        while not over.is_set():
            results.append(send(next(_serials)))

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield results
        finally:
            over.set()
            for future in running:
                future.result()


def go_on(results, more=8):
    enough = len(results) + more
    eventually(lambda: len(results) >= enough, 120)
