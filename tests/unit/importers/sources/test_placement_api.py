"""Reading a service that changes or misbehaves. tests/placement/importing.py has a real one."""

import contextlib
import http.server
import json
import socket
import threading

import pytest

from reserver.errors import BadInput, Unavailable
from reserver.importers.sources import placement, placement_api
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
            if (raw := self.server.before(self.path)) is None:
                body = self.server.answer(*self.path[1:].split("/"))
                raw = f"HTTP/1.0 {200 if body else 404} X\r\n\r\n{json.dumps(body)}"
        self.wfile.write(raw.encode())


@contextlib.contextmanager
def serving():
    with Service() as service:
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
def test_a_change_at_any_moment_of_the_reading_is_taken_in(service, moment):
    def change(path):
        if len(service.tokens) == moment + 1:
            service.providers = {name: provider(name, VCPU=8) for name in "bc"}
            service.generations["b"] = 1
            service.consumers = {ONE: consumer(c=2), TWO: consumer(b=1)}

    service.before = change
    document = placement.fetch(service.url + "/")
    assert document == saved(*service.providers.values(), consumers=service.consumers)
    assert len(service.consumers) == 2
    assert set(service.tokens) == {TOKEN}


def test_a_cloud_that_never_rests_is_still_read(service):
    service.before = lambda path: service.generations.update(a=len(service.tokens))
    assert placement.fetch(service.url)["consumers"] == service.consumers


@pytest.mark.parametrize(
    ("answer", "error", "complaint"),
    [
        (f"HTTP/1.0 401 {TOKEN}\r\n\r\n{TOKEN}", BadInput, "refused the token"),
        ("HTTP/1.0 404 X\r\n\r\n", BadInput, "does not answer as Placement"),
        ("HTTP/1.0 200 X\r\n\r\n<html>", BadInput, "does not answer as Placement"),
        ("HTTP/1.0 406 X\r\n\r\n", BadInput, "too old"),
        ("HTTP/1.0 503 X\r\n\r\n", Unavailable, "HTTP 503"),
        ("HTTP/1.0 200 X\r\nContent-Length: 99\r\n\r\n{", Unavailable, "cut short"),
        (f"{TOKEN}\r\n", Unavailable, "not HTTP"),
    ],
)
def test_a_bad_answer_is_one_line_without_the_token(service, answer, error, complaint):
    service.before = lambda path: answer
    with pytest.raises(error, match=complaint) as caught:
        placement.fetch(service.url)
    assert TOKEN not in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_the_token_follows_no_redirect(service, status):
    with serving() as other:
        service.before = lambda path: f"HTTP/1.0 {status} X\r\nLocation: {other.url}{path}\r\n\r\n"
        with pytest.raises(BadInput, match="redirects"):
            placement.fetch(service.url)
        assert other.tokens == []


def test_a_missing_ca_file_is_named(service, monkeypatch, tmp_path):
    monkeypatch.setenv("OS_CACERT", str(tmp_path / "none.pem"))
    with pytest.raises(BadInput, match="OS_CACERT"):
        placement.fetch(service.url.replace("http", "https"))


def test_a_silent_server_times_out(service, monkeypatch):
    monkeypatch.setattr(placement_api, "_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(Unavailable, match="timed"):
        placement.fetch(f"http://127.0.0.1:{mute.getsockname()[1]}")


def test_a_bad_url_or_token_is_neither_sent_nor_repeated(service, monkeypatch):
    for url in service.url.replace("//", f"//me:{TOKEN}@"), f"{service.url}{TOKEN}", "http://":
        with pytest.raises(BadInput, match="URL") as caught:
            placement.fetch(url)
        assert TOKEN not in str(caught.value)
    monkeypatch.delenv("OS_TOKEN")
    monkeypatch.setenv("OS_AUTH_TOKEN", f"{TOKEN}\nmore")
    with pytest.raises(BadInput, match="OS_AUTH_TOKEN") as caught:
        placement.fetch(service.url)
    assert TOKEN not in str(caught.value)
    assert service.tokens == []
