"""The queries about intervals, bookings, maintenance windows and what is due by the clock."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from reserver.ledger import codec, schema
from reserver.ledger.queries.rows import ALL, Rows
from reserver.model.storage import charges, timeline
from reserver.model.storage.records import (
    BookingRecord,
    ClaimRecord,
    Counter,
    Counters,
    InstanceRecord,
    IntervalRecord,
    Period,
    Record,
    WindowRecord,
)

W = TypeVar("W", bound=WindowRecord)

_v, _k, _h, _i = schema.intervals.c, schema.counters.c, schema.hosts.c, schema.instances.c
_periods = msgspec.json.Decoder(tuple[Period, ...]).decode


def _constant(value: str | int) -> sa.ColumnElement[str]:
    """As part of the statement's text, so that the database plans the statement only once."""
    return sa.literal_column(repr(value))


def _has_promises(scope: sa.ColumnElement[str]) -> sa.Exists:
    other = schema.intervals.alias("promise").c
    return sa.exists().where(other.scope == scope, other.kind != _constant(timeline.INSTANCE))


_PROMISED = ALL[IntervalRecord].where(_has_promises(_v.scope))
_default = schema.counters.alias("default_quota").c
_DEFAULT = sa.select(_default.ceiling).where(
    _default.scope == _constant(charges.DEFAULT_QUOTA), _default.name == _k.name
)
_IS_PROJECT = sa.func.substr(_k.scope, _constant(1), _constant(len(charges.PROJECT))) == _constant(
    charges.PROJECT
)
_CEILING = sa.case(
    (
        _IS_PROJECT & (_k.ceiling >= _constant(charges.UNLIMITED)),
        sa.func.coalesce(_DEFAULT.scalar_subquery(), _k.ceiling),
    ),
    else_=_k.ceiling,
)
_TO_CHECK = sa.select(_k.scope, _k.name, _k.used, _CEILING).where(
    _constant(charges.UNLIMITED) > _CEILING, (_k.used > _CEILING) | _has_promises(_k.scope)
)


@functools.cache
def _due(kind: type[Record]) -> sa.Select[Any]:
    c = schema.TABLES[kind].c
    query = sa.select(c.instance_id if kind is ClaimRecord else c.id)
    return (
        query.where(c.due_at <= sa.bindparam("now")).order_by(c.due_at).limit(sa.bindparam("most"))
    )


@functools.cache
def _on_lost_hosts(now_ms: sa.ColumnElement[int]) -> sa.Select[Any]:
    agents, b = schema.agents.c, schema.bookings.c
    silent = sa.exists().where(agents.id == _h.agent, agents.seen_at < sa.bindparam("since"))
    name = sa.func.substr(_v.scope, len(charges.HOST) + 1)
    is_open = ~_h.fenced, ~_h.disabled, _h.conflict_until <= now_ms
    up = sa.exists().where(_h.id == name, *is_open, ~silent)
    slots = _v.kind == timeline.SLOT, _v.scope.startswith(charges.HOST), ~up
    return sa.select(b.id).where(b.id == _v.owner, b.state != "degraded", *slots).distinct()


