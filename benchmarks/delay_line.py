"""python delay_line.py MS ONE OTHER: two network devices, between which a packet takes so long.

That is netem's job, which many kernels are built without. Large packets keep this one cheap.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def new_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    return device


def main() -> None:
    delay, (one, other) = float(sys.argv[1]) / 1000, map(new_device, sys.argv[2:])
    end = sys.stdin.fileno()
    under_way: deque[tuple[float, int, bytes]] = deque()  # when due, where to, and what
    print("up", flush=True)
    while True:
        wait = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        ready, _, _ = select.select([one, other, end], [], [], wait)
        if end in ready:
            return
        try:
            for device in ready:
                packet = os.read(device, 2**16)
                under_way.append((time.monotonic() + delay, one + other - device, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])
        except OSError:  # a device that is not up yet loses its packets, as any other would
            pass


if __name__ == "__main__":
    main()
