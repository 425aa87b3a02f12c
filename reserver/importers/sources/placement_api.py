"""Talks to a live OpenStack Placement service. To read one, it only ever sends GET."""

import collections
import json
import os
import re
import ssl
import time
import urllib.parse
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import keystoneauth1.exceptions
import keystoneauth1.session
import msgspec
import tenacity
import urllib3

from reserver.errors import BadInput, Unavailable
from reserver.importers.sources.placement import Consumer
from reserver.model import limits, validation
from reserver.model.specs.placement_state import Source

T = TypeVar("T")

# The first microversions that have provider trees, consumers' generations and consumers' types.
_TREES_SINCE, _GENERATIONS_SINCE, TYPES_SINCE = 14, 28, 38
THREADS, _TIMEOUT_SECONDS, _PASSES = 8, 30, 5
_TOKEN_HINT = "set OS_TOKEN to an admin's token, from `openstack token issue -f value -c id`"
_URL_HINT = "`openstack endpoint list --service placement` gives the URL"
_PROVIDER_DETAILS: dict[str, Any] = {
    "inventories": dict[str, dict[str, Any]],
    "traits": list[str],
    "aggregates": list[str],
    "allocations": dict[str, Any],
}


class _ListedProvider(msgspec.Struct):
    uuid: str
    name: str
    generation: int
    parent_provider_uuid: str | None


class _WholeConsumer(Consumer):
    user_id: str | None = None
    consumer_generation: int | None = None
    consumer_type: str | None = None


class _Version(msgspec.Struct):
    max_version: Annotated[str, msgspec.Meta(pattern=r"\A1\.[0-9]{1,4}\Z")]


class _Class(msgspec.Struct):
    name: str


class _Answer(NamedTuple):
    status: int
    body: bytes


def read(url: str) -> dict[str, Any]:
    """What a plain import needs."""
    document, _ = _read(Service(url), Consumer)
    for provider in document["resource_providers"]:
        del provider["generation"]
    return document


def read_whole(service: "Service") -> dict[str, Any]:
    """All that it holds, in the form that `parse_state` takes."""
    began = int(time.time() * 1000)
    document, listed = _read(service, _WholeConsumer)
    traits, classes = service.names()
    # Every claim raises a generation, but a deleted consumer shows only in its project's usage.
    settled = _usages_agree(service, document["consumers"].values())
    settled = settled and listed == {each.uuid: each for each in service.providers()}
    source = msgspec.to_builtins(Source(service.url, began, changing=not settled))
    return document | {"traits": traits, "resource_classes": classes, "source": source}


def _usages_agree(service: "Service", consumers: Iterable[dict[str, Any]]) -> bool:
    used: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for consumer in consumers:
        for share in consumer["allocations"].values():
            used[consumer["project_id"]].update(share["resources"])
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(service.usages, used)) == list(used.values())


