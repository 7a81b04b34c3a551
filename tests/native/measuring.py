"""Where a tenant gets NVML's figure from, with an NVML that can be slowed or hung."""

import contextlib
import os
import socket
import threading
import time

from manager.core.grants import Tenancy
from manager.monitoring.reports import Reports
from vcuda.common.loops import Loop
from vcuda.tenants.messages import Kind, Message, decode_message, encode_message


class InPod(contextlib.AbstractContextManager):
    """The manager's code for the report socket, on a thread. A reading takes `spin_ns` of CPU."""

    def __init__(self, node, spin_ns=0, reports=Reports):
        self._node, self._spin_ns = node, spin_ns
        self._works = threading.Event()
        self._works.set()
        self._reports = reports(self._read, lambda *_: None)
        self._loop = Loop("reports", self._reports.step_and_rest, 0)
        self._loop.start()

    def __exit__(self, *_):
        self._works.set()
        self._loop.stop()
        self._reports.follow(dict)

    def tenant(self, **options):
        guest = self._node.tenant(managed=True, **options)
        name, quota = guest.tenant.directory.name, guest.tenant.quota()
        self._reports.open(Tenancy(name, "default", name, "main", guest.tenant, quota))
        return guest

    def open(self, guest):
        return guest.open()

    def hang(self, _process):
        self._works.clear()

    def recover(self, _process):
        self._works.set()

    def _read(self, uuid):
        end = time.thread_time_ns() + self._spin_ns
        while time.thread_time_ns() < end:
            pass
        self._works.wait()
        card = self._node.simulator.counts()[self._node.uuids.index(uuid)]
        return {process.pid: process.memory for process in card.processes if process.alive}


class WithoutManager(contextlib.nullcontext):
    """As under `vcuda run`: each process reads NVML itself."""

    def __init__(self, node, spin_ns=0):
        super().__init__(self)
        self._simulator, self._spin_ns, self.tenant = node.simulator, spin_ns, node.tenant
        self._simulator.configure(nvml_ns=spin_ns)

    def open(self, guest):
        return guest.open()

    def hang(self, _process):
        self._simulator.configure(nvml_ns=2**62)

    def recover(self, _process):
        self._simulator.configure(nvml_ns=self._spin_ns)


class PlayedManager:
    """The manager's side of the socket, for one process, played by the test."""

    def __init__(self, node, guest, answers=True):
        self.node, self.answers, self.heard, self.link = node, answers, [], None
        self.left_out = 0  # bytes that its figures miss
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        guest.tenant.socket.unlink(missing_ok=True)
        directory = os.open(guest.tenant.config, os.O_PATH)
        self.listener.bind(f"/proc/self/fd/{directory}/{guest.tenant.socket.name}")
        os.close(directory)
        self.listener.listen()
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        self.link, _ = self.listener.accept()
        with contextlib.suppress(ConnectionError):  # the process may end before it is answered
            while packet := self.link.recv(100):
                self.heard.append(decode_message(packet))
                if self.answers and self.heard[-1].kind == Kind.USAGE:
                    self.measure()

    def of_kind(self, kind):
        return [message for message in self.heard if message.kind == kind]

    def measure(self):
        sequence = self.of_kind(Kind.USAGE)[-1].sequence
        used = self.node.memory() - self.left_out
        self.link.send(encode_message(Message(Kind.MEASURED, 0, sequence, used=used)))

    def die(self):
        self.listener.close()
        self.link.shutdown(socket.SHUT_RDWR)
