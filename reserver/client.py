"""The public Python API. Methods mirror the commands, and threads may share a client."""

from __future__ import annotations

import builtins
import getpass
import os
import socket
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

import msgspec

from reserver import conf
from reserver.errors import BadInput, NotFound
from reserver.model import limits
from reserver.model.messages import move_results
from reserver.model.messages.results import (
    Audit,
    Capacity,
    Explanation,
    Flavor,
    Host,
    Imported,
    Instance,
    Moves,
    Overview,
    Quota,
    Replayed,
    Reservation,
)
from reserver.model.specs.request import Request, parse_request
from reserver.rpc import channels

__all__ = [
    "Audit",
    "Capacity",
    "Client",
    "Explanation",
    "Flavor",
    "Host",
    "Imported",
    "Instance",
    "Moves",
    "Overview",
    "Quota",
    "Replayed",
    "Reservation",
]

T = TypeVar("T")

# A worker keeps a call waiting for at most this long, so that its death is soon noticed.
_POLL_SECONDS = 3.0
_REPLAY_CHUNK = 200


class Client:
    """A connection to Reserver: over a message bus, or embedded in this process.

    `transport` is an oslo.messaging RPC transport, which stays the caller's to clean up.
    `context` is an oslo.context RequestContext, or its dict, to send with every call.

    Wherever a method takes an `id`, a unique prefix, a reservation's key or an instance's name
    will do. `project` narrows that look-up.
    """

    def __init__(self, transport: Any, context: Any = None) -> None:
        self._channel = channels.over(transport)
        self._context = context.to_dict() if hasattr(context, "to_dict") else dict(context or {})
        # The history shows this if the context names no user. It grants no rights.
        self._context["operator"] = f"{_user()}@{socket.gethostname()}"

    @classmethod
    def from_config(cls, *files: str | os.PathLike[str], context: Any = None) -> Self:
        """Read these files (by default the usual ones) and the OS_GROUP__OPTION variables."""
        return cls(channels.from_settings(conf.load(*files)), context)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def boot(self, request: Mapping[str, Any], *, wait: bool = True) -> Reservation:
        """Reserve, confirm and commit. A refusal is a reverted reservation, not an error."""
        return self._call_and_wait("boot", wait, request=_plain(request), token=_token())

    def reserve(self, request: Mapping[str, Any], *, wait: bool = True) -> Reservation:
        """Hold room until `commit`, `cancel` or the deadline."""
        return self._call_and_wait("reserve", wait, request=_plain(request), token=_token())

    def confirm(self, id: str, *, wait: bool = True, project: str | None = None) -> Reservation:
        """Have the hosts prepare the guests, without running them."""
        return self._call_and_wait("confirm", wait, id=id, project=project)

    def commit(self, id: str, *, wait: bool = True, project: str | None = None) -> Reservation:
        """Confirm if needed, then start the guests. After the deadline, the result is reverted."""
        return self._call_and_wait("commit", wait, id=id, project=project)

    def cancel(
        self, id: str, *, wait: bool = True, project: str | None = None, reason: str | None = None
    ) -> Reservation:
        """Give the hold up. If the commit came first, the result is still committed."""
        return self._call_and_wait("cancel", wait, id=id, project=project, reason=reason)

    def retry(
        self, id: str, *, wait: bool = True, project: str | None = None, reason: str | None = None
    ) -> Reservation:
        """Take the next automatic step now."""
        return self._call(Reservation, "retry", id=id, wait=wait, project=project, reason=reason)

    def extend(self, id: str, ttl: float, *, project: str | None = None) -> Reservation:
        """Set the deadline to `ttl` seconds from now. An ended reservation is left unchanged."""
        return self._call(Reservation, "extend", id=id, ttl=ttl, project=project)

    def show(self, id: str, *, project: str | None = None) -> Reservation:
        return self._call(Reservation, "show", id=id, project=project)

    def list(
        self,
        *,
        stuck: bool = False,
        unsettled: bool = False,
        state: str | None = None,
        host: str | None = None,
        cell: str | None = None,
        project: str | None = None,
    ) -> builtins.list[Reservation]:
        """List reservations, oldest first. `unsettled` keeps only those that are still waiting."""
        filters = {"state": state, "host": host, "cell": cell, "project": project}
        return self._pages(Reservation, "list", stuck=stuck, unsettled=unsettled, **filters)

    def boot_many(self, requests: Iterable[Mapping[str, Any]]) -> builtins.list[Reservation]:
        """Boot up to 1,000 separate requests in one call, placing them in order."""
        ids = self._submit([_plain(each) for each in requests])
        self._outcomes(ids)
        return self._call(list[Reservation], "show_many", ids=ids)

    def replay(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        progress: Callable[[int], None] | None = None,
    ) -> Replayed:
        """Boot any number of requests, placing them in order and going on past refusals.

        All are checked before the first is sent. `progress` is told how many have ended.
        """
        plain = [_plain(each) for each in requests]
        self._check_all(plain)
        states: builtins.list[str] = []
        in_flight: builtins.list[str] = []
        for start in range(0, len(plain) + _REPLAY_CHUNK, _REPLAY_CHUNK):
            # The next chunk is placed while the last one is being confirmed.
            placed = self._submit(plain[start : start + _REPLAY_CHUNK])
            states += self._outcomes(in_flight)
            in_flight = placed
            if progress:
                progress(len(states))
        return Replayed(len(plain), states.count("committed"), states.count("reverted"))

    def explain(self, request: Mapping[str, Any]) -> Explanation:
        """Say whether the request fits now and, if not, why and what would. Nothing changes."""
        return self._call(Explanation, "explain", request=_plain(request))

    def capacity(self, request: Mapping[str, Any], *, by: str | None = None) -> Capacity:
        """Count how many more such instances fit, in total and by cell, zone or rack."""
        return self._call(Capacity, "capacity", request=_plain(request), by=by)

    def instance_list(
        self, *, host: str | None = None, project: str | None = None
    ) -> builtins.list[Instance]:
        """List the live instances, held ones included."""
        return self._pages(Instance, "instance_list", host=host, project=project)

    def instance_show(self, id: str, *, project: str | None = None) -> Instance:
        return self._call(Instance, "instance_show", id=id, project=project)

    def instance_release(
        self, id: str, *, wait: bool = True, project: str | None = None
    ) -> Instance:
        """Remove the guest and its disk. Its share of the host is freed when the host answers."""
        return self._call(Instance, "instance_release", id=id, wait=wait, project=project)

    def instance_move(
        self,
        ids: str | Iterable[str],
        *,
        host: str | None = None,
        aggregate: str | None = None,
        zone: str | None = None,
        cell: str | None = None,
        plan: bool = False,
        wait: bool = True,
        project: str | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Moves:
        """Move instances to any other host, or into the given place. `plan` changes nothing.

        `progress` is told how many jobs have ended, and how many there are.
        """
        to = {"host": host, "aggregate": aggregate, "zone": zone, "cell": cell}
        arguments = {"ids": _as_list(ids), "plan": plan, "project": project, **to}
        return self._move("instance_move", arguments, wait, progress)

    def instance_resize(
        self,
        id: str,
        resources: Mapping[str, int],
        *,
        wait: bool = True,
        project: str | None = None,
    ) -> Reservation:
        """Give an instance new amounts of these classes: in place if it fits, or else elsewhere."""
        arguments = {"id": id, "resources": _plain(resources), "project": project}
        return self._call_and_wait("instance_resize", wait, token=_token(), **arguments)

    def evacuate(
        self,
        hosts: str | Iterable[str],
        *,
        plan: bool = False,
        hold: bool = False,
        ttl: float | None = None,
        wait: bool = True,
        progress: Callable[[int, int], None] | None = None,
    ) -> Moves:
        """Disable the hosts and move all that they hold.

        `plan` changes nothing. `hold` reserves every destination for `ttl` seconds and stops there.
        """
        arguments = {"hosts": _as_list(hosts), "plan": plan, "hold": hold, "ttl": ttl}
        return self._move("evacuate", arguments, wait, progress)

    def fleet_import(self, fleet: Mapping[str, Any], *, dry_run: bool = False) -> Imported:
        """Add or update the hosts of `fleet`, the content of a fleet file: all or none."""
        return self._call(Imported, "fleet_import", fleet=_plain(fleet), dry_run=dry_run)

    def fleet_export(self) -> dict[str, Any]:
        return self._call(dict[str, Any], "fleet_export")

    def host_list(self) -> builtins.list[Host]:
        return self._pages(Host, "host_list")

    def host_show(self, name: str) -> Host:
        return self._call(Host, "host_show", name=name)

    def host_enable(self, name: str) -> Host:
        return self._call(Host, "host_enable", name=name)

    def host_disable(self, name: str, *, reason: str | None = None) -> Host:
        """Place nothing new on the host. Its instances stay."""
        return self._call(Host, "host_disable", name=name, reason=reason)

    def host_fence(self, name: str) -> Host:
        """Declare that the host is off, so that its stops and drops count as carried out."""
        return self._call(Host, "host_fence", name=name)

    def host_unfence(self, name: str) -> Host:
        return self._call(Host, "host_unfence", name=name)

    def host_delete(self, name: str) -> Host:
        """Remove an empty host, and return its last state."""
        return self._call(Host, "host_delete", name=name)

    def quota_set(self, project: str, limits: Mapping[str, int | None]) -> Quota:
        """Set the ceilings of these classes, or of INSTANCES. None or -1 lifts one."""
        return self._call(Quota, "quota_set", project=project, limits=_plain(limits))

    def quota_show(self, project: str | None = None) -> Quota:
        return self._call(Quota, "quota_show", project=project)

    def flavor_import(self, flavors: Mapping[str, Any], *, dry_run: bool = False) -> Imported:
        """Add or update flavors: {"flavors": [{"name": ..., "resources": ...}, ...]}."""
        return self._call(Imported, "flavor_import", flavors=_plain(flavors), dry_run=dry_run)

    def flavor_list(self) -> builtins.list[Flavor]:
        return self._call(list[Flavor], "flavor_list")

    def flavor_show(self, name: str) -> Flavor:
        return self._call(Flavor, "flavor_show", name=name)

    def overview(self) -> Overview:
        """Return counts by state, capacity by cell, what is stuck or silent, and the daemons."""
        return self._call(Overview, "overview")

    def audit(self, *, fix: bool = False) -> Audit:
        """Find drift. `fix` repairs what is safe to repair, and marks those findings `fixed`."""
        return self._call(Audit, "audit", fix=fix)

    def _call(self, kind: type[T], method: str, **arguments: Any) -> T:
        context = {"request_id": f"req-{uuid.uuid4()}"} | self._context
        return msgspec.convert(self._channel.call(context, method, arguments), kind)

    def _call_and_wait(self, method: str, wait: bool, **arguments: Any) -> Reservation:
        seconds = _POLL_SECONDS if wait else 0
        reply = self._call(dict[str, Any], method, wait=seconds, **arguments)
        while wait and not reply["done"]:
            reply = self._call(dict[str, Any], "wait", id=reply["id"], wait=seconds)
        return msgspec.convert(reply, Reservation)

    def _move(
        self,
        method: str,
        arguments: dict[str, Any],
        wait: bool,
        progress: Callable[[int, int], None] | None,
    ) -> Moves:
        begun = self._call(Moves, method, token=_token(), **arguments)
        if not wait or not begun.reservations:
            return begun
        ids, ended = [*begun.reservations], []
        for start in range(0, len(ids), limits.BATCH):
            waiting = chunk = ids[start : start + limits.BATCH]
            while waiting:
                if progress:
                    progress(start + len(chunk) - len(waiting), len(ids))
                done = self._call(dict[str, str], "wait_many", ids=waiting, wait=1)
                waiting = [each for each in waiting if each not in done]
            ended += self._call(list[Reservation], "show_many", ids=chunk)
        if progress:
            progress(len(ids), len(ids))
        return move_results.as_ended(begun, ended)

    def _pages(self, kind: type[T], method: str, **arguments: Any) -> builtins.list[T]:
        found: builtins.list[T] = []
        markers: builtins.list[str | None] = [None]
        while True:
            try:
                page = self._call(
                    list[Any], method, after=markers[-1], limit=limits.BATCH, **arguments
                )
            except NotFound:
                if markers.pop() is None:
                    raise
                continue  # that row was archived meanwhile, so go on from the one before
            found += (msgspec.convert(each, kind) for each in page)
            if len(page) < limits.BATCH:
                return found
            markers += (each.get("id") or each["name"] for each in page)

    def _submit(self, requests: builtins.list[Any]) -> builtins.list[str]:
        if not requests:
            return []
        return self._call(list[str], "submit", requests=requests, token=_token())

    def _outcomes(self, ids: builtins.list[str]) -> builtins.list[str]:
        states: dict[str, str] = {}
        while waiting := [each for each in ids if each not in states]:
            states |= self._call(dict[str, str], "wait_many", ids=waiting, wait=_POLL_SECONDS)
        return [states[each] for each in ids]

    def _check_all(self, requests: builtins.list[Any]) -> None:
        seen: dict[tuple[str, str], Request] = {}
        for number, raw in enumerate(requests, 1):
            request = parse_request(raw, f"request {number}")
            if request.key and seen.setdefault((request.project, request.key), request) != request:
                raise BadInput(f"request {number}.key: {request.key!r} names an earlier request")
        for start in range(0, len(requests), limits.BATCH):
            chunk = requests[start : start + limits.BATCH]
            self._call(type(None), "check", requests=chunk, first=start + 1)


def _token() -> str:
    """Make the id of one call, so that sending the call again after a timeout repeats nothing."""
    return uuid.uuid4().hex


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _plain(value: object) -> Any:
    return dict(value) if isinstance(value, Mapping) else value
