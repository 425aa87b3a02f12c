"""gunicorn's threaded process, changed so that no client can hold it up.

A call has a thread of its own while it is read and answered, and an idle connection has none.
Only `[placement_api] threads` of those threads are inside the API at once.
"""

import contextlib
import socket
import time
from collections.abc import Iterable
from typing import Any
from wsgiref.types import WSGIEnvironment

from gunicorn.workers.gthread import ThreadWorker

_LINGER_SECONDS = 5
_WHOLE_CALL = 10  # times the client's timeout, for a client that does not read its answer


class Process(ThreadWorker):
    def init_process(self) -> None:
        self._began: dict[Any, float] = {}  # when each busy connection's call did
        self._next_check = 0.0
        super().init_process()

    def load_wsgi(self) -> None:
        app = self.app.wsgi()

        def call(environ: WSGIEnvironment, start: Any) -> Iterable[bytes]:
            def close_if_too_large(status: str, *rest: Any) -> Any:
                if status.startswith("413"):
                    start.__self__.force_close()  # or gunicorn would read the rest of the body
                return start(status, *rest)

            return app(environ, close_if_too_large)

        self.wsgi = call

    def handle(self, conn: Any) -> Any:
        self._began[conn] = time.monotonic()
        try:
            keep_open = super().handle(conn)
        finally:
            del self._began[conn]
        if not keep_open:
            _linger(conn.sock)
        return keep_open

    def handle_error(self, req: Any, client: Any, addr: Any, exc: Exception) -> None:
        if hasattr(exc, "hdr"):
            exc.hdr = "(not shown)"  # it may be a whole malformed line, with a token
        super().handle_error(req, client, addr, exc)

    def notify(self) -> None:
        """The main loop calls this at every turn, and at least once a second."""
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + 0.5
        super().notify()
        timeout = self.app.settings.placement_api_client_timeout
        for conn, began in self._began.copy().items():
            if now - began > timeout:
                # If only the reading ends, a call that has arrived is still answered.
                whole = now - began > timeout * _WHOLE_CALL
                with contextlib.suppress(OSError):
                    conn.sock.shutdown(socket.SHUT_RDWR if whole else socket.SHUT_RD)

    def set_accept_enabled(self, enabled: bool) -> None:
        super().set_accept_enabled(enabled)
        if not self.alive:  # a stopping process would wait for its idle connections
            for conn in (*self.keepalived_conns, *self.pending_conns):
                conn.timeout = 0
            self.murder_keepalived()
            self.murder_pending()


def _linger(client: socket.socket) -> None:
    """Discard what the client still sends, since closing with unread data would lose the answer.

    gunicorn would wait for that in its main loop, where it holds up every other connection.
    """
    deadline = time.monotonic() + _LINGER_SECONDS
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_WR)
        while (left := deadline - time.monotonic()) > 0:
            client.settimeout(left)
            if not client.recv(65536):
                break
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RD)
