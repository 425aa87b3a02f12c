"""The API as a WSGI application: which handler answers a call, from which version, and for whom."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import webob
import webob.dec
import webob.exc
from microversion_parse.middleware import MicroversionMiddleware

from reserver.errors import BadInput, ReserverError
from reserver.ledger.store import Ledger
from reserver.placement import errors, versions
from reserver.placement.call import Call, Handler
from reserver.placement.failure_log import FailureLog
from reserver.placement.fleet_cache import FleetCache
from reserver.placement.handlers import (
    aggregates,
    allocations,
    candidates,
    classes,
    inventories,
    providers,
    root,
    traits,
    usages,
)

Authorize = Callable[[webob.Request, str, dict[str, str] | None], None]

_JSON = "application/json"


class Route(NamedTuple):
    method: str
    handler: Handler
    rule: str | None  # of the policy, after "placement:"
    since: int = 0
    until: int = versions.LATEST
    takes: str | None = None  # the type of its body
    gives: str | None = None  # the type that the caller must accept
    too_early: int = 404  # the status in a version that does not have it


def _get(handler: Handler, rule: str, since: int = 0) -> Route:
    return Route("GET", handler, rule, since, gives=_JSON)


def _send(method: str, handler: Handler, rule: str, since: int = 0, **more: int) -> Route:
    return Route(method, handler, rule, since, takes=_JSON, **more)  # type: ignore[arg-type]


_AT, _OF = "/resource_providers/{uuid}", "resource_providers:"
ROUTES = {
    "/": [Route("GET", root.show, None)],
    "/resource_providers": [
        _get(providers.index, f"{_OF}list"),
        _send("POST", providers.create, f"{_OF}create"),
    ],
    _AT: [
        _get(providers.show, f"{_OF}show"),
        Route("DELETE", providers.delete, f"{_OF}delete"),
        _send("PUT", providers.update, f"{_OF}update"),
    ],
    f"{_AT}/inventories": [
        _get(inventories.index, f"{_OF}inventories:list"),
        _send("POST", inventories.create, f"{_OF}inventories:create"),
        _send("PUT", inventories.replace_all, f"{_OF}inventories:update"),
        Route("DELETE", inventories.delete_all, f"{_OF}inventories:delete", 5, too_early=405),
    ],
    f"{_AT}/inventories/{{resource}}": [
        _get(inventories.show, f"{_OF}inventories:show"),
        _send("PUT", inventories.update, f"{_OF}inventories:update"),
        Route("DELETE", inventories.delete, f"{_OF}inventories:delete"),
    ],
    f"{_AT}/aggregates": [
        _get(aggregates.index, f"{_OF}aggregates:list", 1),
        _send("PUT", aggregates.replace_all, f"{_OF}aggregates:update", 1),
    ],
    f"{_AT}/traits": [
        _get(traits.of_provider, f"{_OF}traits:list", 6),
        _send("PUT", traits.replace_of_provider, f"{_OF}traits:update", 6),
        Route("DELETE", traits.delete_of_provider, f"{_OF}traits:delete", 6),
    ],
    f"{_AT}/usages": [_get(usages.of_provider, f"{_OF}usages")],
    f"{_AT}/allocations": [_get(allocations.of_provider, f"{_OF}allocations:list")],
    "/allocations": [_send("POST", allocations.replace_many, "allocations:manage", 13)],
    "/allocations/{consumer}": [
        _get(allocations.show, "allocations:list"),
        _send("PUT", allocations.replace_one, "allocations:update"),
        Route("DELETE", allocations.delete, "allocations:delete"),
    ],
    "/allocation_candidates": [_get(candidates.index, "allocation_candidates:list", 10)],
    "/reshaper": [_send("POST", allocations.reshape, "reshaper:reshape", 30)],
    "/usages": [_get(usages.of_project, "usages", 9)],
    "/resource_classes": [
        _get(classes.index, "resource_classes:list", 2),
        _send("POST", classes.create, "resource_classes:create", 2),
    ],
    "/resource_classes/{name}": [
        _get(classes.show, "resource_classes:show", 2),
        _send("PUT", classes.rename, "resource_classes:update", 2, until=6),
        Route("PUT", classes.ensure, "resource_classes:update", 7),
        Route("DELETE", classes.delete, "resource_classes:delete", 2),
    ],
    "/traits": [_get(traits.index, "traits:list", 6)],
    "/traits/{name}": [
        Route("GET", traits.show, "traits:show", 6),
        Route("PUT", traits.ensure, "traits:update", 6),
        Route("DELETE", traits.delete, "traits:delete", 6),
    ],
}
_PATTERNS = {each: re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", each)) for each in ROUTES}


class Api:
    """Safe to share between threads. `authorize` raises if the policy refuses the call."""

    def __init__(self, ledger: Ledger, authorize: Authorize) -> None:
        self._ledger, self._authorize, self.cache = ledger, authorize, FleetCache(ledger)
        self.failures = FailureLog(ledger, self.cache)
        answer = webob.dec.wsgify(self._answer)
        self._versioned = MicroversionMiddleware(
            answer, versions.SERVICE, versions.ALL, errors.formatter
        )

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ.get("HTTP_ACCEPT", "*/*") == "*/*":
            environ["HTTP_ACCEPT"] = _JSON  # or WebOb would give its errors as HTML
        return self._versioned(environ, start_response)

    def _answer(self, request: webob.Request) -> webob.Response:
        try:
            _check_form(request)
            route, names = _find(request)
            _check_types(request, route)
            if route.rule == "usages":  # the one rule that is about a project
                project = {"project_id": request.GET.get("project_id")}
                self._authorize(request, "placement:usages", project)
            elif route.rule:
                self._authorize(request, f"placement:{route.rule}", None)
            return route.handler(Call(request, self._ledger, self.cache, self.failures), **names)
        except ReserverError as error:
            return errors.response(error, request.environ)
        except webob.exc.HTTPError as error:
            error.json_formatter = errors.formatter
            return error


def _check_form(request: webob.Request) -> None:
    length = request.environ.get("CONTENT_LENGTH") or "0"
    if not length.isdecimal():
        raise BadInput("content-length header must be an integer")
    if int(length) and not request.content_type:
        raise BadInput("content-type header required when content-length > 0")
    try:
        text = "".join((request.path_info, *request.GET.values()))
    except UnicodeDecodeError:
        raise BadInput("Invalid query string parameters: the URL is not UTF-8.") from None
    if "\0" in text:
        raise BadInput("Invalid query string parameters: the URL holds a NUL.")


def _find(request: webob.Request) -> tuple[Route, dict[str, str]]:
    path, version = request.path_info or "/", request.environ[versions.ENVIRON_KEY].minor
    found = ((at, match) for at, each in _PATTERNS.items() if (match := each.fullmatch(path)))
    template, match = next(found, ("", None))
    if match is None:
        raise webob.exc.HTTPNotFound()
    request.environ["reserver.route"] = template
    routes = [each for each in ROUTES[template] if each.method == request.method]
    if not routes:
        allowed = ", ".join(dict.fromkeys(each.method for each in ROUTES[template]))
        raise webob.exc.HTTPMethodNotAllowed(headers={"Allow": allowed})
    for route in routes:
        if route.since <= version <= route.until:
            return route, match.groupdict()
    raise webob.exc.status_map[routes[0].too_early]()


def _check_types(request: webob.Request, route: Route) -> None:
    if route.takes and request.content_type != route.takes:
        given = request.content_type or None
        message = f"The media type {given} is not supported, use {route.takes}"
        raise webob.exc.HTTPUnsupportedMediaType(message)
    if route.gives and request.accept and not request.accept.acceptable_offers([route.gives]):
        raise webob.exc.HTTPNotAcceptable(f"Only {route.gives} is provided")
