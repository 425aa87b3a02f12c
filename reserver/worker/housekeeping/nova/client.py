"""Questions to Nova's API. Each gets a whole answer from Nova itself, or raises NoAnswer.

It only ever sends GET. No error or log line repeats what a server said, which could hold a secret.
"""

import datetime
import multiprocessing
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import msgspec
import requests
from keystoneauth1 import exceptions
from keystoneauth1.adapter import Adapter
from keystoneauth1.identity.base import BaseIdentityPlugin

from reserver.model.text import span

T = TypeVar("T")
U = TypeVar("U")

# 2.59 gives migrations their UUIDs. From 2.69 on, a cell that is down can cause a 404.
_VERSION = "2.59"
# Up to here the list of migrations fails if a cell is down. Later it leaves that cell out.
_UNPAGED = "2.58"
_HEADER = "OpenStack-API-Version"
_THREADS = 8
_ZUN = ("container", "application-container")
_NOT_NOVA = "the endpoint does not answer as Nova's API does; its URL should end in /v2.1"


class NoAnswer(Exception):
    """Nova's answer is missing, partial or not to be trusted."""


class Service(msgspec.Struct, frozen=True):
    host: str


class Hypervisor(msgspec.Struct, frozen=True):
    id: str  # also the UUID of its root provider
    name: str = msgspec.field(name="hypervisor_hostname")
    service: Service


class Server(msgspec.Struct, frozen=True):
    id: str
    project: str = msgspec.field(name="tenant_id")
    node: str | None = msgspec.field(name="OS-EXT-SRV-ATTR:hypervisor_hostname")
    state: str = msgspec.field(name="OS-EXT-STS:vm_state")
    task: str | None = msgspec.field(name="OS-EXT-STS:task_state")
    updated: datetime.datetime


class Migration(msgspec.Struct, frozen=True):
    server: str = msgspec.field(name="instance_uuid")
    status: str
    migration_type: str | None
    source_node: str | None
    created_at: str
    uuid: str | None = None


class _Identified(msgspec.Struct):
    id: str


class _Resident(msgspec.Struct):
    uuid: str


class _Residents(msgspec.Struct):
    servers: list[_Resident] = []


