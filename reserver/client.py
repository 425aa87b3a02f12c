"""The public Python API. Methods mirror the commands, and threads may share a client."""

from __future__ import annotations

import builtins
import datetime
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from reserver import conf
from reserver.model.messages.results import (
    Audit,
    Capacity,
    ChangedHost,
    Console,
    Explanation,
    Exported,
    Flavor,
    Host,
    Imported,
    ImportedExternal,
    Instance,
    Loss,
    Moves,
    Overview,
    Quota,
    Replayed,
    Reservation,
)
from reserver.model.messages.time_results import Booking, Calendar, Maintenance, Usage
from reserver.model.specs import window
from reserver.rpc import calls, channels

__all__ = [
    "Audit",
    "Booking",
    "Calendar",
    "Capacity",
    "ChangedHost",
    "Client",
    "Console",
    "Explanation",
    "Exported",
    "Flavor",
    "Host",
    "Imported",
    "ImportedExternal",
    "Instance",
    "Loss",
    "Maintenance",
    "Moves",
    "Overview",
    "Quota",
    "Replayed",
    "Reservation",
    "Usage",
]

_Names = str | Iterable[str] | None
# As text it is ISO 8601, `now` or `+TIME`. Without an offset, it is this machine's local time.
_When = str | datetime.datetime


