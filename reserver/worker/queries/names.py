"""Finds the reservation or instance that a caller's id, key, name or prefix stands for."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from reserver.errors import BadInput, NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model.kinds import KINDS
from reserver.model.specs.request import DEFAULT_PROJECT
from reserver.model.storage.records import ArchiveRecord, InstanceRecord, ReservationRecord
from reserver.model.text import list_names

# A mistyped word such as "db" or "cafe" would often be the start of somebody's id.
SHORTEST_PREFIX = 6

_UUID = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"
_MOST_LISTED = 10


class Scope(NamedTuple):
    project: str | None = None  # the only one to look in
    own: str = DEFAULT_PROJECT  # the caller's, which comes before all the others
    strict: bool = False  # what is found is to be changed


class Target(NamedTuple):
    reservation: ReservationRecord
    warnings: tuple[str, ...] = ()  # how that differs from what the caller named

    @property
    def id(self) -> str:
        return self.reservation.id


class _Match(NamedTuple):
    record: ReservationRecord | InstanceRecord
    by: Literal["id", "key", "name", "request"]  # "request" is the name that a boot asked for
    live: bool = True


# Orders the matches within one project. The lowest wins.
_Rank = Callable[[_Match], tuple[bool, ...]]


def reservation(reader: Reader, text: str, scope: Scope) -> Target:
    """An instance stands for the reservation that booted it."""
    found = _find(reader, text, scope, "reservation", _keys_first)
    if scope.strict and _is_novas(found):
        raise Refused(
            f"{text!r} only records what Nova did, and has no step to take or undo: use the "
            "`openstack server` commands, or free a leaked allocation with "
            "`reserver instance release`"
        )
    if isinstance(found, ReservationRecord):
        return Target(found)
    boot = reader.records(ReservationRecord, [found.reservation_id]).get(found.reservation_id)
    if boot is None:
        raise NotFound(f"the reservation that booted {found.name!r} is not in the ledger")
    warnings = []
    if scope.strict and len(gang := [i.name for i in _members(reader, boot) if i.live]) > 1:
        warnings.append(
            f"{found.name!r} was reserved with other instances, so this acts on the whole gang: "
            f"{list_names(gang)}"
        )
    if scope.strict and found.move:
        warnings.append(
            f"this acts on the boot of {found.name!r}; its move or resize is the reservation "
            f"{found.move.reservation}"
        )
    return Target(boot, tuple(warnings))


def instance_id(reader: Reader, text: str, scope: Scope) -> str:
    return instance(reader, text, scope).id


def instance(reader: Reader, text: str, scope: Scope) -> InstanceRecord:
    """A reservation stands for its instance, if it has only one."""
    found = _find(reader, text, scope, "instance", _instances_first)
    if isinstance(found, InstanceRecord):
        return found
    if not found.members:
        raise NotFound(f"the reservation {text!r} has no instance: see reserver show {found.id}")
    if len(found.members) > 1:
        members = sorted(_members(reader, found), key=lambda each: not each.live)
        listed = [f"{i.name!r} ({i.id}{'' if i.live else ', ' + i.state})" for i in members]
        raise BadInput(
            f"id: {text!r} names {len(members)} instances of project {found.project!r}, so name "
            f"the ones that you mean: {list_names(listed, _MOST_LISTED)}"
        )
    if not (members := _members(reader, found)):
        raise NotFound(f"{found.members[0]} is not in the ledger")
    return members[0]


def instances(reader: Reader, texts: list[str], scope: Scope) -> list[InstanceRecord]:
    """As `instance`, with one query for all that are whole ids."""
    by_id = reader.records(InstanceRecord, (each for each in texts if len(each) == len(_UUID)))
    by_id = {id: each for id, each in by_id.items() if scope.project in (None, each.project)}
    return [by_id.get(text) or instance(reader, text, scope) for text in texts]


def archived(reader: Reader, id: str, project: str | None) -> ArchiveRecord | None:
    old = reader.records(ArchiveRecord, [id]).get(id)
    return old if old and old.project and project in (None, old.project) else None


def _is_novas(record: ReservationRecord | InstanceRecord) -> bool:
    if isinstance(record, InstanceRecord):
        return record.consumer is not None
    return KINDS[record.kind].flow is None


def _keys_first(match: _Match) -> tuple[bool, ...]:
    return match.by != "key", not match.live, match.by != "name"


def _instances_first(match: _Match) -> tuple[bool, ...]:
    return match.by == "key", not match.live, match.by != "name"


def _find(
    reader: Reader, text: str, scope: Scope, what: str, rank: _Rank
) -> ReservationRecord | InstanceRecord:
    """Tries the text as a whole id, then as a key or name, then as the start of an id."""
    if len(text) == len(_UUID):
        record: ReservationRecord | InstanceRecord | None = reader.records(
            ReservationRecord, [text]
        ).get(text) or reader.records(InstanceRecord, [text]).get(text)
        if record and scope.project in (None, record.project):
            return record
        if archived(reader, text, scope.project):
            raise NotFound(f"reservation {text} has ended and is archived, so it can only be shown")
    matches = _best(_named(reader, text, scope.project or scope.own), rank)
    if not matches and not scope.project:
        matches = _best(_named(reader, text, None), rank)
    missing = f"no {what} has the id, key or name {text!r}"
    if not matches and re.sub("[0-9a-f]", "x", text) == _UUID[: len(text)] and "x" not in text:
        if scope.strict and len(text) < SHORTEST_PREFIX:
            raise NotFound(
                f"{missing}; to change something by a prefix of its id, give at least "
                f"{SHORTEST_PREFIX} characters"
            )
        matches = _prefixed(reader, text, scope.project)
    if not matches:
        raise NotFound(missing)
    if len(matches) > 1:
        records = sorted((each.record for each in matches), key=lambda r: (r.project, r.serial))
        listed = list_names([f"{r.id} (project {r.project!r})" for r in records], _MOST_LISTED)
        raise BadInput(f"id: {text!r} could mean {listed}")
    return matches[0].record


def _named(reader: Reader, text: str, project: str | None) -> list[_Match]:
    matches = [_Match(each, "key") for each in reader.named(ReservationRecord, text, project)]
    for instance in reader.named(InstanceRecord, text, project):
        matches.append(_Match(instance, "name", instance.state != "released"))
    # A gang's first member stays in the ledger for as long as its reservation does.
    firsts = reader.named(InstanceRecord, f"{text}-1", project)
    gangs = [each.reservation_id for each in firsts if each.spec.count > 1]
    for gang in reader.records(ReservationRecord, gangs).values():
        live = any(each.state != "released" for each in _members(reader, gang))
        matches.append(_Match(gang, "request", live))
    if not any(each.live for each in matches):  # no index serves this search
        unplaced = reader.unplaced_named(text, project)
        matches += (_Match(each, "request", each.state == "pending") for each in unplaced)
    return matches


def _best(matches: list[_Match], rank: _Rank) -> list[_Match]:
    """The best live matches of each project; or else the newest of those that have ended."""
    ranks: dict[str, tuple[bool, ...]] = {}
    for each in sorted(matches, key=rank):
        ranks.setdefault(each.record.project, rank(each))
    best = [each for each in matches if rank(each) == ranks[each.record.project]]
    return [each for each in best if each.live] or sorted(best, key=lambda m: m.record.serial)[-1:]


def _prefixed(reader: Reader, prefix: str, project: str | None) -> list[_Match]:
    found = [_Match(each, "id") for each in reader.prefixed(ReservationRecord, prefix, project)]
    return found + [_Match(each, "id") for each in reader.prefixed(InstanceRecord, prefix, project)]


def _members(reader: Reader, boot: ReservationRecord) -> list[InstanceRecord]:
    found = reader.records(InstanceRecord, boot.members)
    return [found[id] for id in boot.members if id in found]
