"""Reads a live OpenStack Placement service. It only ever sends GET."""

import json
import os
import re
import ssl
import urllib.parse
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keystoneauth1.exceptions
import keystoneauth1.session
import msgspec
import tenacity
import urllib3

from reserver.errors import BadInput, Unavailable
from reserver.importers.sources.placement import Consumer
from reserver.model import limits, validation

T = TypeVar("T")

_MICROVERSION = "1.14"  # the first that has provider trees
_THREADS, _TIMEOUT_SECONDS, _PASSES = 8, 30, 5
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


def read(url: str) -> dict[str, Any]:
    """Placement offers no snapshot, so each pass reads again what changed during the last one."""
    client = _Client(url)
    providers: dict[str, dict[str, Any]] = {}
    consumers: dict[str, Consumer] = {}
    seen: dict[str, _ListedProvider] = {}
    for _ in range(_PASSES):
        listed = {each.uuid: each for each in client.providers()}
        if not (changed := {id for id in {*listed, *seen} if listed.get(id) != seen.get(id)}):
            break
        affected = {id for id, c in consumers.items() if not changed.isdisjoint(c.allocations)}
        providers = {id: each for id, each in providers.items() if id not in changed}
        with ThreadPoolExecutor(_THREADS) as pool:
            for found in pool.map(client.provider, [listed[id] for id in changed & listed.keys()]):
                if found:
                    affected.update(found.pop("allocations"))
                    providers[found["uuid"]] = found
            # One request gives all of a consumer's allocations, even during a migration.
            ids = sorted(affected)
            consumers.update(zip(ids, pool.map(client.consumer, ids), strict=True))
        seen = listed
    if not _is_consistent(providers, consumers.values()):
        raise Unavailable(f"{client.url}: its providers kept changing as it was read; try again")
    return {
        "resource_providers": sorted(providers.values(), key=lambda each: each["name"]),
        "consumers": {id: msgspec.to_builtins(c) for id, c in consumers.items() if c.allocations},
    }


def _is_consistent(providers: dict[str, dict[str, Any]], consumers: Iterable[Consumer]) -> bool:
    parents = {each["parent_provider_uuid"] for each in providers.values()} - {None}
    return parents <= providers.keys() and all(
        id in providers and allocation.resources.keys() <= providers[id]["inventories"].keys()
        for consumer in consumers
        for id, allocation in consumer.allocations.items()
    )


class _Client:
    """No error or log line repeats what the server said, since that could contain the token."""

    def __init__(self, url: str) -> None:
        self.url, self._auth = _checked_url(url), _auth_header()
        version = {"OpenStack-API-Version": f"placement {_MICROVERSION}"}
        self._session = keystoneauth1.session.Session(
            additional_headers={"Accept": "application/json", **version, **self._auth},
            app_name="reserver",
            redirect=False,  # A redirect would take the token along, wherever it leads.
            timeout=_TIMEOUT_SECONDS,
            verify=_trusted_certificates() if url.lower().startswith("https:") else True,
        )
        self._session.session.auth = lambda request: request  # Send nothing from ~/.netrc.

    def providers(self) -> list[_ListedProvider]:
        return self._get("resource_providers", list[_ListedProvider], "resource_providers")

    def provider(self, listed: _ListedProvider) -> dict[str, Any] | None:
        """Return None if the provider has been deleted since it was listed."""
        found, path = msgspec.structs.asdict(listed), f"resource_providers/{_quote(listed.uuid)}"
        del found["generation"]
        try:
            return found | {k: self._get(f"{path}/{k}", t, k) for k, t in _PROVIDER_DETAILS.items()}
        except _NotFound:
            if any(each.uuid == listed.uuid for each in self.providers()):
                raise Unavailable(f"{self.url}: lists {path} but does not find it") from None
            return None

    def consumer(self, id: str) -> Consumer:
        return self._get(f"allocations/{_quote(id)}", Consumer)

    def _get(self, path: str, kind: type[T], key: str | None = None) -> T:
        try:
            status, body = self._send(path)
        except (keystoneauth1.exceptions.ConnectionError, urllib3.exceptions.HTTPError) as error:
            raise Unavailable(f"{self.url}: {_connection_problem(error)}") from None
        except ValueError:
            raise Unavailable(f"{self.url}: its answer has a malformed header") from None
        if status in (401, 403):
            cause = "refused the token" if self._auth else "wants a token"
            raise BadInput(f"{self.url}: {cause} (HTTP {status}); {_TOKEN_HINT}")
        if status == 406:
            raise BadInput(f"{self.url}: is too old: it lacks microversion {_MICROVERSION}")
        if 300 <= status < 400:
            raise BadInput(f"{self.url}: redirects, and no redirect is followed; {_URL_HINT}")
        not_placement = f"{self.url}: does not answer as Placement does; {_URL_HINT}"
        if status == 404:
            raise _NotFound(not_placement)
        if status >= 400:
            raise Unavailable(f"{self.url}: answered HTTP {status}")
        try:
            answer = json.loads(body)
            return msgspec.convert(answer[key] if key else answer, kind)
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
            raise BadInput(not_placement) from None

    # The server may have closed any of the idle connections, of which each thread has one.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(keystoneauth1.exceptions.ConnectFailure),
        stop=tenacity.stop_after_attempt(_THREADS + 1),
        reraise=True,
    )
    def _send(self, path: str) -> tuple[int, bytes]:
        url = f"{self.url}/{path}"
        with self._session.get(url, raise_exc=False, log=False, stream=True) as response:
            body = response.raw.read(limits.FILE_BYTES, decode_content=True)
            if response.raw.length_remaining:  # urllib3 1.26 does not check this itself.
                raise urllib3.exceptions.ProtocolError
            return response.status_code, body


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
