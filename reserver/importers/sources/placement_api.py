"""Reads a live OpenStack Placement service. It only ever sends GET."""

import http.client
import json
import os
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from reserver.errors import BadInput, Unavailable
from reserver.model import limits, validation

T = TypeVar("T")

_MICROVERSION = "1.14"  # the first with trees
_THREADS, _TIMEOUT_SECONDS, _PASSES = 8, 30, 5
_TOKEN_HINT = "set OS_TOKEN to an admin's, from `openstack token issue -f value -c id`"
_URL_HINT = "`openstack endpoint list --service placement` gives the URL"
_PARTS: dict[str, Any] = {
    "inventories": dict[str, dict[str, Any]],
    "traits": list[str],
    "aggregates": list[str],
    "allocations": dict[str, Any],
}


class _Listed(msgspec.Struct):
    uuid: str
    name: str
    generation: int
    parent_provider_uuid: str | None


class _Share(msgspec.Struct):
    resources: dict[str, int]


class Consumer(msgspec.Struct):
    allocations: dict[str, _Share]  # by provider
    project_id: str | None = None


def read(url: str) -> dict[str, Any]:
    """Placement has no snapshot, so each pass reads again what changed during the last."""
    service = _Service(url)
    providers: dict[str, dict[str, Any]] = {}
    consumers: dict[str, Consumer] = {}
    seen: dict[str, _Listed] = {}
    for _ in range(_PASSES):
        listed = {each.uuid: each for each in service.providers()}
        if not (changed := {id for id in {*listed, *seen} if listed.get(id) != seen.get(id)}):
            break
        concerned = {id for id, c in consumers.items() if not changed.isdisjoint(c.allocations)}
        providers = {id: each for id, each in providers.items() if id not in changed}
        for found in _each(service.provider, [listed[id] for id in changed & listed.keys()]):
            if found:
                concerned.update(found.pop("allocations"))
                providers[found["uuid"]] = found
        # Asked for by itself, a consumer comes whole, even in the middle of a move.
        ids = sorted(concerned)
        consumers.update(zip(ids, _each(service.consumer, ids), strict=True))
        seen = listed
    if not _hangs_together(providers, consumers.values()):
        raise Unavailable(f"{service.url}: its providers kept changing as it was read; try again")
    return {
        "resource_providers": sorted(providers.values(), key=lambda each: each["name"]),
        "consumers": {
            id: msgspec.to_builtins(each) for id, each in consumers.items() if each.allocations
        },
    }


def _hangs_together(providers: dict[str, dict[str, Any]], consumers: Iterable[Consumer]) -> bool:
    parents = {each["parent_provider_uuid"] for each in providers.values()} - {None}
    return parents <= providers.keys() and all(
        id in providers and share.resources.keys() <= providers[id]["inventories"].keys()
        for consumer in consumers
        for id, share in consumer.allocations.items()
    )


def _each(call: Callable[[Any], T], items: list[Any]) -> list[T]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Gone(Exception):
    pass


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would take the token along, wherever the redirect leads."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class _Service:
    """No error repeats what the server said, since that could hold the token."""

    def __init__(self, url: str) -> None:
        self.url = _checked(url)
        self._headers = {
            "Accept": "application/json",
            "OpenStack-API-Version": f"placement {_MICROVERSION}",
        }
        for variable in ("OS_TOKEN", "OS_AUTH_TOKEN"):
            if token := os.environ.get(variable, "").strip():
                if not re.fullmatch(r"[!-~]+", token):
                    raise BadInput(f"{variable}: is not one word of ASCII; {_TOKEN_HINT}")
                self._headers["X-Auth-Token"] = token
                break
        secure = self.url.lower().startswith("https:")
        https = urllib.request.HTTPSHandler(context=_tls() if secure else None)
        self._opener = urllib.request.build_opener(_NoRedirects, https)

    def providers(self) -> list[_Listed]:
        try:
            return self._get("resource_providers", list[_Listed], "resource_providers")
        except _Gone:
            raise self._not_placement() from None

    def provider(self, listed: _Listed) -> dict[str, Any] | None:
        """None if it has been deleted since it was listed."""
        found, path = msgspec.structs.asdict(listed), f"resource_providers/{_quote(listed.uuid)}"
        del found["generation"]
        try:
            return found | {k: self._get(f"{path}/{k}", kind, k) for k, kind in _PARTS.items()}
        except _Gone:
            if any(each.uuid == listed.uuid for each in self.providers()):
                raise Unavailable(f"{self.url}: lists {path} but does not find it") from None
            return None

    def consumer(self, id: str) -> Consumer:
        try:
            return self._get(f"allocations/{_quote(id)}", Consumer)
        except _Gone:  # Placement answers for a consumer that is gone, with no allocations
            raise self._not_placement() from None

    def _get(self, path: str, kind: type[T], key: str | None = None) -> T:
        request = urllib.request.Request(f"{self.url}/{path}", headers=self._headers)
        try:
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                body = response.read(limits.FILE_BYTES)
                if response.length:
                    raise http.client.IncompleteRead(b"")
        except urllib.error.HTTPError as error:
            error.close()
            raise self._refusal(error.code) from None
        except OSError as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            hint = "; OS_CACERT names a CA" if isinstance(cause, ssl.CertificateError) else ""
            said = validation.storable(str(cause), 200)
            raise Unavailable(f"{self.url}: cannot be reached: {said}{hint}") from None
        except (http.client.HTTPException, ValueError):  # the latter for a garbled Location
            raise Unavailable(f"{self.url}: its answer was cut short, or is not HTTP") from None
        try:
            answer = json.loads(body)
            return msgspec.convert(answer[key] if key else answer, kind)
        except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
            raise self._not_placement() from None

    def _refusal(self, status: int) -> Exception:
        if status == 404:
            return _Gone()
        if status in (401, 403):
            cause = "refused the token" if "X-Auth-Token" in self._headers else "wants a token"
            return BadInput(f"{self.url}: {cause} (HTTP {status}); {_TOKEN_HINT}")
        if status == 406:
            return BadInput(f"{self.url}: is too old: it lacks microversion {_MICROVERSION}")
        if 300 <= status < 400:
            return BadInput(f"{self.url}: redirects, and the token goes nowhere else; {_URL_HINT}")
        return Unavailable(f"{self.url}: answered HTTP {status}")

    def _not_placement(self) -> BadInput:
        return BadInput(f"{self.url}: does not answer as Placement does; {_URL_HINT}")


def _tls() -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=os.environ.get("OS_CACERT") or None)
    except OSError as error:
        raise BadInput(f"OS_CACERT: cannot be read as certificates: {error}") from None


def _checked(url: str) -> str:
    """A bad URL is not repeated, since it may hold a secret."""
    if re.search("[@?#]", url):
        raise BadInput(f"Placement's URL must have no user, password or query; {_TOKEN_HINT}")
    try:
        parts = urllib.parse.urlsplit(url)
        good = parts.scheme in ("http", "https") and parts.port != 0
        good = good and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        good = False
    if not good or not re.fullmatch(r"[!-~]+", url):
        raise BadInput(f"Placement's URL should look like https://HOST:8778; {_URL_HINT}")
    return url.rstrip("/").removesuffix("/resource_providers")


def _quote(id: str) -> str:
    return urllib.parse.quote(id, safe="", errors="replace")
