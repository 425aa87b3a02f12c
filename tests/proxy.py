"""A TCP proxy on loopback that can leave its connections half open, as a firewall may."""

import contextlib
import socket
import threading

import sqlalchemy as sa


class Proxy:
    """`url` is the server's URL, with the proxy's port in it."""

    def __init__(self, url, default_port=None):
        parsed = sa.make_url(url)
        self._target = ("127.0.0.1", parsed.port or default_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = parsed.set(port=self.port).render_as_string(hide_password=False)
        self._connections = []
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        """Pass nothing more on the open connections, not even their end. New ones work."""
        live = [silenced for *_, silenced in self._connections if not silenced.is_set()]
        for silenced in live:
            silenced.set()
        return len(live)

    def refuse(self):
        """Accept no new connection."""
        _close(self._listener)

    def close(self):
        for each in (self._listener, *(s for *ends, _ in self._connections for s in ends)):
            _close(each)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target, 5)
                except OSError:
                    client.close()
                    continue
                server.settimeout(None)
                self._connections.append((client, server, silenced := threading.Event()))
                for end in (client, server):  # first, because either thread may close both
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=_copy, args=(*ends, silenced), daemon=True).start()


def _copy(source, sink, silenced):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            if not silenced.is_set():
                sink.sendall(data)
    if not silenced.is_set():
        silenced.set()
        _close(source)
        _close(sink)


def _close(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
