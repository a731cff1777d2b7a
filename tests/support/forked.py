"""A module for the fork server. Run as a script, it stands for an actor that asks for a fork of it."""

import json
import os
import time

IMPORTED_BY = os.getpid()


def main(connection):
    if (engine := os.fork()) == 0:
        time.sleep(600)
    connection.send({"server": IMPORTED_BY, "host": os.getpid(), "engine": engine})
    time.sleep(600)


if __name__ == "__main__":
    from ray_epd.actors.forks.fork_server import fork

    child = fork(["tests.support.forked"])
    print(json.dumps(child.connection.recv()), flush=True)
    time.sleep(600)
