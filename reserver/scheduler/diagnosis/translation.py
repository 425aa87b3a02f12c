"""Puts a query of Placement's API into our terms: a request, and constraints on hosts.

Together they may ask for less than the query does, but never for more. So whatever rules a host out
for them rules it out for the query too.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from reserver.model.specs.host import NOVA_DISABLED
from reserver.model.specs.request import Part, Request
from reserver.scheduler.layouts.query import UNSUFFIXED, CandidateQuery, Condition, RequestGroup
from reserver.scheduler.layouts.trees import Form, Trees
from reserver.scheduler.search.constraints import Constraint

POOLS = "pools"  # the reason of the constraint that removes the rows which are not hosts


class Translation:
    def __init__(self, trees: Trees, query: CandidateQuery) -> None:
        self._trees, self._query = trees, query
        self._forms = {tree.form for tree in trees.by_row.values()}
        sharing = [(f.structure, at) for f in self._forms for at in f.structure.sharing]
        self._pool_classes = [structure.slots[at].keys() for structure, at in sharing]
        self._pool_traits = frozenset[str]().union(*(each.traits[at] for each, at in sharing))
        # By suffix: what only a host's own providers can serve, and what a pool may serve.
        self.own: dict[str, RequestGroup] = {}
        self.pooled: list[tuple[str, RequestGroup]] = []
        for suffix, group in query.groups.items():
            if suffix == UNSUFFIXED:
                self._split(group)
            elif self._some_pool_has(group.resources):
                self.pooled.append((suffix, group))
            else:
                self.own[suffix] = group

    def request(self) -> Request:
        top, query = self.own.get(UNSUFFIXED, RequestGroup()), self._query
        return Request(
            resources=top.resources,
            traits=_terms(top.traits),
            parts={s: Part(g.resources, _terms(g.traits)) for s, g in self.own.items() if s},
            same_subtree=tuple(
                tuple(sorted(each)) for each in query.same_subtree if each <= self.own.keys()
            ),
            isolate=query.isolate,
        )

    def scope(self) -> list[Constraint]:
        """Where the query may go, whatever is free there."""
        hosts = self._where(lambda form: 0 not in form.structure.sharing)
        found = [Constraint(POOLS, hosts, names_host=True)]
        for uuid in dict.fromkeys(each.in_tree for each in self.own.values() if each.in_tree):
            if tree := self._trees.with_provider(uuid):
                only = np.arange(len(hosts)) == tree.row
                found.append(Constraint(f"not named {tree.host.name!r}", only, names_host=True))
        found += self._root_traits(self._query.root_traits)
        for suffix, group in self.own.items():
            found += self._aggregates(suffix, group)
        return found

    def pool_room(self) -> list[Constraint]:
        return [self._room_for(suffix, group) for suffix, group in self.pooled]

    def _split(self, group: RequestGroup) -> None:
        own = {name: n for name, n in group.resources.items() if not self._some_pool_has([name])}
        for name in [each for each in group.resources if each not in own]:
            self.pooled.append((UNSUFFIXED, RequestGroup({name: group.resources[name]})))
        required = group.traits.required
        if len(own) < len(group.resources):
            required = tuple(each for each in required if each.isdisjoint(self._pool_traits))
        # A request forbids its traits to the root too, and a query only if the root serves it.
        idle_roots = (
            each.structure.traits[0]
            for each in self._forms
            if all(any(name in slots for slots in each.structure.slots[1:]) for name in own)
        )
        forbidden = group.traits.forbidden.difference(*idle_roots)
        if own:
            traits = Condition(required, forbidden)
            self.own[UNSUFFIXED] = replace(group, resources=own, traits=traits)

    def _some_pool_has(self, classes: Iterable[str]) -> bool:
        return any(each >= set(classes) for each in self._pool_classes)

    def _root_traits(self, condition: Condition) -> Iterator[Constraint]:
        for trait in sorted(condition.forbidden):
            reason = "disabled" if trait == NOVA_DISABLED else f"not matching the traits !{trait}"
            yield Constraint(reason, self._where(_root_meets(Condition((), frozenset([trait])))))
        for choice in condition.required:
            reason = f"not matching the traits {_term(choice)}"
            yield Constraint(reason, self._where(_root_meets(Condition((choice,)))))

    def _aggregates(self, suffix: str, group: RequestGroup) -> Iterator[Constraint]:
        whose = f" (for part {suffix!r})" if suffix else ""
        for choice in group.aggregates.required:
            reason = f"outside aggregate {' or '.join(map(repr, sorted(choice)))}{whose}"
            yield Constraint(reason, self._where(_may_serve(suffix, group, Condition((choice,)))))
        for name in sorted(group.aggregates.forbidden):
            passes = self._where(_may_serve(suffix, group, Condition((), frozenset([name]))))
            yield Constraint(f"in the forbidden aggregate {name!r}{whose}", passes)

    def _room_for(self, suffix: str, group: RequestGroup) -> Constraint:
        trees, able = self._trees, set(self._trees.providers_for(group))
        reached = frozenset[str]().union(
            *(
                tree.form.aggregates[at]
                for tree in trees.sharing.values()
                for at in tree.form.structure.sharing
                if tree.uuids[at] in able
            )
        )
        passes = self._where(lambda form: not all(map(reached.isdisjoint, form.aggregates)))
        passes[[row for row, tree in trees.by_row.items() if not able.isdisjoint(tree.uuids)]] = (
            True
        )
        amounts = (f"{name}={amount}" for name, amount in group.resources.items())
        what = " ".join([*amounts, *_terms(group.traits)])
        what = f"a provider for part {suffix!r} ({what})" if suffix else what
        return Constraint(f"short of {what} (pools included)", passes, names_host=True)

    def _where(self, test: Callable[[Form], bool]) -> np.ndarray:
        passing = set(filter(test, self._forms))
        rows = np.zeros(len(self._trees.snapshot.hosts), np.bool_)
        rows[[row for row, tree in self._trees.by_row.items() if tree.form in passing]] = True
        return rows


def _root_meets(condition: Condition) -> Callable[[Form], bool]:
    return lambda form: condition.holds(form.structure.traits[0])


def _may_serve(suffix: str, group: RequestGroup, condition: Condition) -> Callable[[Form], bool]:
    """Whether the providers that have the group's classes are in the right aggregates."""

    def test(form: Form) -> bool:
        # For the unsuffixed group, a root's aggregates stand for its whole tree.
        inherited = frozenset() if suffix else form.aggregates[0]
        for classes in [group.resources.keys()] if suffix else [{x} for x in group.resources]:
            slots = enumerate(form.structure.slots)
            # A host that lacks a class is judged by its root, and then ruled out for its room.
            holders = [at for at, own in slots if own.keys() >= classes] or [0]
            if not any(condition.holds(form.aggregates[at] | inherited) for at in holders):
                return False
        return True

    return test


def _terms(condition: Condition) -> tuple[str, ...]:
    return (*map(_term, condition.required), *(f"!{each}" for each in sorted(condition.forbidden)))


def _term(choice: frozenset[str]) -> str:
    return ("in:" if len(choice) > 1 else "") + ",".join(sorted(choice))
