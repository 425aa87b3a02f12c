"""Reads a service that changes or misbehaves. tests/placement/importing.py reads a real one."""

import contextlib
import http.server
import json
import logging
import socket
import ssl
import subprocess
import threading

import pytest

from reserver.errors import BadInput, Unavailable
from reserver.importers.sources import placement_api
from tests.unit.importers.sources.test_placement import ONE, TWO, consumer, provider, saved

TOKEN = "s3cret-token"


class Service(http.server.ThreadingHTTPServer):
    """`before(path)` may change the cloud, or give the raw answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.providers = {name: provider(name, VCPU=4) for name in "ab"}
        self.generations, self.consumers = {}, {ONE: consumer(a=1)}
        self.before, self.tokens, self.lock = lambda path: None, [], threading.Lock()

    def answer(self, kind, id=None, part=None):
        if kind == "allocations":
            return self.consumers.get(id, {"allocations": {}})
        if id is None:
            rows = self.providers.items()
            return {kind: [p | {"generation": self.generations.get(n, 0)} for n, p in rows]}
        here = {c: {} for c, each in self.consumers.items() if id in each["allocations"]}
        return self.providers.get(id) and {part: self.providers[id].get(part, here)}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with self.server.lock:
            self.server.tokens.append(self.headers["X-Auth-Token"])
            self.server.last_headers = self.headers
            if (raw := self.server.before(self.path)) is None:
                body = self.server.answer(*self.path[1:].split("/"))
                raw = f"HTTP/1.0 {200 if body else 404} X\r\n\r\n{json.dumps(body)}"
        self.wfile.write(raw.encode())


@contextlib.contextmanager
def serving(tls=None):
    with Service() as service:
        if tls:
            service.socket = tls.wrap_socket(service.socket, server_side=True)
            service.url = service.url.replace("http", "https")
        threading.Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("OS_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OS_CACERT", raising=False)
    with serving() as service:
        yield service


@pytest.mark.parametrize("moment", range(1, 11))
def test_a_change_at_any_moment_of_the_reading_is_picked_up(service, moment):
    def change(path):
        if len(service.tokens) == moment + 1:
            service.providers = {name: provider(name, VCPU=8) for name in "bc"}
            service.generations["b"] = 1
            service.consumers = {ONE: consumer(c=2), TWO: consumer(b=1)}

    service.before = change
    document = placement_api.read(service.url + "/")
    assert document == saved(*service.providers.values(), consumers=service.consumers)
    assert len(service.consumers) == 2
    assert set(service.tokens) == {TOKEN}


def test_a_cloud_that_keeps_changing_is_still_read(service):
    service.before = lambda path: service.generations.update(a=len(service.tokens))
    assert placement_api.read(service.url)["consumers"] == service.consumers


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (f"HTTP/1.0 401 {TOKEN}\r\n\r\n{TOKEN}", BadInput, "refused the token"),
        ("HTTP/1.0 404 X\r\n\r\n", BadInput, "does not answer as Placement"),
        ("HTTP/1.0 200 X\r\n\r\n<html>", BadInput, "does not answer as Placement"),
        ("HTTP/1.0 406 X\r\n\r\n", BadInput, "too old"),
        ("HTTP/1.0 503 X\r\n\r\n", Unavailable, "HTTP 503"),
        ("HTTP/1.0 200 X\r\nContent-Length: 99\r\n\r\n{", Unavailable, "cut short"),
        (f"{TOKEN}\r\n", Unavailable, "not HTTP"),
        (f"HTTP/1.0 302 X\r\nLocation: http://[{TOKEN}\r\n\r\n", Unavailable, "malformed header"),
    ],
)
def test_a_bad_answer_is_one_line_without_the_token(service, caplog, answer, error, message):
    caplog.set_level(logging.DEBUG)
    service.before = lambda path: answer
    with pytest.raises(error, match=message) as caught:
        placement_api.read(service.url)
    assert TOKEN not in str(caught.value) + caplog.text
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_the_token_follows_no_redirect(service, status):
    with serving() as other:
        service.before = lambda path: f"HTTP/1.0 {status} X\r\nLocation: {other.url}{path}\r\n\r\n"
        with pytest.raises(BadInput, match="redirects"):
            placement_api.read(service.url)
        assert other.tokens == []


def test_a_dropped_connection_is_tried_again(service):
    service.before = lambda path: "" if len(service.tokens) == 1 else None
    assert placement_api.read(service.url)["consumers"] == service.consumers


def test_no_password_from_netrc_is_sent(service, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    placement_api.read(service.url)
    assert "Authorization" not in service.last_headers


@pytest.mark.usefixtures("service")
@pytest.mark.parametrize("variable", ["OS_CACERT", "SSL_CERT_FILE"])
def test_a_private_ca_is_trusted_only_once_it_is_named(monkeypatch, tmp_path, variable):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out ca.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    with serving(tls) as secure:
        with pytest.raises(Unavailable, match=r"certificate verify failed.*set OS_CACERT"):
            placement_api.read(secure.url)
        assert secure.tokens == []
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        assert placement_api.read(secure.url)["consumers"] == secure.consumers


def test_a_missing_ca_file_is_named(service, monkeypatch, tmp_path):
    monkeypatch.setenv("OS_CACERT", str(tmp_path / "none.pem"))
    with pytest.raises(BadInput, match="OS_CACERT"):
        placement_api.read(service.url.replace("http", "https"))


def test_a_silent_server_times_out(service, monkeypatch):
    monkeypatch.setattr(placement_api, "_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(Unavailable, match="timed"):
        placement_api.read(f"http://127.0.0.1:{mute.getsockname()[1]}")


def test_a_bad_url_or_token_is_neither_sent_nor_repeated(service, monkeypatch):
    for url in service.url.replace("//", f"//me:{TOKEN}@"), f"{service.url}{TOKEN}", "http://":
        with pytest.raises(BadInput, match="URL") as caught:
            placement_api.read(url)
        assert TOKEN not in str(caught.value)
    monkeypatch.delenv("OS_TOKEN")
    monkeypatch.setenv("OS_AUTH_TOKEN", f"{TOKEN}\nmore")
    with pytest.raises(BadInput, match="OS_AUTH_TOKEN") as caught:
        placement_api.read(service.url)
    assert TOKEN not in str(caught.value)
    assert service.tokens == []
