"""Every query. All that one Reader returns is from the same moment."""

import collections
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from reserver.errors import NotFound
from reserver.ledger import codec, schema
from reserver.ledger.queries.rows import ALL, PAGE, R
from reserver.ledger.queries.time import TimeQueries
from reserver.model.backends import EXTERNAL
from reserver.model.kinds import KINDS
from reserver.model.specs.host import SHARES, Provider
from reserver.model.storage import charges
from reserver.model.storage.records import (
    AgentRecord,
    ChunkRecord,
    ClaimRecord,
    GroupRecord,
    HostRecord,
    InstanceRecord,
    NotificationRecord,
    ProviderRecord,
    ReservationRecord,
)
from reserver.model.storage.unit_of_work import UnitOfWork

_r, _i, _c, _h = schema.reservations.c, schema.instances.c, schema.claims.c, schema.hosts.c
_UUIDS = sa.select(_h.uuid, _h.id)
_ROUTES = sa.select(
    *(_h.id, _h.tree, _h.cell, _h.agent, _h.epoch, _h.version, _h.fenced, _h.disabled, _h.backend),
    *(_h.conflict_until, _h.location),
    sa.func.coalesce(schema.agents.c.seen_at, sa.literal_column("0")),
).outerjoin_from(schema.hosts, schema.agents, schema.agents.c.id == _h.agent)
_REVS_AND_SUM = sa.select(
    sa.func.json_object_agg(_h.id, _h.rev).filter(_h.touched_at >= sa.bindparam("since")),
    sa.func.sum(_h.rev),
)
_FORMER_NAMES = sa.select(_h.former_name, _h.id)
_RENAMED = _FORMER_NAMES.where(_h.agent.is_(None))
_p, _given = schema.providers.c, schema.providers.alias("given")
_PROVIDERS_BESIDE = ALL[ProviderRecord].join(_given, _given.c.host == _p.host)
_UNGROUPED_CONSUMERS = sa.select(_i.id).where(
    _i.consumer.is_not(None), ~_i.spec.contains('"group":')
)
_USED = sa.select(schema.counters.c.name, schema.counters.c.used).where(
    schema.counters.c.scope == sa.bindparam("scope"), schema.counters.c.used != 0
)
_KEYS = sa.select(_r.project, _r.key, _r.id)
_AUTHORS = sa.select(_r.id, _r.serial, _r.owner, _r.history)
_QUEUED = (
    sa.select(-_r.priority, _r.serial, _r.id, _r.rev)
    .where(_r.due_at.is_not(None), _r.state == "pending", _r.owner.is_(None))
    .where(sa.or_(*(_r.kind == name for name, kind in KINDS.items() if kind.may_queue)))
    .limit(sa.bindparam("most"))
)
_CHUNK_IDS = sa.select(schema.chunks.c.id)
_LIVE_CLAIMS = ALL[ClaimRecord].where((_c.state != "dropped") | _c.drop_undelivered)


def _concerned(where: sa.ColumnElement[bool]) -> sa.Select[Any]:
    """The reservations that made, or wait for, such claims."""
    both = (sa.select(id).where(where) for id in (_c.reservation_id, _c.awaited_by))
    return sa.select(sa.union(*both).subquery())


def _of_external_hosts(column: sa.Column[Any], mentioning: str | None) -> sa.Select[Any]:
    query = sa.select(column).where(_h.backend == EXTERNAL)
    if mentioning:
        return query.where(_h.tree.contains(codec.text(mentioning), autoescape=True))
    return query


