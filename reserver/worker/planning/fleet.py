"""A batch of selections as the planner sees it. A move is its instance's id.

A limit is a provider's path and a class, or else a `_GroupLimit`.
"""

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from reserver.model.query import MovingInstance, Placement, PlacementQuery, Rejection
from reserver.model.specs.host import Allocations, own_and_pooled, root_of
from reserver.model.specs.request import Group, Request, Resources
from reserver.model.specs.term import PERMANENT
from reserver.model.storage import charges
from reserver.model.storage.records import MovePlan
from reserver.scheduler.planning.layouts import Layouts
from reserver.scheduler.planning.problem import Amounts, Job, Option, Step
from reserver.scheduler.state.request_shape import shape_key
from reserver.worker.scheduling import destinations
from reserver.worker.scheduling.selection_batch import SelectionBatch

_COST_OF_A_BREACH = 1000


class _GroupLimit(NamedTuple):
    project: str
    rule: Group
    domain: str


class BatchFleet:
    """An option that `place` gives has a `MovePlan` as its value."""

    def __init__(self, batch: SelectionBatch) -> None:
        self.batch, self.queries = batch, dict[str, PlacementQuery]()
        self.is_exact, self.may_ignore_groups = True, False
        self.keeps_soft_policies = False  # Otherwise they yield to a move that has no other host.
        self._whole_groups: set[str] = set()  # the affinity groups' members that move as one
        self._layouts: dict[str, Layouts] = {}
        self._counted: list[tuple[dict[str, int], str, int]] = []

    def add(
        self, instances: Sequence[MovingInstance], within: Request, exclude: Mapping[str, str]
    ) -> list[Job]:
        """Give their jobs: groups first, then those with the fewest hosts, then the largest."""
        self.batch.read_groups(each.spec for each in instances)
        self.queries |= {e.id: PlacementQuery.for_move([e], within, exclude) for e in instances}
        ease = self._ease([each.id for each in instances])
        jobs: list[Job] = []
        together: dict[str, list[str]] = collections.defaultdict(list)
        for id in sorted(ease, key=ease.__getitem__):
            request = self.queries[id].request
            if request.group and request.group.policy == "affinity":
                together[charges.group_id(request)].append(id)
            else:
                jobs.append((id,))
        for members in map(tuple, together.values()):
            # If some members stay, so does the group's domain, and the rest can go one by one.
            if destinations.staying(self._joined(members), self.batch):
                self._whole_groups.difference_update(members)
                jobs += zip(members)
            else:
                self._whole_groups.update(members)
                jobs.append(members)
        return sorted(jobs, key=lambda job: (-len(job), ease[job[0]]))

    def add_unasked(
        self, instances: Sequence[MovingInstance], exclude: Mapping[str, str] = {}
    ) -> list[Job]:
        """These stay off the hosts that have maintenance ahead, or they would move again."""
        windows = dict.fromkeys(self.batch.timelines.maintained, "has maintenance ahead")
        self.is_exact &= not windows
        return self.add(instances, Request(), {**windows, **exclude})

    def instance(self, move: str) -> MovingInstance:
        return self.queries[move].moving[0]

    def why_not(self, moves: Job) -> str:
        mark = self.mark()
        found = destinations.place(self._joined(moves), self.batch)
        self.undo(mark)
        return found.reason if isinstance(found, Rejection) else "It has no place in the plan."

    def nearest_to_fitting(self, move: str) -> list[str]:
        with destinations.apart_from_its_group(self.queries[move], self.batch) as query:
            return self.batch.scheduler.nearest_to_fitting(query)

    def place(self, moves: Job, planned: Sequence[Option] = ()) -> Sequence[Option] | None:
        for ignores_group in (False, True) if self.may_ignore_groups else (False,):
            plans = [MovePlan(o.host, _allocations(o.takes), True, ignores_group) for o in planned]
            plans = plans or [MovePlan(ignores_group=ignores_group)] * len(moves)
            mark, placed = self.mark(), destinations.fit(self._joined(moves, plans), self.batch)
            options = [
                self._placed(*each, ignores_group) for each in zip(moves, placed, strict=False)
            ]
            pairs = zip(planned, options, strict=False)
            is_as_planned = all(_allocations(a.takes) == _allocations(b.takes) for a, b in pairs)
            is_worse = self.keeps_soft_policies and any(map(self._is_worse, moves, options))
            if options and is_as_planned and not is_worse:
                for move, option in zip(moves, options, strict=True):
                    self._count(move, option.host, +1)
                return options
            self.undo(mark)
        return None

    def finish(self, step: Step) -> None:
        for move, option in zip(*step, strict=True):
            if source := self.source(move):
                self.batch.charge(source, _allocations(option.frees), -1)
            self._count(move, option.host, -1)

    def mark(self) -> tuple[int, int]:
        return self.batch.mark(), len(self._counted)

    def undo(self, mark: tuple[int, int]) -> None:
        self.batch.undo(mark[0])
        self._layouts.clear()
        while len(self._counted) > mark[1]:
            counts, key, amount = self._counted.pop()
            _add(counts, key, -amount)

    def room(self, limit: Hashable) -> int:
        if isinstance(limit, _GroupLimit):
            query = PlacementQuery(Request(project=limit.project, group=limit.rule), term=PERMANENT)
            return (limit.rule.ceiling or 0) - self.batch.members(query).get(limit.domain, 0)
        assert isinstance(limit, tuple)
        (path, resource), snapshot = limit, self.batch.snapshot
        if (row := snapshot.rows.get(host := root_of(path))) is None:
            return snapshot.pools.free(path, resource)
        return snapshot.free(row)[snapshot.topology_of(row).slots[path[len(host) :], resource]]

    def source(self, move: str) -> str | None:
        """None if no other move could have its room, as when that is booked from its end on."""
        instance, batch = self.instance(move), self.batch
        host, exclude = instance.host, self.queries[move].exclude
        is_open = batch.snapshot.status_of(host) == "up" and host not in exclude
        is_promised = instance.term != PERMANENT and host in batch.timelines.promised
        return host if is_open and not (instance.slot or is_promised) else None

    def frees(self, move: str) -> Amounts:
        instance, found = self.instance(move), dict[Hashable, int]()
        if self.source(move):
            found |= _amounts(own_and_pooled(instance.host, instance.allocations)[0])
        if (rule := instance.spec.group) and rule.ceiling and instance.domain is not None:
            found[_GroupLimit(instance.spec.project, rule, instance.domain)] = 1
        return found

    def hosts(self, move: str) -> Sequence[str]:
        return self._layouts_of(move).hosts

    def options(self, move: str, host: str, freed: Amounts) -> Iterator[Option]:
        layouts = self._layouts_of(move)
        found = list(layouts.options(host, freed))
        self.is_exact &= layouts.is_complete
        if not found:
            return
        terms, (is_allowed, domain) = self._terms(move, host), self._under_affinity(move, host)
        is_allowed &= all(self.room(k) + freed.get(k, 0) >= n for k, n in terms.takes.items())
        for each in found:
            each = each._replace(frees=terms.frees)
            if is_allowed:
                yield each._replace(takes={**each.takes, **terms.takes}, domain=domain)
            if self.may_ignore_groups and (terms.takes or domain is not None or not is_allowed):
                yield each._replace(cost=each.cost + _COST_OF_A_BREACH)

    def _ease(self, moves: list[str]) -> dict[str, tuple[int, float]]:
        largest: Resources = {}
        for move in moves:
            for resource, amount in self.instance(move).spec.size().items():
                largest[resource] = max(amount, largest.get(resource, 0))
        known: dict[Hashable, tuple[int, float]] = {}
        found = {}
        for move in moves:
            instance = self.instance(move)
            if (key := kind_of(instance)) not in known:
                spec = replace(instance.spec, host=None, group=None)
                query = PlacementQuery(
                    spec, exclude=self.queries[move].exclude, pools=instance.pools
                )
                hosts = self.batch.scheduler.candidates(query) if len(moves) > 1 else 0
                known[key] = hosts, -sum(n / largest[each] for each, n in spec.size().items())
            found[move] = known[key]
        return found

    def _joined(self, moves: Job, plans: Iterable[MovePlan] = ()) -> PlacementQuery:
        moving = list(map(self.instance, moves))
        if plans:
            moving = [replace(each, plan=plan) for each, plan in zip(moving, plans, strict=True)]
        return replace(self.queries[moves[0]], moving=moving)

    def _layouts_of(self, move: str) -> Layouts:
        if move not in self._layouts:
            instance = self.instance(move)
            # The search counts room as work with no end has it, and other work may have more.
            self.is_exact &= instance.term == PERMANENT or not self.batch.timelines.promised
            with destinations.apart_from_its_group(self.queries[move], self.batch) as query:
                self._layouts[move] = Layouts(self.batch.scheduler, query)
        return self._layouts[move]

    def _placed(self, move: str, placement: Placement, ignores_group: bool) -> Option:
        host, terms = placement.host, self._terms(move, placement.host)
        kept = {(pool, resource) for resource, pool in self.instance(move).pools.items()}
        takes = {k: n for k, n in _amounts(placement.allocations).items() if k not in kept}
        plan = MovePlan(host, placement.allocations, ignores_group=ignores_group)
        return terms._replace(takes={**takes, **terms.takes}, value=plan)

    def _terms(self, move: str, host: str) -> Option:
        """What it frees on the way to this host, and what it takes of its group's places."""
        instance, frees = self.instance(move), dict(self.frees(move))
        if not ((rule := instance.spec.group) and rule.ceiling):
            return Option(host, {}, frees)
        domain = self.batch.snapshot.host(host).domain(rule.domain)
        limit = _GroupLimit(instance.spec.project, rule, domain)
        return Option(host, {limit: 0 if frees.pop(limit, None) else 1}, frees)

    def _under_affinity(self, move: str, host: str) -> tuple[bool, str | None]:
        """Whether it may go there, and the domain if its whole group must then go with it."""
        query = self.queries[move]
        if not ((rule := query.request.group) and rule.policy == "affinity"):
            return True, None
        domain, members = (
            self.batch.snapshot.host(host).domain(rule.domain),
            self.batch.members(query),
        )
        self.is_exact &= len(members) <= 1
        if move in self._whole_groups:
            return True, None if members.keys() == {domain} else domain
        return domain in destinations.staying(query, self.batch), None

    def _is_worse(self, move: str, option: Option) -> bool:
        """Whether it would have more of its group around it, or under affinity fewer."""
        if (rule := self.instance(move).spec.group) is None:
            return False
        for counts, old, new in self._tallies(move, option.host):
            here, there = counts.get(old or "", 1) - 1, counts.get(new, 0)  # other members
            if old != new and here != there:
                return rule.policy == ("soft-anti-affinity" if there > here else "soft-affinity")
        return False

    def _count(self, move: str, host: str, sign: int) -> None:
        """A member counts at both ends for as long as its move lasts."""
        for counts, old, new in self._tallies(move, host):
            if old != new and (key := new if sign > 0 else old) is not None:
                _add(counts, key, sign)
                self._counted.append((counts, key, sign))

    def _tallies(self, move: str, host: str) -> list[tuple[dict[str, int], str | None, str]]:
        """Its group's members by domain, and perhaps by host, each with its old and new key."""
        instance = self.instance(move)
        if not ((rule := instance.spec.group) and (group := self.batch.group(instance.spec))):
            return []
        domain = self.batch.snapshot.host(host).domain(rule.domain)
        tallies = [(group.members, instance.domain, domain)]
        if rule.spreads_by_host_too:
            tallies.append((group.by_host, instance.host, host))
        return tallies


def kind_of(instance: MovingInstance) -> Hashable:
    """Instances of one kind have the same hosts to choose from, apart from their groups."""
    spec = instance.spec
    return shape_key(spec), spec.cell, spec.zone, spec.aggregate, *instance.pools.items()


def _add(counts: dict[str, int], key: str, amount: int) -> None:
    counts[key] = counts.get(key, 0) + amount
    if not counts[key]:
        del counts[key]


def _amounts(allocations: Allocations) -> dict[Hashable, int]:
    return {(path, name): n for path, each in allocations.items() for name, n in each.items()}


def _allocations(amounts: Amounts) -> Allocations:
    found: Allocations = {}
    for limit, amount in amounts.items():
        if isinstance(limit, tuple) and not isinstance(limit, _GroupLimit):
            found.setdefault(limit[0], {})[limit[1]] = amount
    return found
