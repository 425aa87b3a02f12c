"""Small HTTP servers in the tests' own process."""

import contextlib
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.integration.cloud import until

_IMAGE = {
    "name": "image",
    "status": "active",
    "visibility": "public",
    "owner": "project",
    "size": 1,
    "min_ram": 0,
    "min_disk": 0,
    "disk_format": "raw",
    "container_format": "bare",
    "created_at": "2026-01-01T00:00:00Z",
    "updated_at": "2026-01-01T00:00:00Z",
}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving(answer):
    """A server's URL. `answer(request, body)` gives (status, headers, body), or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            if reply:
                status, headers, body = reply
                self.send_response_only(status)
                for name, value in headers:
                    if name.lower() not in ("connection", "content-length", "transfer-encoding"):
                        self.send_header(name, value)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        do_PUT = do_POST = do_DELETE = do_GET

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def glance_and_neutron(request, _body):
    """Nova asks both even about a server with no network. Every image exists, and no port does."""
    folder, _, last = urlsplit(request.path).path.rpartition("/")
    if folder == "/v2/schemas":
        body = {"name": "image", "properties": {key: {} for key in ("id", *_IMAGE)}}
    elif folder == "/v2/images":
        body = {"id": last, **_IMAGE}
    else:
        body = {last.replace("-", "_"): []}
    return 200, [("Content-Type", "application/json")], json.dumps(body).encode()


class Write(NamedTuple):
    method: str
    consumer: str  # empty in a POST, which names its consumers in the body
    body: dict | None
    status: int | None  # None if Nova got no answer


class Relay:
    """Passes Nova's calls on unchanged, and records those that write allocations.

    A test can set `intercept(method, send)` to choose the moment of such a write. It must give
    what `send()` gives, or None if Nova is to get no answer.
    """

    def __init__(self, url):
        self._address = urlsplit(url).netloc
        self.reset()

    def reset(self):
        self.writes, self.intercept = [], lambda method, send: send()

    def refusals(self):
        return [each for each in self.writes if each.status == 409]

    def wait_for(self, count):
        """Waits until that many writes have succeeded."""
        until(lambda: sum(each.status == 204 for each in self.writes) >= count, 240, "Nova's claim")

    def __call__(self, request, body):
        def send():
            with contextlib.closing(http.client.HTTPConnection(self._address)) as connection:
                try:
                    connection.request(request.command, request.path, body or None, request.headers)
                    response = connection.getresponse()
                    return response.status, response.getheaders(), response.read()
                except (OSError, http.client.HTTPException):
                    return None

        if request.command == "GET" or not request.path.startswith("/allocations"):
            return send()
        reply = self.intercept(request.command, send)
        consumer = request.path.removeprefix("/allocations").strip("/")
        self.writes.append(
            Write(request.command, consumer, json.loads(body or "null"), reply and reply[0])
        )
        return reply
