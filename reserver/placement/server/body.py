"""Reads a call's whole body before the API sees it, so that a slow client holds up no other."""

import io
from collections.abc import Iterable
from wsgiref.types import InputStream, StartResponse, WSGIApplication, WSGIEnvironment

from reserver.placement.server.refusal import refusal


def buffered(app: WSGIApplication, limit: int) -> WSGIApplication:
    too_large = (
        f"The body is larger than {limit} bytes, "
        "which is the limit in [placement_api] max_request_body_size."
    )

    def next_step(environ: WSGIEnvironment) -> WSGIApplication:
        try:
            length = int(environ.get("CONTENT_LENGTH") or 0)
        except ValueError:
            return refusal(400, "content-length header must be an integer")
        if length > limit:
            return refusal(413, too_large)
        chunked = "HTTP_TRANSFER_ENCODING" in environ and not length
        if chunked and not environ.get("wsgi.input_terminated"):
            return refusal(411, "This WSGI server does not take a chunked body.")
        body = _read(environ["wsgi.input"], limit + 1 if chunked else length)
        if body is None or len(body) < length:
            return refusal(400, "The body is incomplete, or did not arrive in time.")
        if len(body) > limit:
            return refusal(413, too_large)
        if body:
            environ["CONTENT_LENGTH"] = str(len(body))
        environ["wsgi.input"], environ["webob.is_body_seekable"] = io.BytesIO(body), True
        return app

    def call(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        return next_step(environ)(environ, start)

    return call


def _read(stream: InputStream, most: int) -> bytes | None:
    body = bytearray()
    try:
        while len(body) < most and (piece := stream.read(most - len(body))):
            body += piece
    except Exception:  # each WSGI server has errors of its own for a broken body
        return None
    return bytes(body)