class Client:
    """A connection to Reserver: over a message bus, or embedded in this process.

    `transport` is an oslo.messaging RPC transport, which stays the caller's to clean up.
    `context` is an oslo.context RequestContext, or its dict, to send with every call.

    Wherever a method takes an `id`, a reservation's key, the name of an instance or a gang, or a
    unique prefix will do. A method that changes something needs six characters of a prefix.
    `project` narrows the look-up.
    """

    def __init__(self, transport: Any, context: Any = None) -> None:
        self._calls = calls.Calls(channels.over(transport), context)
        self._call, self._pages = self._calls.call, self._calls.pages

    @classmethod
    def from_config(cls, *files: str | os.PathLike[str], context: Any = None) -> Self:
        """Read these files (by default the usual ones) and the OS_GROUP__OPTION variables."""
        return cls(channels.from_settings(conf.load(*files)), context)

    def close(self) -> None:
        self._calls.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def boot(self, request: Mapping[str, Any], *, wait: bool = True) -> Reservation:
        """Reserve, confirm and commit. A refusal is a reverted reservation, not an error."""
        return self._calls.call_and_wait("boot", wait, request=_plain(request), token=calls.token())

    def reserve(self, request: Mapping[str, Any], *, wait: bool = True) -> Reservation:
        """Hold room until `commit`, `cancel` or the deadline."""
        return self._calls.call_and_wait(
            "reserve", wait, request=_plain(request), token=calls.token()
        )

    def confirm(self, id: str, *, wait: bool = True, project: str | None = None) -> Reservation:
        """Have the hosts prepare the guests, without running them."""
        return self._calls.call_and_wait("confirm", wait, id=id, project=project)

    def commit(self, id: str, *, wait: bool = True, project: str | None = None) -> Reservation:
        """Confirm if needed, then start the guests. After the deadline, the result is reverted."""
        return self._calls.call_and_wait("commit", wait, id=id, project=project)

    def cancel(
        self, id: str, *, wait: bool = True, project: str | None = None, reason: str | None = None
    ) -> Reservation:
        """Give the hold up. If the commit came first, the result is still committed."""
        return self._calls.call_and_wait("cancel", wait, id=id, project=project, reason=reason)

    def retry(
        self, id: str, *, wait: bool = True, project: str | None = None, reason: str | None = None
    ) -> Reservation:
        """Take the next automatic step now."""
        return self._call(Reservation, "retry", id=id, wait=wait, project=project, reason=reason)

    def extend(self, id: str, ttl: float, *, project: str | None = None) -> Reservation:
        """Set the deadline to `ttl` seconds from now. An ended reservation is left unchanged."""
        return self._call(Reservation, "extend", id=id, ttl=ttl, project=project)

    def show(self, id: str, *, project: str | None = None, strict: bool = False) -> Reservation:
        """`strict` looks `id` up as a method that changes it would, with the same warnings."""
        return self._call(Reservation, "show", id=id, project=project, **_if_set(strict=strict))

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
        return self._calls.boot_many([_plain(each) for each in requests])

    def replay(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        progress: Callable[[int], None] | None = None,
    ) -> Replayed:
        """Boot any number of requests, placing them in order and going on past refusals.

        All are checked before the first is sent. `progress` is told how many have ended.
        """
        return self._calls.replay([_plain(each) for each in requests], progress)

    def explain(self, request: Mapping[str, Any], *, external: bool = False) -> Explanation:
        """Say whether the request fits now and, if not, why and what would. Nothing changes.

        With `external`, here and in `capacity`, the question is about Nova's hosts.
        """
        which = _if_set(external=external)
        return self._call(Explanation, "explain", request=_plain(request), **which)

    def capacity(
        self, request: Mapping[str, Any], *, by: str | None = None, external: bool = False
    ) -> Capacity:
        """Count how many more such instances fit, in total and by cell, zone or rack."""
        which = _if_set(external=external)
        return self._call(Capacity, "capacity", request=_plain(request), by=by, **which)

    def instance_list(
        self,
        *,
        host: str | None = None,
        project: str | None = None,
        tags: Mapping[str, str] | None = None,
        state: str | None = None,
    ) -> builtins.list[Instance]:
        """List the live instances, held ones included, or those in `state`. Each has all `tags`."""
        filters = _if_set(tags=_plain(tags), state=state)
        return self._pages(Instance, "instance_list", host=host, project=project, **filters)

    def instance_show(
        self, id: str, *, project: str | None = None, strict: bool = False
    ) -> Instance:
        """`strict` looks `id` up as a method that changes it would."""
        return self._call(
            Instance, "instance_show", id=id, project=project, **_if_set(strict=strict)
        )

    def instance_release(
        self,
        id: str | Iterable[str],
        *,
        wait: bool = True,
        project: str | None = None,
        erase: bool = False,
    ) -> Any:
        """Remove the guest and its disk. Its share of the host is freed when the host answers.

        An adopted disk is removed only with `erase`. Here and in the next four methods, the result
        is an `Instance` for one id, and a list of them for a list of up to 1,000.
        """
        return self._calls.on_instances(
            "instance_release", id, wait, project=project, **_if_set(erase=erase)
        )

    def instance_stop(
        self, id: str | Iterable[str], *, wait: bool = True, project: str | None = None
    ) -> Any:
        """Shut the guest down. It keeps its room. The result has `waiting` until that is done."""
        return self._calls.on_instances(
            "instance_stop", id, wait, project=project, token=calls.token()
        )

    def instance_start(
        self, id: str | Iterable[str], *, wait: bool = True, project: str | None = None
    ) -> Any:
        """Start a stopped guest, resume a paused one, or place an evicted instance again."""
        return self._calls.on_instances(
            "instance_start", id, wait, project=project, token=calls.token()
        )

    def instance_reboot(
        self, id: str | Iterable[str], *, wait: bool = True, project: str | None = None
    ) -> Any:
        """Shut the guest down, and start it again."""
        return self._calls.on_instances(
            "instance_reboot", id, wait, project=project, token=calls.token()
        )

    def instance_adopt(
        self, id: str | Iterable[str], *, wait: bool = True, project: str | None = None
    ) -> Any:
        """Take over a guest that is on its host already, and give it to `project`."""
        return self._calls.on_instances("instance_adopt", id, wait, project=project)

    def instance_extend(self, id: str, lifetime: float, *, project: str | None = None) -> Instance:
        """End the instance `lifetime` seconds from now, if its room is not promised to others."""
        return self._call(Instance, "instance_extend", id=id, lifetime=lifetime, project=project)

    def instance_log(self, id: str, *, project: str | None = None) -> Console:
        """Fetch the end of the guest's serial console from its host."""
        return self._call(Console, "instance_log", id=id, project=project)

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
        live: bool = False,
        shuffle: bool = False,
        ignore_group: bool = False,
    ) -> Moves:
        """Move instances to any other host, or into the given place. `plan` changes nothing.

        `progress` is told how many jobs have ended, and how many there are. With `live`, no running
        guest is stopped: one that cannot move so is listed under `failed`. With `shuffle`, others
        may move to make room. With `ignore_group`, a group's policy yields if one would be left.
        """
        to = {"host": host, "aggregate": aggregate, "zone": zone, "cell": cell}
        arguments = {"ids": _as_list(ids), "plan": plan, "project": project, **to}
        arguments |= _if_set(live=live, shuffle=shuffle, ignore_group=ignore_group)
        return self._calls.move("instance_move", arguments, wait, progress)

    def instance_resize(
        self,
        id: str,
        resources: Mapping[str, int] | None = None,
        *,
        wait: bool = True,
        project: str | None = None,
        flavor: str | None = None,
    ) -> Reservation:
        """Give an instance a new size: in place if it fits, or else elsewhere.

        A `flavor` replaces its whole size, and `resources` then replace those classes.
        """
        arguments = {"id": id, "resources": _plain(resources), "project": project}
        arguments |= _if_set(flavor=flavor)
        return self._calls.call_and_wait("instance_resize", wait, token=calls.token(), **arguments)

    def evacuate(
        self,
        hosts: str | Iterable[str],
        *,
        plan: bool = False,
        hold: bool = False,
        ttl: float | None = None,
        wait: bool = True,
        progress: Callable[[int, int], None] | None = None,
        live: bool = False,
        shuffle: bool = False,
        ignore_group: bool = False,
    ) -> Moves:
        """Disable the hosts and move all that they hold, as `instance_move` would.

        `plan` changes nothing. `hold` reserves every destination for `ttl` seconds and stops there.
        """
        arguments = {"hosts": _as_list(hosts), "plan": plan, "hold": hold, "ttl": ttl}
        arguments |= _if_set(live=live, shuffle=shuffle, ignore_group=ignore_group)
        return self._calls.move("evacuate", arguments, wait, progress)

    def rebalance(
        self,
        *,
        consolidate: bool = False,
        spread: bool = False,
        make_room: Mapping[str, Any] | None = None,
        max_moves: int | None = None,
        plan: bool = False,
        hold: bool = False,
        ttl: float | None = None,
        wait: bool = True,
        progress: Callable[[int, int], None] | None = None,
        live: bool = False,
    ) -> Moves:
        """Move instances to empty hosts, to even their loads, or to make room for a request.

        The other arguments are those of `evacuate`. If no room can be made, nothing moves, and
        `failed` has one row, with the request's name.
        """
        aim = {"consolidate": consolidate, "spread": spread, "make_room": _plain(make_room)}
        how = {"max_moves": max_moves, "plan": plan, "hold": hold, "ttl": ttl, "live": live}
        return self._calls.move("rebalance", aim | how, wait, progress)

    def resilience(self, *, by: str = "host") -> builtins.list[Loss]:
        """Say for each host, rack or zone which instances would have no room if it were lost."""
        return self._call(list[Loss], "resilience", by=by)

    def booking_create(
        self,
        name: str,
        request: Mapping[str, Any],
        *,
        start: _When,
        end: _When | None = None,
        duration: float | None = None,
    ) -> Booking:
        """Hold `count` slots of the request's size until `end`, or for `duration` seconds.

        `start` may be `earliest`. A refusal is a booking in the state `refused`, not an error.
        """
        times = _times(start=start, end=end) | {"duration": duration, "token": calls.token()}
        return self._call(Booking, "booking_create", name=name, request=_plain(request), **times)

    def booking_list(self, *, project: str | None = None) -> builtins.list[Booking]:
        """List the bookings by their starts. Those that are over stay until they are archived."""
        return self._call(list[Booking], "booking_list", project=project)

    def booking_show(self, name: str, *, project: str | None = None) -> Booking:
        return self._call(Booking, "booking_show", name=name, project=project)

    def booking_extend(self, name: str, *, end: _When, project: str | None = None) -> Booking:
        """Give it a later end, together with the instances that would have ended with it."""
        return self._call(Booking, "booking_extend", name=name, project=project, **_times(end=end))

    def booking_cancel(self, name: str, *, project: str | None = None) -> Booking:
        """Give up its slots, and evict the instances in them."""
        return self._call(Booking, "booking_cancel", name=name, project=project)

    def maintenance_create(
        self,
        name: str,
        hosts: _Names = None,
        *,
        start: _When,
        end: _When | None = None,
        duration: float | None = None,
        rack: str | None = None,
    ) -> Maintenance:
        """Keep these hosts, and those in the rack, free of bookings and guests for a window."""
        times = _times(start=start, end=end) | {"duration": duration, "token": calls.token()}
        where = {"hosts": _as_list(hosts or ()), "rack": rack}
        return self._call(Maintenance, "maintenance_create", name=name, **where, **times)

    def maintenance_list(self) -> builtins.list[Maintenance]:
        return self._call(list[Maintenance], "maintenance_list")

    def maintenance_cancel(self, name: str) -> Maintenance:
        """Return its hosts at once. Moves that have begun go on."""
        return self._call(Maintenance, "maintenance_cancel", name=name)

    def calendar(self, *, start: _When | None = None, end: _When | None = None) -> Calendar:
        """Give the bookings, maintenance and free room of a span, by default of the next week."""
        return self._call(Calendar, "calendar", **_times(start=start, end=end))

    def usage(
        self, *, start: _When | None = None, end: _When | None = None, project: str | None = None
    ) -> builtins.list[Usage]:
        """Give each project's hours by class within a span, by default within all time."""
        return self._call(list[Usage], "usage", project=project, **_times(start=start, end=end))

    def fleet_import(
        self,
        fleet: Mapping[str, Any] | str,
        *,
        dry_run: bool = False,
        external: bool = False,
        overwrite: bool = False,
    ) -> Imported:
        """Add or update the hosts of `fleet`, the content of a fleet file: all or none.

        With `external`, it is a Placement's URL or saved data, and gives an `ImportedExternal`.
        `overwrite` then discards what Nova has written to the ledger since the last import.
        """
        return self._calls.import_fleet(_plain(fleet), dry_run, external, overwrite)

    def fleet_export(self, *, to_placement: str | None = None) -> Any:
        """Give a fleet file's content, or fill the Placement at a URL and give an `Exported`."""
        if to_placement is not None:
            return self._calls.export_to_placement(to_placement)
        return self._call(dict[str, Any], "fleet_export", full=True)

    def host_list(
        self,
        *,
        status: str | None = None,
        cell: str | None = None,
        zone: str | None = None,
        rack: str | None = None,
    ) -> builtins.list[Host]:
        return self._pages(Host, "host_list", status=status, cell=cell, zone=zone, rack=rack)

    def host_show(self, name: str) -> Host:
        return self._call(Host, "host_show", name=name)

    def host_set(
        self,
        name: str | Iterable[str],
        *,
        add_traits: _Names = None,
        remove_traits: _Names = None,
        zone: str | None = None,
        rack: str | None = None,
        add_aggregates: _Names = None,
    ) -> Any:
        """Change only these things, on all the hosts or none.

        The result is a `ChangedHost` for one name, and a list of them for a list of names.
        """
        traits = {"add_traits": add_traits, "remove_traits": remove_traits}
        changes = {"zone": zone, "rack": rack, "add_aggregates": add_aggregates, **traits}
        return self._call_on_hosts(
            ChangedHost, "host_set", name=name, token=calls.token(), **changes
        )

    def host_enable(self, name: _Names = None, *, rack: _Names = None) -> Any:
        """Undo `host_disable`, which takes the same hosts and gives the same result."""
        return self._call_on_hosts(Host, "host_enable", name=name, rack=rack)

    def host_disable(
        self, name: _Names = None, *, reason: str | None = None, rack: _Names = None
    ) -> Any:
        """Place nothing new on these hosts and on those in these racks. Their instances stay.

        The result is a `Host` for one name, and a list of them for a list of names or a rack.
        """
        return self._call_on_hosts(Host, "host_disable", name=name, reason=reason, rack=rack)

    def host_fence(self, name: str) -> Host:
        """Declare that the host is off, so that its stops and drops count as carried out."""
        return self._call(Host, "host_fence", name=name)

    def host_unfence(self, name: str) -> Host:
        return self._call(Host, "host_unfence", name=name)

    def host_rename(self, name: str, new_name: str) -> Host:
        """Rename a host with all that it holds. Then restart its agent under the new name."""
        return self._call(Host, "host_rename", name=name, new_name=new_name)

    def host_delete(self, name: str) -> Host:
        """Remove an empty host, and return its last state."""
        return self._call(Host, "host_delete", name=name, token=calls.token())

    def quota_set(
        self,
        project: str | None = None,
        limits: Mapping[str, int | None] | None = None,
        *,
        default: bool = False,
    ) -> Quota:
        """Set the ceilings of these classes, or of INSTANCES. None or -1 lifts one.

        With `default`, they bind every project that has no limit of its own for that class.
        """
        which = _if_set(default=default)
        return self._call(Quota, "quota_set", project=project, limits=_plain(limits), **which)

    def quota_list(self) -> builtins.list[Quota]:
        """List the default, and each project that uses anything or has a limit of its own."""
        return self._call(list[Quota], "quota_list")

    def quota_show(self, project: str | None = None) -> Quota:
        return self._call(Quota, "quota_show", project=project)

    def flavor_import(self, flavors: Mapping[str, Any], *, dry_run: bool = False) -> Imported:
        """Add or update flavors: {"flavors": [{"name": ..., "resources": ...}, ...]}."""
        arguments = {"flavors": _plain(flavors), "dry_run": dry_run}
        return self._call(Imported, "flavor_import", token=calls.token(), **arguments)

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

    def _call_on_hosts(self, kind: Any, method: str, **arguments: Any) -> Any:
        """Any collection of names is sent as a list. The result is one host, or a list."""
        plain = {k: v if v is None or isinstance(v, str) else list(v) for k, v in arguments.items()}
        return self._call(kind | list[kind], method, **plain)


def _if_set(**arguments: Any) -> dict[str, Any]:
    """An older worker refuses an argument that it does not know."""
    return {name: value for name, value in arguments.items() if value}


def _times(**times: _When | None) -> dict[str, Any]:
    """A local time is sent with its offset, since the worker may be in another time zone."""
    texts = {k: v.isoformat() if isinstance(v, datetime.datetime) else v for k, v in times.items()}
    return {k: window.with_offset(v, k) if isinstance(v, str) else v for k, v in texts.items()}


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _plain(value: object) -> Any:
    return dict(value) if isinstance(value, Mapping) else value