def _read(client: "Service", kind: type[Consumer]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Placement offers no snapshot, so each pass reads again what changed during the last one.

    Return its providers and consumers, and the list of providers that the last pass went by.
    """
    providers: dict[str, dict[str, Any]] = {}
    consumers: dict[str, Consumer] = {}
    seen: dict[str, _ListedProvider] = {}
    for _ in range(_PASSES):
        listed = {each.uuid: each for each in client.providers()}
        if not (changed := {id for id in {*listed, *seen} if listed.get(id) != seen.get(id)}):
            break
        affected = {id for id, c in consumers.items() if not changed.isdisjoint(c.allocations)}
        providers = {id: each for id, each in providers.items() if id not in changed}
        with ThreadPoolExecutor(THREADS) as pool:
            for found in pool.map(client.provider, [listed[id] for id in changed & listed.keys()]):
                if found:
                    affected.update(found.pop("allocations"))
                    providers[found["uuid"]] = found
            # One request gives all of a consumer's allocations, even during a migration.
            ids = sorted(affected)
            answers = pool.map(client.consumer, ids, [kind] * len(ids))
            consumers.update(zip(ids, answers, strict=True))
        seen = listed
    if not _is_consistent(providers, consumers.values()):
        raise Unavailable(f"{client.url}: its providers kept changing as it was read; try again")
    document = {
        "resource_providers": sorted(providers.values(), key=lambda each: each["name"]),
        "consumers": {id: msgspec.to_builtins(c) for id, c in consumers.items() if c.allocations},
    }
    return document, seen


def _is_consistent(providers: dict[str, dict[str, Any]], consumers: Iterable[Consumer]) -> bool:
    parents = {each["parent_provider_uuid"] for each in providers.values()} - {None}
    return parents <= providers.keys() and all(
        id in providers and allocation.resources.keys() <= providers[id]["inventories"].keys()
        for consumer in consumers
        for id, allocation in consumer.allocations.items()
    )


class Service:
    """No error or log line repeats what the server said, since that could contain the token."""

    def __init__(self, url: str) -> None:
        self.url, self._auth = _checked_url(url), _auth_header()
        self.version = _TREES_SINCE
        self._session = keystoneauth1.session.Session(
            additional_headers={"Accept": "application/json", **self._auth},
            app_name="reserver",
            redirect=False,  # A redirect would take the token along, wherever it leads.
            timeout=_TIMEOUT_SECONDS,
            verify=_trusted_certificates() if url.lower().startswith("https:") else True,
        )
        self._session.session.auth = lambda request: request  # Send nothing from ~/.netrc.

    def negotiated(self) -> Self:
        """From now on, use the microversion that shows most of a consumer."""
        offered = (int(each.max_version[2:]) for each in self._get("", list[_Version], "versions"))
        self.version = min(TYPES_SINCE, max(offered, default=0))
        if self.version < _GENERATIONS_SINCE:
            raise BadInput(f"{self.url}: is too old: it lacks microversion 1.{_GENERATIONS_SINCE}")
        return self

    def names(self) -> tuple[list[str], list[str]]:
        """Its traits and its resource classes."""
        classes = self._get("resource_classes", list[_Class], "resource_classes")
        return sorted(self._get("traits", list[str], "traits")), [each.name for each in classes]

    def usages(self, project: str) -> dict[str, int]:
        """In an old microversion, which does not divide them by type of consumer."""
        answer = self._call("GET", f"usages?project_id={_quote(project)}", version=_TREES_SINCE)
        return self._decode(answer, dict[str, int], "usages")

    def generation(self, uuid: str) -> int:
        return self._get(f"resource_providers/{_quote(uuid)}", int, "generation")

    def providers(self) -> list[_ListedProvider]:
        return self._get("resource_providers", list[_ListedProvider], "resource_providers")

    def provider(self, listed: _ListedProvider) -> dict[str, Any] | None:
        """Return None if the provider has been deleted since it was listed."""
        found, path = msgspec.structs.asdict(listed), f"resource_providers/{_quote(listed.uuid)}"
        try:
            return found | {k: self._get(f"{path}/{k}", t, k) for k, t in _PROVIDER_DETAILS.items()}
        except _NotFound:
            if any(each.uuid == listed.uuid for each in self.providers()):
                raise Unavailable(f"{self.url}: lists {path} but does not find it") from None
            return None

    def consumer(self, id: str, kind: type[Consumer]) -> Consumer:
        return self._get(f"allocations/{_quote(id)}", kind)

    def write(
        self, method: str, path: str, body: object = None, version: int | None = None
    ) -> None:
        if (status := self._call(method, path, body, version).status) >= 400:
            raise Unavailable(
                f"{self.url}: answered HTTP {status} to {method} /{path}; see its log"
            )

    def _get(self, path: str, kind: type[T], key: str | None = None) -> T:
        return self._decode(self._call("GET", path), kind, key)

    def _call(
        self, method: str, path: str, body: object = None, version: int | None = None
    ) -> _Answer:
        try:
            answer = self._send(method, path, body, version or self.version)
        except (keystoneauth1.exceptions.ConnectionError, urllib3.exceptions.HTTPError) as error:
            raise Unavailable(f"{self.url}: {_connection_problem(error)}") from None
        except ValueError:
            raise Unavailable(f"{self.url}: its answer has a malformed header") from None
        if (status := answer.status) in (401, 403):
            cause = "refused the token" if self._auth else "wants a token"
            raise BadInput(f"{self.url}: {cause} (HTTP {status}); {_TOKEN_HINT}")
        if status == 406:
            raise BadInput(f"{self.url}: is too old: it lacks microversion 1.{self.version}")
        if 300 <= status < 400:
            raise BadInput(f"{self.url}: redirects, and no redirect is followed; {_URL_HINT}")
        return answer

    def _decode(self, answer: _Answer, kind: type[T], key: str | None) -> T:
        not_placement = f"{self.url}: does not answer as Placement does; {_URL_HINT}"
        if answer.status == 404:
            raise _NotFound(not_placement)
        if answer.status >= 400:
            raise Unavailable(f"{self.url}: answered HTTP {answer.status}")
        try:
            content = json.loads(answer.body)
            return msgspec.convert(content[key] if key else content, kind)
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
            raise BadInput(not_placement) from None

    # The server may have closed any of the idle connections, of which each thread has one.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(keystoneauth1.exceptions.ConnectFailure),
        stop=tenacity.stop_after_attempt(THREADS + 1),
        reraise=True,
    )
    def _send(self, method: str, path: str, body: object, version: int) -> _Answer:
        url, headers = f"{self.url}/{path}", {"OpenStack-API-Version": f"placement 1.{version}"}
        with self._session.request(
            url, method, json=body, headers=headers, raise_exc=False, log=False, stream=True
        ) as response:
            content = response.raw.read(limits.FILE_BYTES, decode_content=True)
            if response.raw.length_remaining:  # urllib3 1.26 does not check this itself.
                raise urllib3.exceptions.ProtocolError
            return _Answer(response.status_code, content)


class _NotFound(BadInput):
    """The service answered HTTP 404."""


def _connection_problem(error: BaseException | None) -> str:
    """Quote only the socket's own error, since the libraries' errors may quote the server."""
    if error is None:
        return "its answer was cut short, or is not HTTP"
    if not isinstance(error, OSError) or type(error).__module__.startswith("requests"):
        return _connection_problem(error.__cause__ or error.__context__)
    hint = "; set OS_CACERT to the CA's file" if isinstance(error, ssl.CertificateError) else ""
    return f"cannot be reached: {validation.storable(str(error), 200)}{hint}"


def _auth_header() -> dict[str, str]:
    for variable in ("OS_TOKEN", "OS_AUTH_TOKEN"):
        if token := os.environ.get(variable, "").strip():
            if not re.fullmatch(r"[!-~]+", token):
                raise BadInput(f"{variable}: is not one word of ASCII; {_TOKEN_HINT}")
            return {"X-Auth-Token": token}
    return {}


def _trusted_certificates() -> str | bool:
    """Without OS_CACERT, trust the system's CAs instead of those that come with requests."""
    if not (path := os.environ.get("OS_CACERT")):
        system = ssl.get_default_verify_paths()
        only_folder = "SSL_CERT_DIR" in os.environ and "SSL_CERT_FILE" not in os.environ
        return (None if only_folder else system.cafile) or system.capath or True
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise BadInput(f"OS_CACERT: cannot be read as certificates: {error}") from None
    return path


def _checked_url(url: str) -> str:
    """An error does not repeat the URL, since a bad one may contain a secret."""
    if re.search("[@?#]", url):
        raise BadInput(f"Placement's URL must have no user, password or query; {_TOKEN_HINT}")
    try:
        parts = urllib3.util.parse_url(url)
        good = parts.scheme in ("http", "https") and parts.port != 0
        good = good and bool((parts.host or "").encode("idna"))
    except ValueError:
        good = False
    if not good or not re.fullmatch(r"[!-~]+", url):
        raise BadInput(f"Placement's URL should look like https://HOST:8778; {_URL_HINT}")
    return url.rstrip("/").removesuffix("/resource_providers")


def _quote(id: str) -> str:
    return urllib.parse.quote(id, safe="", errors="replace")
