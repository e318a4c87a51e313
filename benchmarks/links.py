"""Network namespaces, joined by slow links. Needs Linux and root, and leaves nothing on the host's network.

The kernel's token bucket (tc tbf) limits the rate. Not every kernel has netem, so the delay is a relay of IP packets
between two TUN devices: TCP sees the real round trip, and a partition is lost packets.
"""

import ctypes
import fcntl
import os
import queue
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

CLONE_NEWNET, TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x40000000, 0x400454CA, 0x1, 0x1000
MTU = 9000  # so that the relay takes little of the cores that are being measured


class Namespace:
    """It is one thread's, and what that thread starts is inside it. It begins with nothing but loopback."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        if self.call(ctypes.CDLL(None).unshare, CLONE_NEWNET):
            raise SystemExit("making a network namespace needs Linux and root")
        self.run("ip link set lo up")

    def call(self, function, *arguments, **keywords):
        return self._thread.submit(function, *arguments, **keywords).result()

    def run(self, command):
        self.call(subprocess.run, command.split(), check=True)

    def device(self, name, address, peer, mbits):
        descriptor = self.call(os.open, "/dev/net/tun", os.O_RDWR)
        self.call(fcntl.ioctl, descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
        self.run(f"ip address add {address} peer {peer} dev {name}")
        self.run(f"ip link set {name} up mtu {MTU}")
        self.run(f"tc qdisc replace dev {name} root tbf rate {mbits}mbit burst 64kb latency 200ms")
        return descriptor


class Link:
    """From a new namespace to `hub`, which it finds at `address`. The delay and the rate hold in each direction."""

    def __init__(self, hub, number, delay=0.1, mbits=200):
        self.inside, self.address, own = Namespace(), f"10.0.{number}.1", f"10.0.{number}.2"
        self.delay, self.cut, self.bytes = delay, False, {"sent": 0, "received": 0}  # of whole IP packets
        near, far = (
            self.inside.device("out", own, self.address, mbits),
            hub.device(f"to{number}", self.address, own, mbits),
        )
        for direction, source, sink in [("sent", near, far), ("received", far, near)]:
            packets = queue.SimpleQueue()
            threading.Thread(target=self._take, args=[direction, source, packets], daemon=True).start()
            threading.Thread(target=self._give, args=[packets, sink], daemon=True).start()

    def _take(self, direction, source, packets):
        while packet := os.read(source, MTU):
            self.bytes[direction] += len(packet)
            if not self.cut:
                packets.put((time.monotonic() + self.delay, packet))

    def _give(self, packets, sink):
        while True:
            due, packet = packets.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            os.write(sink, packet)
