"""The errors that are given before a call reaches the API, in the same form as its own."""

from typing import Any
from wsgiref.types import WSGIApplication

import webob.exc

from reserver.placement import errors


def refusal(status: int, detail: str, **options: Any) -> WSGIApplication:
    return webob.exc.status_map[status](detail, json_formatter=errors.formatter, **options)
