"""Placement's 857 ordinary gabbi cases."""

import http.client
import socket

import pytest

from tests.placement.conformance import calls, gabbi_cases


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with gabbi_cases.serving(tmp_path_factory.mktemp("gabbi"), gabbi_cases.OLD_DEFAULTS) as running:
        yield running


def test_the_cases_that_begin_with_nothing(server):
    gabbi_cases.check(server.url, "APIFixture", 535)


def test_the_cases_that_begin_with_providers(server):
    gabbi_cases.check(server.url, "(?!API|CORS|.*Policy).*", 322)


def test_a_content_length_that_is_no_number_is_refused(server):
    """This is the case that gabbi's client will not send."""
    headers = calls.HEADERS | {"Host": "127.0.0.1", "Content-Length": "hi mom"}
    lines = ["POST /resource_providers HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as link:
        link.sendall("\r\n".join([*lines, "", '{"name": "never made"}']).encode())
        response = http.client.HTTPResponse(link)
        response.begin()
        assert response.status == 400
        assert b"Invalid HTTP Header" in response.read()  # from gunicorn
    listed = calls.must(server.url, "GET", "/resource_providers?name=never+made")
    assert listed == {"resource_providers": []}