class TimeQueries(Rows):
    def intervals(
        self, scopes: Iterable[str], only_promised: bool = False
    ) -> dict[str, list[IntervalRecord]]:
        """By scope. With `only_promised`, a scope that has only instances' is left out."""
        query = _PROMISED if only_promised else ALL[IntervalRecord]
        found = collections.defaultdict(list)
        rows = codec.decode(IntervalRecord, self._where(query, _v.scope, scopes))
        for each in sorted(rows, key=lambda each: each.id):
            found[each.scope].append(each)
        return found

    def counters_to_check(self, scopes: Iterable[str]) -> Counters:
        """Those for which their own ceiling is not the whole guard: they are in a scope with
        promises, or over the default quota.
        """
        found: Counters = collections.defaultdict(dict)
        for scope, name, used, ceiling in self._where(_TO_CHECK, _k.scope, scopes):
            found[scope][name] = Counter(used, ceiling)
        return found

    def quotas(self, projects: Iterable[str]) -> Counters:
        """The projects' counters by scope, with the default as the ceiling of any that has none."""
        if not (scopes := [charges.PROJECT + each for each in projects]):
            return {}
        found = self.counters([*scopes, charges.DEFAULT_QUOTA])
        for name, default in found.pop(charges.DEFAULT_QUOTA, {}).items():
            for scope in scopes:
                own = found[scope].setdefault(name, Counter(0, charges.UNLIMITED))
                own.ceiling = own.ceiling if own.ceiling < charges.UNLIMITED else default.ceiling
        return found

    def due(self, kind: type[Record], now: int, limit: int) -> list[str]:
        """The ids whose `due_at` has come, earliest first. For a claim, its instance's."""
        rows = self._connection.execute(_due(kind), {"now": now, "most": limit})
        return list(dict.fromkeys(rows.scalars()))

    def bookings_on_lost_hosts(self, heard_since: int) -> list[str]:
        """Those that have a slot on a host that is not up, and are not yet marked as degraded."""
        query = _on_lost_hosts(self._now_ms)
        return sorted(self._connection.execute(query, {"since": heard_since}).scalars())

    def instances_in_booking(self, booking: str) -> list[str]:
        """Those that have a slot and are charged to the quota."""
        found = sa.select(_v.owner).where(_v.slot == booking, _v.kind == timeline.INSTANCE)
        return sorted(self._ids(found))

    def window_named(self, kind: type[W], name: str, project: str | None = None) -> list[W]:
        """Those that are not over come first, and then the newest."""
        c = schema.TABLES[kind].c
        where = [c.name == name, *([c.project == project] if project else [])]
        found = self._page(kind, *where)
        return sorted(found, key=lambda each: (each.live_name is None, -each.created_at))

    def live_windows(self, kind: type[W], live_names: Iterable[str]) -> dict[str, W]:
        rows = self._where(ALL[kind], schema.TABLES[kind].c.live_name, live_names)
        return {each.live_name or "": each for each in codec.decode(kind, rows)}

    def windows(self, kind: type[W], project: str | None = None) -> list[W]:
        """All of them, in the order of their starts."""
        c = schema.TABLES[kind].c
        query = ALL[kind].where(*([c.project == project] if project else []))
        rows = self._connection.execute(query.order_by(c.starts_at, c.name, c.id))
        return codec.decode(kind, rows)

    def windows_over_since(self, kind: type[W], since: int, limit: int) -> list[W]:
        c = schema.TABLES[kind].c
        return self._page(kind, c.due_at.is_(None), c.touched_at <= since, limit=limit)

    def count_bookings(self) -> dict[str, int]:
        """By their stored state."""
        c = schema.TABLES[BookingRecord].c
        rows = self._connection.execute(sa.select(c.state, sa.func.count()).group_by(c.state))
        return {state: count for state, count in rows}  # noqa: C416

    def usage(self, since: int, project: str | None) -> Iterator[tuple[str, tuple[Period, ...]]]:
        """Each instance's project and periods, but for those archived that had ended by then."""
        past = schema.past_usage.c
        for c, where in ((_i, _i.usage.is_not(None)), (past, past.ended_at > since)):
            query = sa.select(c.project, c.usage).where(where)
            rows = self._connection.execute(query.where(c.project == project) if project else query)
            yield from ((owner, _periods(text)) for owner, text in rows)

    def projects_with_counters(self) -> list[str]:
        scopes = sa.select(_k.scope).where(_k.scope.startswith(charges.PROJECT)).distinct()
        return sorted(each.removeprefix(charges.PROJECT) for each in self._ids(scopes))

    def dropping_claims(self, since: int) -> list[ClaimRecord]:
        c = schema.claims.c
        where = c.due_at.is_not(None), c.state == "dropping", c.since >= since
        return codec.decode(ClaimRecord, self._connection.execute(ALL[ClaimRecord].where(*where)))

    def evicted_from(self, host: str) -> list[InstanceRecord]:
        """The evicted instances whose disks are counted on this host or pool."""
        scope = charges.HOST + host
        there = _i.charges.contains(codec.text(scope), autoescape=True)
        found = self._page(InstanceRecord, _i.state == "evicted", there)
        return [each for each in found if scope in each.charges]
