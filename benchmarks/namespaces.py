"""Two hosts on this machine: namespaces that share nothing but a veth link and the file system."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

LINK = "link0"
ADDRESSES = ["192.0.2.1", "192.0.2.2"]
_PRIVATE = ["--net", "--mount", "--pid", "--fork", "--mount-proc"]
# A host lasts until its input closes. Then the kernel ends every process in it.
_BOOT = "mount -t tmpfs -o size=64m tmpfs /dev/shm && ip link set lo up && echo up && exec cat"


class NotPermitted(Exception):
    pass


def link_bytes() -> int:
    """On a host: the bytes that have crossed the link, both ways."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    counters = next(line for line in lines if f"{LINK}:" in line).split(":")[1].split()
    return int(counters[0]) + int(counters[8])


def torchrun(
    ranks: Sequence[int],
    arguments: Sequence[str],
    limit: float,
    rate: str | None = None,
    delay_ms: float = 0,
) -> None:
    """Runs a job with these numbers of ranks on the two hosts. Raises if it fails.

    `rate` limits the link each way, in tc's units, such as "1gbit". The delay is each way too.
    """
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
    with ExitStack() as running:
        launchers = []
        for number, host in enumerate(make_hosts(running, rate, delay_ms)):
            command = [*python_on(host), "-m", "torch.distributed.run"]
            command += ["--nnodes=2", f"--node-rank={number}", f"--nproc-per-node={ranks[number]}"]
            command += [f"--master-addr={ADDRESSES[0]}", *arguments]
            launchers.append(subprocess.Popen(command, env=environment))
        end = time.monotonic() + limit
        while None in (codes := [launcher.poll() for launcher in launchers]):
            if any(codes) or time.monotonic() > end:
                break
            time.sleep(0.05)
    for launcher in launchers:
        launcher.wait()
    if codes != [0, 0]:
        raise RuntimeError(f"The launchers ended with {codes}, where None is still running.")


def python_on(host: int) -> list[str]:
    inside = ["--mount", f"--pid=/proc/{host}/ns/pid_for_children", f"--wd={os.getcwd()}"]
    return [*_enter(host), *inside, sys.executable]


def make_hosts(running: ExitStack, rate: str | None = None, delay_ms: float = 0) -> list[int]:
    def start(needs: str, *command: str) -> int:
        """The program prints a line when it is ready, and ends when its input closes."""
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        running.enter_context(process)
        if not (process.stdout and process.stdout.readline()):
            raise NotPermitted(f"This machine does not permit {needs}.")
        return process.pid

    def boot(*command: str) -> int:
        return start("network and mount namespaces", *command, *_PRIVATE, "sh", "-c", _BOOT)

    def run(host: int, command: str) -> None:
        subprocess.run([*_enter(host), *command.split()], check=True)

    try:
        first = boot("unshare", "--map-root-user")
        second = boot(*_enter(first), "unshare")
        if delay_ms:
            line = sys.executable, str(Path(__file__).with_name("delay_line.py")), str(delay_ms)
            start("tun devices", *_enter(first), *line, LINK, "far")
            run(first, f"ip link set far netns {second} name {LINK}")
        else:
            run(first, f"ip link add {LINK} type veth peer name {LINK} netns {second}")
    except (OSError, subprocess.CalledProcessError) as error:
        raise NotPermitted(f"Hosts cannot be made from namespaces here: {error}") from None
    for host, address in zip((first, second), ADDRESSES, strict=True):
        run(host, f"ip address add {address}/24 dev {LINK}")
        run(host, f"ip link set {LINK} up" + " mtu 65000" * bool(delay_ms))
        if rate:
            run(host, f"tc qdisc add dev {LINK} root tbf rate {rate} burst 256kb latency 50ms")
    return [first, second]


def _enter(host: int) -> list[str]:
    return ["nsenter", f"--target={host}", "--user", "--preserve-credentials", "--net"]
