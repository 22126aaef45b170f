"""The process that answers for a host's ranks, in a job that has several hosts.

It is a process because those ranks may all hold the GIL or be stopped. It answers only those who
know the job's secret, tells them only of that job, and ends with the rank that started it.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from fusedcomm.watch import host
from fusedcomm.watch.host import Sighting

_ANSWER_SECONDS = 5
_LONGEST_QUESTION = 2**14

Verb = Literal["look", "stacks", "SIGKILL", "SIGSTOP"]


class Address(NamedTuple):
    ip: str
    port: int
    secret: str


def start(ip: str, job: str) -> tuple["subprocess.Popen[bytes]", Address]:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with socket.create_server((ip, 0), family=family, backlog=socket.SOMAXCONN) as listener:
        address = Address(ip, listener.getsockname()[1], secrets.token_hex(16))
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, job, str(os.getpid()), str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            cwd="/",
            env=os.environ | {"PYTHONPATH": path, "FUSEDCOMM_SECRET": address.secret},
            pass_fds=[listener.fileno()],
            start_new_session=True,  # out of the way of Ctrl-C
        )
    return process, address


def act(job: str, verb: Verb, pids: list[int]) -> list[Sighting]:
    """On this host."""
    pids = [rank.pid for rank in host.look(pids) if rank.job == job]
    if verb.startswith("SIG"):
        host.end(pids, signal.Signals[verb])
        return []
    return host.look(pids, with_stacks=verb == "stacks")


def ask(address: Address, verb: Verb, pids: list[int]) -> list[Sighting]:
    """`act` on another host. One that does not answer has no ranks to show."""
    with (
        suppress(OSError, ValueError),
        socket.create_connection(address[:2], _ANSWER_SECONDS) as connection,
        connection.makefile("rb") as answer,
    ):
        connection.sendall(f"{address.secret}\n{json.dumps([verb, pids])}\n".encode())
        return [Sighting(*fields) for fields in json.load(answer)]
    return []


def _answer(connection: socket.socket, job: str, secret: bytes) -> None:
    connection.settimeout(_ANSWER_SECONDS)
    with suppress(OSError), connection, connection.makefile("rb") as question:
        if secrets.compare_digest(question.readline(len(secret) + 1), secret + b"\n"):
            asked: Any = json.loads(question.readline(_LONGEST_QUESTION))
            connection.sendall(json.dumps(act(job, *asked)).encode())


def _serve(job: str, parent: int, listener: socket.socket, secret: bytes) -> None:
    listener.settimeout(host.BEAT_SECONDS)
    while os.getppid() == parent:
        with suppress(TimeoutError, ConnectionError):
            threading.Thread(target=_answer, args=[listener.accept()[0], job, secret]).start()


if __name__ == "__main__":
    _listener = socket.socket(fileno=int(sys.argv[3]))
    _serve(sys.argv[1], int(sys.argv[2]), _listener, os.environb[b"FUSEDCOMM_SECRET"])
