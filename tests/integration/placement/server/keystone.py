"""As much of Keystone's API as keystonemiddleware uses, on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PASSWORD = "the-service-password"
_DOMAIN = {"id": "default", "name": "Default"}


class Keystone(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v3"
        self.tokens, self.validations, self.broken = {}, 0, False

    def settings(self, **more):
        options = {"auth_type": "password", "auth_url": self.url, "project_id": "service"}
        return {
            "placement_api": {"auth_strategy": "keystone"},
            "keystone_authtoken": options | {"user_id": "placement", "password": PASSWORD} | more,
        }

    def issue(self, *roles, expires="2999", **fields):
        token = f"secret-token-{len(self.tokens)}"
        endpoints = [{"id": "e", "interface": "internal", "region": "one", "url": self.url}]
        project = {"project": {"id": "p1", "name": "one", "domain": _DOMAIN}}
        self.tokens[token] = {
            "methods": ["password"],
            "expires_at": f"{expires}-01-01T00:00:00Z",
            "user": {"id": "u1", "name": "someone", "domain": _DOMAIN},
            "roles": [{"id": each, "name": each} for each in roles],
            "catalog": [
                {"id": t, "type": t, "endpoints": endpoints} for t in ("identity", "placement")
            ],
            **({} if "system" in fields else project),
            **fields,
        }
        return token


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if PASSWORD not in self.rfile.read(int(self.headers["Content-Length"])).decode():
            return self._answer(401, {})
        token = self.server.issue("service")
        self._answer(201, {"token": self.server.tokens[token]}, token)

    def do_GET(self):
        if not self.path.startswith("/v3/auth/tokens"):
            links = [{"rel": "self", "href": self.server.url}]
            return self._answer(
                200, {"version": {"id": "v3.14", "status": "stable", "links": links}}
            )
        self.server.validations += 1
        found = self.server.tokens.get(self.headers["X-Subject-Token"])
        self._answer(500 if self.server.broken else 200 if found else 404, {"token": found})

    def _answer(self, status, body, token=""):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("X-Subject-Token", token)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running():
    with Keystone() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
