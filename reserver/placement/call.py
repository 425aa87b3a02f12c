"""One call to the API, as a handler sees it: its version, its checked input, and its reply."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jsonschema
import msgspec
import webob
from oslo_utils import uuidutils

from reserver.errors import BadInput
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import ids
from reserver.model.storage.write_set import WriteSet
from reserver.placement import versions
from reserver.placement.failure_log import FailureLog
from reserver.placement.fleet_cache import FleetCache
from reserver.placement.schemas import Schema
from reserver.worker.external.allocations import Origin
from reserver.worker.external.fleet import ExternalFleet

Handler = Callable[..., webob.Response]

_LONGEST_DETAIL = 4000  # jsonschema quotes the whole of what it refuses
# As in Placement, a UUID may lack its hyphens in a body, but not in a query.
_QUERY_FORMATS, _FORMATS = jsonschema.FormatChecker(["uuid"]), jsonschema.FormatChecker(())
_FORMATS.checks("uuid")(uuidutils.is_uuid_like)


class Call:
    def __init__(
        self, request: webob.Request, ledger: Ledger, cache: FleetCache, failures: FailureLog
    ) -> None:
        self.request, self.ledger, self.cache, self.failures = request, ledger, cache, failures
        self.version: int = request.environ[versions.ENVIRON_KEY].minor
        # Read now, so that a slow client keeps no transaction open.
        self._body: bytes = request.body

    @functools.cached_property
    def origin(self) -> Origin:
        environ = self.request.environ
        given = environ.get("openstack.global_request_id")
        request_id = given or environ.get("openstack.request_id")
        return Origin(ids.new(), request_id, "reserver-placement", bool(given))

    def body(self, schema: Callable[[int], Schema]) -> Any:
        try:
            document = msgspec.json.decode(self._body)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"Malformed JSON: {error}") from None
        return self.checked(document, schema, "JSON does not validate")

    def query(self, schema: Callable[[int], Schema]) -> dict[str, str]:
        """A parameter that is repeated gives its last value."""
        lead = "Invalid query string parameters"
        return self.checked(dict(self.request.GET), schema, lead, _QUERY_FORMATS)

    def checked(
        self, document: Any, schema: Callable[[int], Schema], lead: str, formats: Any = _FORMATS
    ) -> Any:
        errors = _validator(schema, self.version, formats).iter_errors(document)
        if error := jsonschema.exceptions.best_match(errors):
            raise BadInput(f"{lead}: {error}"[:_LONGEST_DETAIL])
        return document

    def url(self, *parts: str) -> str:
        return "/".join((self.request.script_name, *parts))

    def reply(self, document: Any, status: int = 200, at: int | None = None) -> webob.Response:
        """`at` is when it last changed, in milliseconds, where that is known."""
        body = msgspec.json.encode(document)
        response = webob.Response(body, status, content_type="application/json")
        return self.dated(response, at)

    def dated(self, response: webob.Response, at: int | None = None) -> webob.Response:
        if self.version >= 15:
            response.last_modified = at / 1000 if at else time.time()
            response.cache_control = "no-cache"
        return response


def no_content(status: int = 204, location: str | None = None) -> webob.Response:
    response = webob.Response(status=status)
    response.content_type, response.location = None, location
    return response


def decision(handler: Handler) -> Handler:
    """Give a handler the fleet at one moment, and store its changes before its reply is sent.

    If another writer comes first, the handler runs again, so a lost race is never an error.
    """

    @functools.wraps(handler)
    def run(call: Call, **names: str) -> webob.Response:
        return decide(call, lambda fleet: handler(call, fleet, **names))

    return run


def decide(call: Call, change: Callable[[ExternalFleet], Any]) -> Any:
    def run(reader: Reader) -> tuple[WriteSet, Any]:
        fleet = ExternalFleet(reader, call.ledger.now())
        result = change(fleet)
        return WriteSet() if call.request.method == "GET" else fleet.write_set(), result

    return call.ledger.decide(run)


@functools.cache
def _validator(schema: Callable[[int], Schema], version: int, formats: Any) -> Any:
    return jsonschema.Draft202012Validator(schema(version), format_checker=formats)
