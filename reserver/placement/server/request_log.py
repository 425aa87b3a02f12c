"""Gives each call its request ids, and records how it ended."""

import logging
import re
import time
import urllib.parse
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import webob
from oslo_context.context import RequestContext
from oslo_middleware import request_id

from reserver.placement.server.refusal import refusal

LOG = logging.getLogger(__name__)

# It is told each call's route, method, status and seconds.
Observer = Callable[[str, str, str, float], None]

_GLOBAL_ID = re.compile(request_id.ID_FORMAT)
_PRINTED_AS_THEY_ARE = "/?&=:,!%+[]"


def logged(app: WSGIApplication, observe: Observer | None) -> WSGIApplication:
    def call(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        began = time.monotonic()
        if _GLOBAL_ID.fullmatch(given := environ.get("HTTP_X_OPENSTACK_REQUEST_ID", "")):
            environ[request_id.GLOBAL_REQ_ID] = given
        # oslo.log adds the ids of the thread's latest context to every line.
        context = RequestContext(global_request_id=environ.get(request_id.GLOBAL_REQ_ID))
        environ[request_id.ENV_REQUEST_ID] = context.request_id
        if environ.get("HTTP_ACCEPT", "") in ("", "*/*"):
            environ["HTTP_ACCEPT"] = "application/json"  # WebOb would write errors in HTML
        status, headers, body = webob.Request(environ).call_application(app)
        code, seconds = status[:3], time.monotonic() - began
        if observe:
            observe(environ.get("reserver.route", ""), environ["REQUEST_METHOD"], code, seconds)
        if LOG.isEnabledFor(logging.INFO):
            _log(environ, code, {name.lower(): value for name, value in headers}, seconds)
        if code == "503":
            body = list(body)
            LOG.warning("a call was turned away: %r", b"".join(body).decode(errors="replace"))
        start(status, [*headers, (request_id.HTTP_RESP_HEADER_REQUEST_ID, context.request_id)])
        return body

    return call


def _log(environ: WSGIEnvironment, status: str, headers: dict[str, str], seconds: float) -> None:
    path = environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", "")
    query = environ.get("QUERY_STRING")
    LOG.info(
        '%s "%s %s" status: %s len: %s microversion: %s time: %.3f',
        _escaped(environ.get("REMOTE_ADDR") or "-"),
        _escaped(environ["REQUEST_METHOD"]),
        _escaped(f"{path}?{query}" if query else path),
        status,
        headers.get("content-length", "-"),
        headers.get("openstack-api-version", "-").rpartition(" ")[2],
        seconds,
    )


def _escaped(text: str) -> str:
    """So that a caller's text cannot forge a line or drive a terminal."""
    return urllib.parse.quote(text, _PRINTED_AS_THEY_ARE, "latin-1", "replace")


def faults_hidden(app: WSGIApplication) -> WSGIApplication:
    """An unexpected error's text goes only to the log, since it may hold anything."""

    def call(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        try:
            return app(environ, start)
        except Exception:
            LOG.exception("a call failed with an unexpected error")
            detail = "An unexpected error occurred. The log has it under this request id."
            return refusal(500, detail)(environ, start)

    return call
