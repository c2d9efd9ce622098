"""Serves the gauges over HTTP, in such a way that no client can hold up the supervisor.

prometheus_client's own server keeps a thread and a descriptor for each idle client for ever, and
the supervisor needs descriptors to measure the job.
"""

import contextlib
import errno
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from tfleak.agent.ranks import Rank
from tfleak.session.metrics.figures import Figures
from tfleak.session.metrics.prometheus import Gauges
from tfleak.session.metrics.targets import MAX_PORT, Address

MAX_CLIENTS = 16
_SECONDS_BETWEEN_STOP_CHECKS = 0.2


class _Server(socketserver.ThreadingTCPServer):
    """Answers each client on a thread, and drops the oldest client if there are too many.

    Python's sockets are closed on exec, so the job inherits none of them.
    """

    allow_reuse_address = True  # a restarted job need not wait for its old connections to expire
    daemon_threads = True
    request_queue_size = 4 * MAX_CLIENTS

    def __init__(self, address: Address, handler: type) -> None:
        family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        self.address_family = family
        self._clients: list[socket.socket] = []
        super().__init__(resolved, handler)  # type: ignore[arg-type]

    def process_request(self, request: Any, client_address: Any) -> None:
        self._clients = [client for client in self._clients if client.fileno() != -1]
        if len(self._clients) >= MAX_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        self._clients.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Keep the traceback of a client that has hung up out of the job's log."""


class Endpoint:
    """Listens on the given port. A rank takes the first free one from that port on."""

    def __init__(
        self,
        address: Address,
        rank: Rank | None,
        labels: Mapping[str, str],
        say: Callable[[str], None],
    ) -> None:
        self.name = str(address)
        self._address = address
        self._last_port = min(address.port + (rank.size - 1 if rank else 0), MAX_PORT)
        self._gauges = Gauges(labels)
        self._say = say
        self._server: _Server | None = None

    def write(self, figures: Sequence[Figures]) -> None:
        """Serve the latest figures. If the port could not be opened before, try it again."""
        self._gauges.figures = figures[-1]
        if self._server is not None or not figures[-1].is_running:
            return
        server = self._listen()
        threading.Thread(
            target=server.serve_forever, args=(_SECONDS_BETWEEN_STOP_CHECKS,), daemon=True
        ).start()
        self._server = server
        actual = self._address._replace(port=server.server_address[1])
        if actual != self._address:
            self._say(f"metrics are at http://{actual}/metrics")

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _listen(self) -> _Server:
        registry = CollectorRegistry()
        registry.register(self._gauges)
        handler = MetricsHandler.factory(registry)
        for port in range(self._address.port, self._last_port):
            try:
                return _Server(self._address._replace(port=port), handler)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        return _Server(self._address._replace(port=self._last_port), handler)