class Reader(TimeQueries):
    def units(self, ids: Iterable[str]) -> dict[str, UnitOfWork]:
        """Reservations, each with its instances and all their claims."""
        found = self.records(ReservationRecord, ids)
        build = self._builder({id for each in found.values() for id in each.members})
        return {id: build(each.members, each) for id, each in found.items()}

    def instance_units(self, ids: Collection[str]) -> dict[str, UnitOfWork]:
        build = self._builder(ids)
        return {id: unit for id in ids if (unit := build([id])).instances}

    def unit_of(self, instance_ids: Collection[str]) -> UnitOfWork:
        return self._builder(instance_ids)(instance_ids)

    def by_keys(self, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], str]:
        """Reservation ids by project and key."""
        rows = self._where(_KEYS, _r.key, {key for _, key in keys})
        return {(project, key): id for project, key, id in rows}

    def authors(self, reservation_ids: Iterable[str]) -> dict[str, tuple[int, str | None, str]]:
        """Each one's serial, owner and history, which tell one worker's insert from another's."""
        rows = self._where(_AUTHORS, _r.id, reservation_ids)
        return {id: (serial, owner, history) for id, serial, owner, history in rows}

    def claims_of(self, instance_ids: Iterable[str]) -> list[ClaimRecord]:
        rows = self._where(ALL[ClaimRecord], _c.instance_id, instance_ids)
        return sorted(codec.decode(ClaimRecord, rows), key=lambda claim: claim.number)

    def live_claims(self, hosts: Iterable[str]) -> list[ClaimRecord]:
        """Those that are not dropped, or whose hosts have not been told so."""
        return codec.decode(ClaimRecord, self._where(_LIVE_CLAIMS, _c.host, hosts))

    def claims_on_pool(self, pool: str) -> list[ClaimRecord]:
        """The hosts' claims that draw on it. This reads every claim that is not dropped."""
        naming = _c.allocations.contains(f"{codec.text(pool)}:", autoescape=True)
        rows = self._connection.execute(ALL[ClaimRecord].where(_c.state != "dropped", naming))
        found = codec.decode(ClaimRecord, rows)
        return [each for each in found if pool in each.allocations and each.host != pool]

    def pools(self) -> list[HostRecord]:
        naming = ALL[HostRecord].where(_h.tree.contains(SHARES, autoescape=True))
        found = codec.decode(HostRecord, self._connection.execute(naming.order_by(_h.id)))
        return [each for each in found if each.is_pool]

    def used_counters(self, scope: str, names: Iterable[str]) -> dict[str, int]:
        """The use of those of them that have any."""
        return dict(self._where(_USED, schema.counters.c.name, names, scope=scope))

    def agents(self) -> dict[str, AgentRecord]:
        rows = self._connection.execute(ALL[AgentRecord])
        return {each.id: each for each in codec.decode(AgentRecord, rows)}

    def has_agent_but(self, names: list[str]) -> bool:
        id = schema.agents.c.id
        return bool(self._ids(sa.select(id).where(id.not_in(names)).limit(1)))

    def current_names(self, former_names: Iterable[str]) -> dict[str, str]:
        return dict(self._where(_FORMER_NAMES, _h.former_name, former_names))

    def renamed_hosts(self, former_names: Iterable[str]) -> dict[str, str]:
        """As `current_names`, but only of the hosts that no agent has registered since."""
        return dict(self._where(_RENAMED, _h.former_name, former_names))

    def instances_ever_on(self, host: str) -> list[str]:
        return self._ids(sa.select(_c.instance_id).where(_c.host == host).distinct())

    def unended_reservations(self) -> list[ReservationRecord]:
        query = ALL[ReservationRecord].where(_r.due_at.is_not(None))
        return codec.decode(ReservationRecord, self._connection.execute(query))

    def host_revs(self, since: int | None = None) -> dict[str, int]:
        query = sa.select(_h.id, _h.rev)
        if since is not None:
            query = query.where(_h.touched_at >= since)
        return dict(self._connection.execute(query).all())

    def host_rev_sum(self) -> int:
        return int(self._connection.execute(sa.select(sa.func.sum(_h.rev))).scalar() or 0)

    def host_revs_and_sum(self, since: int | None) -> tuple[dict[str, int], int]:
        """Each of the two reads the whole table, so PostgreSQL is asked for both in one pass."""
        if since is None or self._connection.dialect.name != "postgresql":
            return self.host_revs(since), self.host_rev_sum()
        revs, total = self._connection.execute(_REVS_AND_SUM, {"since": since}).one()
        return revs or {}, int(total or 0)

    def hosts_by_uuid(self, uuids: Iterable[str]) -> dict[str, str]:
        return {uuid: id for uuid, id in self._where(_UUIDS, _h.uuid, uuids)}  # noqa: C416

    def hosts_after(self, name: str | None, limit: int, **places: str | None) -> list[HostRecord]:
        """`places` may name the cell, zone or rack that they must be in."""
        there = (_h[kind] == place for kind, place in places.items() if place is not None)
        return self._page(HostRecord, _h.id > (name or ""), *there, limit=limit)

    def providers_beside(self, uuids: Iterable[str]) -> list[ProviderRecord]:
        """These providers, and all the others of their hosts."""
        found = codec.decode(ProviderRecord, self._where(_PROVIDERS_BESIDE, _given.c.id, uuids))
        return list({each.id: each for each in found}.values())

    def providers_of(self, hosts: Iterable[str]) -> list[ProviderRecord]:
        return codec.decode(ProviderRecord, self._where(ALL[ProviderRecord], _p.host, hosts))

    def provider_named(self, name: str) -> str | None:
        return next(iter(self._ids(sa.select(_p.id).where(_p.name == name))), None)

    def external_hosts(self, mentioning: str | None = None) -> list[str]:
        """Their names. With `mentioning`, at least those whose trees have that trait or class."""
        return self._ids(_of_external_hosts(_h.id, mentioning))

    def has_own_hosts(self) -> bool:
        return bool(self._ids(sa.select(_h.id).where(_h.backend != EXTERNAL).limit(1)))

    def count_consumers(self, since: int) -> dict[str, int]:
        """The live servers and migrations, and the servers and failed requests since that time."""
        live = (_i.consumer.is_not(None), _i.state != "released")
        moves = _i.consumer.contains('"server":')
        failed = (_r.quiet_since >= since, _r.kind == "allocation", _r.state == "reverted")
        conditions = {
            "servers": (*live, ~moves),
            "migrations": (*live, moves),
            "new_servers": (_i.serial >= since * 1000, _i.consumer.is_not(None), ~moves),
            "failed_requests": failed,
        }
        return {
            name: self._connection.execute(sa.select(sa.func.count()).where(*each)).scalar_one()
            for name, each in conditions.items()
        }

    def has_consumers(self, project: str) -> bool:
        theirs = (_i.project == project, _i.consumer.is_not(None))
        return bool(self._ids(sa.select(_i.id).where(*theirs).limit(1)))

    def external_trees(self, mentioning: str | None = None) -> list[Provider]:
        """Each different one."""
        return list(map(codec.tree, set(self._ids(_of_external_hosts(_h.tree, mentioning)))))

    def live_consumers(self, project: str) -> list[InstanceRecord]:
        live = (_i.project == project, _i.consumer.is_not(None), _i.state != "released")
        rows = self._connection.execute(ALL[InstanceRecord].where(*live))
        return codec.decode(InstanceRecord, rows)

    def ungrouped_consumers(self, ids: Iterable[str]) -> list[str]:
        return [id for (id,) in self._where(_UNGROUPED_CONSUMERS, _i.id, ids)]

    def host_racks(self) -> dict[str, str]:
        query = sa.select(_h.id, _h.rack).where(_h.rack.is_not(None))
        return {id: rack for id, rack in self._connection.execute(query)}  # noqa: C416

    def due_reservations(self, now: int, limit: int) -> list[str]:
        return self.due(ReservationRecord, now, limit)

    def reservations_of_request(self, request_id: str) -> list[ReservationRecord]:
        """Oldest first. Of very many, it gives only the last."""
        query = ALL[ReservationRecord].where(_r.request_id == request_id)
        rows = self._connection.execute(query.order_by(_r.serial.desc()).limit(PAGE))
        return codec.decode(ReservationRecord, rows)[::-1]

    def queued(self, limit: int) -> list[tuple[str, int]]:
        """The id and `rev` of those that wait for room, by priority and then by age."""
        # Sorted here: the database would walk the whole table in that order to find these few.
        rows = sorted(map(tuple, self._connection.execute(_QUEUED, {"most": limit}).all()))
        return [(id, rev) for *_, id, rev in rows]

    def quiet_reservations(self, since: int, limit: int) -> list[str]:
        quiet = sa.select(_r.id).where(_r.quiet_since <= since).order_by(_r.quiet_since)
        return self._ids(quiet.limit(limit))

    def empty_groups(self, since: int, limit: int) -> list[GroupRecord]:
        """Those with no member, which none has joined since then."""
        g, c = schema.groups.c, schema.counters.c
        members = sa.exists().where(c.scope == sa.literal(charges.GROUP) + g.id, c.used != 0)
        booked = sa.exists().where(schema.intervals.c.scope == sa.literal(charges.GROUP) + g.id)
        return self._page(GroupRecord, g.touched_at <= since, ~members, ~booked, limit=limit)

    def orphaned_claims(self) -> list[ClaimRecord]:
        orphaned = ~sa.exists().where(_i.id == _c.instance_id)
        return codec.decode(ClaimRecord, self._connection.execute(_LIVE_CLAIMS.where(orphaned)))

    def hosts_with_due_claims(self) -> list[str]:
        return self._ids(sa.select(_c.host).where(_c.due_at.is_not(None)).distinct())

    def unreported_hosts(self) -> list[str]:
        return sorted(self._ids(sa.select(_h.id).where(_h.unreported)))

    def hosts_with_unknown_guests(self) -> list[HostRecord]:
        query = ALL[HostRecord].where(_h.unknown_guests != "[]").order_by(_h.id)
        return codec.decode(HostRecord, self._connection.execute(query))

    def due_notifications(self, now: int, limit: int) -> list[NotificationRecord]:
        c = schema.notifications.c
        query = ALL[NotificationRecord].where(c.due_at <= now).order_by(c.serial).limit(limit)
        return codec.decode(NotificationRecord, self._connection.execute(query))

    def chunks(self, ids: Iterable[str]) -> list[ChunkRecord]:
        """Those of them that are stored, without their text."""
        return [ChunkRecord(id=id) for (id,) in self._where(_CHUNK_IDS, schema.chunks.c.id, ids)]

    def expired_chunks(self, now: int, limit: int) -> list[ChunkRecord]:
        """These too come without their text."""
        expired = _CHUNK_IDS.where(schema.chunks.c.expires_at <= now).limit(limit)
        return [ChunkRecord(id=id) for id in self._ids(expired)]

    def count_notifications(self) -> int:
        query = sa.select(sa.func.count()).select_from(schema.notifications)
        return int(self._connection.execute(query).scalar_one())

    def count_states(self, ended_since: int | None = None) -> dict[str, int]:
        query = sa.select(_r.state, sa.func.count()).group_by(_r.state)
        if ended_since is not None:
            query = query.where(_r.quiet_since >= ended_since, _r.since >= ended_since)
        return {state: count for state, count in self._connection.execute(query)}  # noqa: C416

    def host_conditions(self) -> Iterable[Any]:
        """Rows of name, cell, backend, agent, fenced, disabled and the end of a conflict."""
        columns = (_h.id, _h.cell, _h.backend, _h.agent, _h.fenced, _h.disabled, _h.conflict_until)
        return self._connection.execute(sa.select(*columns))

    def use_by_cell(self, pools: Collection[str]) -> Iterator[Any]:
        """Rows of cell, backend, aggregates, counter name, use and ceiling, without the pools.

        The aggregates matter only if there are pools, and are otherwise left empty.
        """
        c = schema.counters.c
        keys = [_h.cell, _h.backend, c.name, *([_h.aggregates] if pools else [])]
        query = sa.select(sa.func.sum(c.used), sa.func.sum(c.ceiling), *keys).group_by(*keys)
        query = query.where(c.scope == sa.literal(charges.HOST) + _h.id, _h.id.not_in(pools))
        for used, ceiling, cell, backend, name, *rest in self._connection.execute(query):
            aggregates = tuple(json.loads(rest[0])) if rest else ()
            yield cell, backend, aggregates, name, int(used), int(ceiling)

    def due_instances(self, now: int, limit: int) -> list[str]:
        """Instances with an order to send again."""
        return self.due(ClaimRecord, now, limit)

    def reservation_ids(
        self,
        after: str | None,
        limit: int,
        *,
        unsettled: bool = False,
        state: str | None = None,
        host: str | None = None,
        cell: str | None = None,
        project: str | None = None,
    ) -> list[str]:
        query = self._oldest_first(schema.reservations, after, limit, project)
        if state:
            query = query.where(_r.state == state)
        if host:
            query = query.where(_r.id.in_(_concerned(_c.host == host)))
        if cell:
            in_cell = _c.host.in_(sa.select(_h.id).where(_h.cell == cell))
            query = query.where(_r.id.in_(_concerned(in_cell)))
        if unsettled:
            unended = sa.select(_r.id).where(_r.due_at.is_not(None))
            unanswered = sa.select(_c.awaited_by).where(_c.due_at.is_not(None))
            both = sa.union(unended, unanswered).subquery()
            query = query.where(_r.id.in_(sa.select(both)))
        return self._ids(query)

    def live_instance_ids(
        self,
        after: str | None,
        limit: int,
        host: str | None,
        project: str | None,
        state: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> list[str]:
        """With `tags`, a few may be among them whose requests only look as if they match."""
        query = self._oldest_first(schema.instances, after, limit, project)
        for key, value in (tags or {}).items():
            pair = f"{codec.text(key)}:{codec.text(value)}"
            query = query.where(_i.spec.contains(pair, autoescape=True))
        if host:
            there = (_c.host == host, _c.state.not_in(("dropping", "dropped")))
            ids = sa.select(_c.instance_id).where(*there)
            query = query.where(_i.id.in_(ids) | _i.id.in_([i.id for i in self.evicted_from(host)]))
        live = _i.state.not_in(("failed", "released"))
        return self._ids(query.where(_i.state == state if state else live))

    def named(self, kind: type[R], text: str, project: str | None) -> list[R]:
        """Reservations with this key, or instances with this name: the newest few."""
        c = schema.TABLES[kind].c
        query = ALL[kind].where((c.key if kind is ReservationRecord else c.name) == text)
        if project:
            query = query.where(c.project == project)
        ended = c.state.in_(("released", "reverted"))
        query = query.order_by(ended, c.serial.desc()).limit(20)
        return codec.decode(kind, self._connection.execute(query))

    def unplaced_named(self, name: str, project: str | None) -> list[ReservationRecord]:
        """Boots that asked for this name and have no instance, being queued or rejected."""
        asked = _r.request.contains(f'"name":{codec.text(name)}', autoescape=True)
        query = ALL[ReservationRecord].where(_r.members == "[]", asked)
        if project:
            query = query.where(_r.project == project)
        query = query.order_by(_r.state != "pending", _r.serial.desc()).limit(20)
        found = codec.decode(ReservationRecord, self._connection.execute(query))
        return [each for each in found if each.request.name == name]  # and not just its group

    def prefixed(self, kind: type[R], prefix: str, project: str | None) -> list[R]:
        c = schema.TABLES[kind].c
        # The range lets an index serve, whatever the collation.
        template = "00000000-0000-0000-0000-000000000000"[len(prefix) :]
        between = c.id.between(prefix + template, prefix + template.replace("0", "f"))
        scope = [c.project == project] if project else []
        return self._page(kind, between, c.id.startswith(prefix), *scope, limit=5)

    def _oldest_first(
        self, table: sa.Table, after: str | None, limit: int, project: str | None
    ) -> sa.Select[Any]:
        c = table.c
        query = sa.select(c.id).order_by(c.serial, c.id).limit(limit)
        if project:
            query = query.where(c.project == project)
        if after:
            marker = query.with_only_columns(c.serial).where(c.id == after)
            at = self._connection.execute(marker).scalar()
            if at is None:
                raise NotFound(f"after: {after!r} is not in the ledger; name an earlier row")
            query = query.where(c.serial >= at, (c.serial > at) | (c.id > after))
        return query

    def _builder(self, instance_ids: Collection[str]) -> Any:
        instances = self.records(InstanceRecord, instance_ids)
        claims = collections.defaultdict(list)
        for claim in self.claims_of(instances):
            claims[claim.instance_id].append(claim)
        hosts = {claim.host for each in claims.values() for claim in each}
        routes = codec.routes(self._where(_ROUTES, _h.id, hosts))

        def build(ids: Collection[str], reservation: ReservationRecord | None = None) -> UnitOfWork:
            # Copies, since two reservations may share an instance.
            own = [claim.__copy__() for id in ids for claim in claims[id]]
            return UnitOfWork(
                reservation,
                [instances[id].__copy__() for id in ids if id in instances],
                own,
                {claim.host: routes[claim.host] for claim in own if claim.host in routes},
            )

        return build
