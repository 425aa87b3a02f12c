"""The RPC calls behind the client's methods. One method may need many, to wait or to page."""

import collections
import getpass
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from reserver.errors import BadInput, NotFound
from reserver.model import limits
from reserver.model.messages import move_results
from reserver.model.messages.results import (
    Exported,
    Imported,
    ImportedExternal,
    Instance,
    Moves,
    Replayed,
    Reservation,
)
from reserver.model.specs.request import Request, parse_request
from reserver.rpc.channels import Channel

T = TypeVar("T")

# A worker keeps a call waiting for at most this long, so that its death is soon noticed.
_POLL_SECONDS = 3.0
_SHOW_SECONDS = 0.2
_REPLAY_CHUNK = 200


class Calls:
    def __init__(self, channel: Channel, context: Any) -> None:
        self.channel = channel
        self._context = context.to_dict() if hasattr(context, "to_dict") else dict(context or {})
        # The history shows this if the context names no user. It grants no rights.
        self._context["operator"] = f"{_user()}@{socket.gethostname()}"

    def call(self, kind: type[T], method: str, **arguments: Any) -> T:
        context = {"request_id": f"req-{uuid.uuid4()}"} | self._context
        return msgspec.convert(self.channel.call(context, method, arguments), kind)

    def call_and_wait(self, method: str, wait: bool, **arguments: Any) -> Reservation:
        seconds = _POLL_SECONDS if wait else 0
        reply = self.call(dict[str, Any], method, wait=seconds, **arguments)
        warnings = reply.get("warnings", ())  # those about the name come only with this reply
        while wait and not reply["done"]:
            reply = self.call(dict[str, Any], "wait", id=reply["id"], wait=seconds)
        warnings = [*dict.fromkeys([*warnings, *reply.get("warnings", ())])]
        return msgspec.convert(reply | {"warnings": warnings}, Reservation)

    def pages(self, kind: type[T], method: str, **arguments: Any) -> list[T]:
        found: list[T] = []
        markers: list[str | None] = [None]
        while True:
            try:
                page = self.call(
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

    def on_instances(
        self, method: str, id: str | Iterable[str], wait: bool, **arguments: Any
    ) -> Any:
        """Give one instance or a list, as `id` is. Waiting ends where a host is stuck."""
        ids = id if isinstance(id, str) else list(id)
        kind: Any = Instance | list[Instance]
        reply = self.call(kind, method, id=ids, wait=wait, **arguments)
        ended = [
            self._answered(each) if wait else each
            for each in ([reply] if isinstance(id, str) else reply)
        ]
        return ended[0] if isinstance(id, str) else ended

    def boot_many(self, requests: list[Any]) -> list[Reservation]:
        ids = self._submit(requests)
        self._outcomes(ids)
        return self.call(list[Reservation], "show_many", ids=ids)

    def replay(self, requests: list[Any], progress: Callable[[int], None] | None) -> Replayed:
        self._check_all(requests)
        states: list[str] = []
        # The next chunk is placed while the last two are being confirmed and started.
        in_flight: collections.deque[list[str]] = collections.deque([[], []])
        for start in range(0, len(requests) + 2 * _REPLAY_CHUNK, _REPLAY_CHUNK):
            in_flight.append(self._submit(requests[start : start + _REPLAY_CHUNK]))
            states += self._outcomes(in_flight.popleft())
            if progress:
                progress(len(states))
        return Replayed(len(requests), states.count("committed"), states.count("reverted"))

    def move(
        self,
        method: str,
        arguments: dict[str, Any],
        wait: bool,
        progress: Callable[[int, int], None] | None,
    ) -> Moves:
        begun = self.call(Moves, method, token=token(), **arguments)
        if not wait or not begun.reservations:
            return begun
        ids, ended = [*begun.reservations], []
        for start in range(0, len(ids), limits.BATCH):
            waiting = chunk = ids[start : start + limits.BATCH]
            while waiting:
                if progress:
                    progress(start + len(chunk) - len(waiting), len(ids))
                done = self.call(dict[str, str], "wait_many", ids=waiting, wait=1)
                waiting = [each for each in waiting if each not in done]
            ended += self.call(list[Reservation], "show_many", ids=chunk)
        if progress:
            progress(len(ids), len(ids))
        return move_results.as_ended(begun, ended)

    def import_fleet(self, fleet: Any, dry_run: bool, external: bool, overwrite: bool) -> Imported:
        if external and isinstance(fleet, str):
            from reserver.importers.sources import placement_api  # keystoneauth is slow to import.

            fleet = placement_api.read_whole(placement_api.Service(fleet).negotiated())
        # A worker of release 0.1.0 does not know these arguments.
        flags = {"external": external, "overwrite": overwrite} if external or overwrite else {}
        kind = ImportedExternal if external else Imported
        return self.call(kind, "fleet_import", fleet=fleet, dry_run=dry_run, token=token(), **flags)

    def export_to_placement(self, url: str) -> Exported:
        """The caller's process talks to Placement, so its token never crosses the bus."""
        from reserver.importers import to_placement
        from reserver.model.specs.placement_state import parse_state

        def confirm(digest: str, url: str, read_at: int) -> None:
            self.call(type(None), "fleet_exported", digest=digest, url=url, read_at=read_at)

        ours = parse_state(self.call(dict[str, Any], "fleet_export", external=True))
        return to_placement.export(ours, url, confirm)

    def _answered(self, instance: Instance) -> Instance:
        while instance.waiting and not instance.waiting.stuck:
            time.sleep(_SHOW_SECONDS)
            instance = self.call(Instance, "instance_show", id=instance.id)
        return instance

    def _submit(self, requests: list[Any]) -> list[str]:
        if not requests:
            return []
        return self.call(list[str], "submit", requests=requests, token=token())

    def _outcomes(self, ids: list[str]) -> list[str]:
        states: dict[str, str] = {}
        while waiting := [each for each in ids if each not in states]:
            states |= self.call(dict[str, str], "wait_many", ids=waiting, wait=_POLL_SECONDS)
        return [states[each] for each in ids]

    def _check_all(self, requests: list[Any]) -> None:
        for start in range(0, len(requests), limits.BATCH):
            chunk = requests[start : start + limits.BATCH]
            self.call(type(None), "check", requests=chunk, first=start + 1)
        # The worker sees one chunk at a time, so requests that share a key are compared here.
        keys = collections.Counter(raw.get("key") for raw in requests)
        seen: dict[tuple[str, str], Request] = {}
        for number, raw in enumerate(requests, 1):
            if (key := raw.get("key")) and keys[key] > 1:
                request = parse_request(raw, f"request {number}")
                if seen.setdefault((request.project, key), request) != request:
                    raise BadInput(f"request {number}.key: {key!r} names an earlier request")


def token() -> str:
    """Make the id of one call, so that sending the call again after a timeout repeats nothing."""
    return uuid.uuid4().hex


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())
