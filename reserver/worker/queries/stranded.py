"""Finds instances that cannot move, however much room there is, since no host meets their request.

A request's cell, zone, aggregate and traits bind its instance for life, but the hosts' can change.
"""

import collections
import functools
import shlex
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING

from reserver.ledger.reader import Reader
from reserver.model.backends import EXTERNAL
from reserver.model.messages.results import Finding
from reserver.model.specs.host import Host
from reserver.model.specs.request import PLACES, Request
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord
from reserver.model.text import list_names
from reserver.scheduler.state.pools import Pools

if TYPE_CHECKING:
    from reserver.scheduler.state.topology import Topology

_MOST_WARNINGS = 5


class Fleet:
    """Says which hosts meet a request, whatever their size, use and status."""

    def __init__(self, reader: Reader, imported: Iterable[Host] = ()) -> None:
        """`imported` are added to the ledger's hosts, or replace them."""
        self._reader, self._imported = reader, imported
        self._found: dict[Hashable, frozenset[str]] = {}

    @functools.cached_property
    def hosts(self) -> dict[str, Host]:
        stored = (
            each.spec()
            for page in self._reader.scan(HostRecord)
            for each in page
            if each.backend != EXTERNAL
        )
        return {each.name: each for each in (*stored, *self._imported)}

    def two_for(self, request: Request) -> frozenset[str]:
        """Two hosts that meet it, or as many as there are. Two are enough for a move."""
        parts = tuple((tuple(p.resources), p.traits, p.count) for p in request.parts.values())
        places = tuple(getattr(request, each) for each in PLACES)
        key = places, tuple(request.resources), request.traits, parts, request.allow_flat
        if key not in self._found:
            self._found[key] = self._search(request)
        return self._found[key]

    def _search(self, request: Request) -> frozenset[str]:
        from reserver.scheduler.state.request_shape import RequestShape  # NumPy is slow to import

        shape, found = RequestShape(request, check_units=False), list[str]()
        for topology, alike in self._by_topology:
            if shape.suits(topology):
                for hosts in alike:
                    found += [] if _outside(hosts[0], request) else [h.name for h in hosts[:2]]
                    if len(found) >= 2:
                        return frozenset(found[:2])
        return frozenset(found)

    @functools.cached_property
    def _by_topology(self) -> list[tuple["Topology", list[list[Host]]]]:
        """The hosts by the structure of their trees, and then by their places."""
        from reserver.scheduler.state.topology import Topology, split

        groups: dict[Hashable, dict[Hashable, list[Host]]] = collections.defaultdict(dict)
        pools = Pools(each for each in self.hosts.values() if each.is_pool)
        for host in (each for each in self.hosts.values() if not each.is_pool):
            places, structure = _offer(host)
            groups[structure, *pools.shared_with(host)].setdefault(places, []).append(host)
        alike = [list(each.values()) for each in groups.values()]
        nodes = (split(each[0][0].tree, pools.shared_with(each[0][0]))[0] for each in alike)
        return [(Topology(0, own), each) for own, each in zip(nodes, alike, strict=True)]


def finding(fleet: Fleet, instance: InstanceRecord, claims: list[ClaimRecord]) -> Finding | None:
    """An instance whose own host is the only one for it is no finding: its request chose that."""
    spec, name = instance.spec, _host_of(instance, claims)
    if not name or instance.move or not _terms(spec) or fleet.two_for(spec):
        return None
    if (host := fleet.hosts.get(name)) is None:
        return None  # it is reported as an orphan
    own = {"cell": host.cell, "zone": host.zone, "aggregate": min(host.aggregates, default=None)}
    flags = {kind: own[kind] for kind in _outside(host, spec)}
    words = ["reserver", "instance", "move", instance.id, *(f"--{k}={v}" for k, v in flags.items())]
    detail = f"it cannot move, because no host meets its request for {_needs_and_remedy(spec)}"
    help = shlex.join(words) if flags and all(flags.values()) else None
    return Finding("stranded", f"{instance.name} ({instance.id})", detail, help=help)


def warnings(reader: Reader, changes: list[tuple[Host, Host]], added: list[Host]) -> list[str]:
    """Name the instances from which these changes take the last host to move to."""
    if all(_offer(old) == _offer(new) for old, new in changes):
        return []
    before, after = Fleet(reader), Fleet(reader, [*(new for _, new in changes), *added])
    by_needs = collections.defaultdict(list)
    for instance in _newly_stranded(reader, before, after):
        by_needs[_needs_and_remedy(instance.spec)].append(f"{instance.name} ({instance.id})")
    lines = [
        f"{list_names(sorted(names))} can no longer move, because no other host meets a request "
        f"for {needs}"
        for needs, names in sorted(by_needs.items())[:_MOST_WARNINGS]
    ]
    if rest := [name for _, names in sorted(by_needs.items())[_MOST_WARNINGS:] for name in names]:
        lines.append(f"{list_names(rest)} can no longer move either")
    return lines


def _newly_stranded(reader: Reader, before: Fleet, after: Fleet) -> Iterator[InstanceRecord]:
    for page in reader.scan(InstanceRecord):
        suspects = [each for each in page if each.live and len(after.two_for(each.spec)) < 2]
        claims = collections.defaultdict(list)
        for claim in reader.claims_of(each.id for each in suspects):
            claims[claim.instance_id].append(claim)
        for instance in suspects:
            if host := _host_of(instance, claims[instance.id]):
                had, has = before.two_for(instance.spec), after.two_for(instance.spec)
                if (had and not has) or (had - {host} and not has - {host}):
                    yield instance


def _host_of(instance: InstanceRecord, claims: list[ClaimRecord]) -> str | None:
    """The host that the instance is on or is going to, if Reserver can move it at all."""
    own = [c.host for c in claims if c.state not in GIVEN_UP and c.backend.takes_orders]
    return own[-1] if own and instance.live else None


def _offer(host: Host) -> tuple[Hashable, Hashable]:
    """All that decides whether the host meets a request: its places, and its tree's structure."""
    tree = tuple((at, each.traits, frozenset(each.inventory)) for at, each in host.tree.walk(""))
    return (host.cell, host.zone, host.aggregates), tree


def _outside(host: Host, request: Request) -> list[str]:
    """The kinds of place in which the host is not where the request wants it."""
    own = {"cell": (host.cell,), "zone": (host.zone,), "aggregate": host.aggregates}
    return [kind for kind in PLACES if getattr(request, kind) not in (None, *own[kind])]


def _terms(request: Request) -> list[str]:
    terms = [f"the {kind} {name!r}" for kind in PLACES if (name := getattr(request, kind))]
    traits = {*request.traits, *(trait for part in request.parts.values() for trait in part.traits)}
    if traits:
        terms.append(f"the trait{'s' * (len(traits) > 1)} {list_names(sorted(traits))}")
    return terms


def _needs_and_remedy(request: Request) -> str:
    classes, remedy = (
        list_names(sorted(request.size())),
        "change the hosts with `reserver host set`",
    )
    if any(getattr(request, kind) for kind in PLACES):  # a move can replace nothing else
        remedy = f"give `reserver instance move` another --zone, --cell or --aggregate, or {remedy}"
    needs = f"{classes} with {' and '.join(terms)}" if (terms := _terms(request)) else classes
    return f"{needs}; {remedy}"
