"""Errors in the form that Placement gives them."""

from typing import Any

import webob.exc

from reserver.errors import BadInput, Forbidden, NotFound, Refused, ReserverError, Unavailable
from reserver.placement import versions
from reserver.worker.external.errors import UNDEFINED, code_of

_CODE = "reserver.error_code"
_STATUSES = {BadInput: 400, Forbidden: 403, NotFound: 404, Refused: 409, Unavailable: 503}


def response(error: ReserverError, environ: dict[str, Any]) -> webob.exc.HTTPError:
    environ[_CODE] = code_of(error)
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    return webob.exc.status_map[status](str(error), json_formatter=formatter)


def formatter(body: str, status: str, title: str, environ: dict[str, Any]) -> dict[str, Any]:
    """The JSON body of any of WebOb's errors."""
    number, version = int(status[:3]), environ.get(versions.ENVIRON_KEY)
    error = {"status": number, "title": title, "detail": webob.exc.strip_tags(body)}
    if version is not None and version.minor >= 23:
        error["code"] = environ.get(_CODE, UNDEFINED)
    if request_id := environ.get("openstack.request_id"):
        error["request_id"] = request_id
    if number == 406 and version is None:
        error |= {"max_version": versions.ALL[-1], "min_version": versions.ALL[0]}
    return {"errors": [error]}