class Nova:
    """It serves one audit, and gives up `seconds` after its first question."""

    def __init__(self, adapter: Adapter, seconds: float) -> None:
        self._adapter, self._seconds = adapter, seconds
        self._deadline: float | None = None

    def close(self) -> None:
        self._deadline = 0  # Threads that are still at work send nothing more.
        self._adapter.session.session.close()

    def each(self, ask: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Ask about several at a time. Only this holds the deadline against a trickling answer."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds
        # Unlike an executor's threads, these do not keep the process alive.
        with ThreadPool(_THREADS) as pool:
            answers = pool.imap(ask, items := list(items))
            try:
                return [answers.next(self._seconds_left()) for _ in items]
            except multiprocessing.TimeoutError:
                raise self._late() from None

    def check_administrator(self) -> None:
        """To anyone else, Nova says 404 for the servers and groups of other projects."""
        self.has_deleted(str(uuid.UUID(int=0)))

    def knows_of_zun(self) -> bool:
        """Whether the cloud's catalog lists the container service."""
        session = self._adapter.session
        if not isinstance(auth := session.auth, BaseIdentityPlugin):
            return False
        catalog = _translated(lambda: auth.get_access(session).service_catalog.catalog)
        return any(each.get("type") in _ZUN for each in catalog or ())

    def hypervisors(self) -> list[Hypervisor]:
        return self._pages("/os-hypervisors/detail", "hypervisors", Hypervisor, "id")

    def residents(self, hypervisor: Hypervisor) -> list[str]:
        """The servers of its compute service, which may have other hypervisors too.

        Unlike the list of servers, this has the soft-deleted ones, and never leaves out a cell.
        """
        path = f"/os-hypervisors/{_quote(hypervisor.id)}"
        found = self._get(path, "hypervisor", _Residents, with_servers="true")
        return [each.uuid for each in found.servers]

    def server(self, id: str) -> Server | None:
        return self._find("/servers", id, "server", Server)

    def has_deleted(self, id: str) -> bool:
        """Nova keeps the record of a deleted server until its database is archived."""
        query = {"all_tenants": "1", "status": "DELETED", "uuid": id}
        return _Identified(id) in self._get("/servers", "servers", list[_Identified], **query)

    def moving_servers(self) -> list[Server]:
        return [
            server
            for status in ("RESIZE", "VERIFY_RESIZE", "MIGRATING")
            for server in self._pages(
                "/servers/detail", "servers", Server, "id", all_tenants="1", status=status
            )
        ]

    def has_group(self, id: str) -> bool:
        return self._find("/os-server-groups", id, "server_group", _Identified) is not None

    def migrations_of(self, server: str) -> list[Migration]:
        return self._migrations(instance_uuid=server)

    def migrations_on(self, hypervisor: Hypervisor) -> list[Migration]:
        return self._migrations(host=hypervisor.service.host)

    def _migrations(self, **query: str) -> list[Migration]:
        """The older list proves that the newer one is whole."""
        whole = self._get("/os-migrations", "migrations", list[Migration], _UNPAGED, **query)
        found = self._pages("/os-migrations", "migrations", Migration, "uuid", **query)
        # A resize between cells has a record in each, and the newer list gives only one of them.
        # Either copy has the same time of creation.
        if {_move(each) for each in whole} - {_move(each) for each in found}:
            raise NoAnswer("Nova left migrations out of its list, as it does when a cell is down")
        return found

    def _pages(self, path: str, key: str, kind: type[T], marker: str, **query: str) -> list[T]:
        """Read on until a page is empty. Nova drops its link to the next from a thinned page."""
        found: dict[str, T] = {}
        while page := self._get(path, key, list[kind], _VERSION, **query):  # type: ignore[valid-type]
            if (last := getattr(page[-1], marker)) in found or not last:
                raise NoAnswer(f"Nova's pages of {key} do not advance")
            found |= {getattr(each, marker): each for each in page}
            query["marker"] = last
        return list(found.values())

    def _find(self, path: str, id: str, key: str, kind: type[T]) -> T | None:
        """None only if Nova itself says that it has nothing with this very id."""
        response = self._send(f"{path}/{_quote(id)}", _VERSION, {})
        if response.status_code != 404:
            return _parsed(response, _VERSION, key, kind)
        fault = _decoded(response, _VERSION, "itemNotFound", dict[str, Any])
        if id not in str(fault.get("message")):
            raise NoAnswer(_NOT_NOVA)
        return None

    def _get(self, path: str, key: str, kind: type[T], version: str = _VERSION, **query: str) -> T:
        return _parsed(self._send(path, version, query), version, key, kind)

    def _send(self, path: str, version: str, query: dict[str, str]) -> requests.Response:
        self._seconds_left()
        headers = {_HEADER: f"compute {version}", "Accept": "application/json"}
        return _translated(
            lambda: self._adapter.get(
                path, params=query, headers=headers, raise_exc=False, log=False
            )
        )

    def _seconds_left(self) -> float:
        assert self._deadline is not None
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._late()
        return left

    def _late(self) -> NoAnswer:
        return NoAnswer(f"Nova took longer than [nova] audit_timeout, {span(self._seconds)}")


def _move(migration: Migration) -> tuple[str, str]:
    return migration.server, migration.created_at


def _translated(call: Callable[[], T]) -> T:
    try:
        return call()
    except exceptions.SSLError:
        problem = "the TLS connection to Nova or Keystone failed; see [nova] cafile"
    except exceptions.ConnectTimeout:
        problem = "Nova or Keystone did not answer within [nova] timeout"
    except (exceptions.ConnectionError, exceptions.DiscoveryFailure, OSError):
        problem = "Nova or Keystone cannot be reached, or broke off its answer"
    except exceptions.CatalogException:
        problem = "the catalog has no endpoint for Nova; see [nova] region_name and project_name"
    except exceptions.HttpError as error:
        problem = f"Keystone answered HTTP {error.http_status} to the credentials in [nova]"
    except (exceptions.ClientException, ValueError, LookupError) as error:
        problem = f"keystoneauth cannot log in with [nova] ({type(error).__name__})"
    raise NoAnswer(problem)


def _parsed(response: requests.Response, version: str, key: str, kind: type[T]) -> T:
    status = response.status_code
    if status in (401, 403):
        raise NoAnswer(f"Nova answered HTTP {status}; [nova] must name an administrator")
    if status == 406:
        raise NoAnswer(f"Nova is too old, since it lacks microversion {_VERSION}")
    if status >= 500:
        raise NoAnswer(f"Nova answered HTTP {status}, as it does when a cell is down")
    if status != 200:
        known = _HEADER in response.headers
        raise NoAnswer(f"Nova answered HTTP {status}" if known else f"{_NOT_NOVA} (HTTP {status})")
    return _decoded(response, version, key, kind)


def _decoded(response: requests.Response, version: str, key: str, kind: type[T]) -> T:
    if response.headers.get(_HEADER) != f"compute {version}":
        raise NoAnswer(_NOT_NOVA)
    try:
        return msgspec.convert(msgspec.json.decode(response.content)[key], kind)
    except msgspec.ValidationError:
        raise NoAnswer(f"Nova's answer about {key} lacks what an administrator sees") from None
    except (msgspec.DecodeError, LookupError, TypeError, RecursionError):
        raise NoAnswer(_NOT_NOVA) from None


def _quote(id: str) -> str:
    return urllib.parse.quote(id, safe="", errors="replace")
