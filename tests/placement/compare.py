"""Compares the scheduler with a real Placement. Run it with `make compare-placement`."""

import argparse
import sys
from collections import Counter

from msgspec.structs import replace

from reserver.model.query import PlacementQuery, Rejection
from reserver.scheduler.scheduler import Scheduler
from reserver.scheduler.state.snapshot import Snapshot
from tests.placement import cases
from tests.placement.server import placement
from tests.unit.scheduler import brute_force


def differences(case, offered):
    """How our answers depart from the candidates that Placement offered.

    Placement never divides a class. So we must first choose exactly its hosts, and after them only
    those on which a search that tries everything finds a way to span NUMA nodes.
    """
    theirs = {next(iter(allocations)).partition("/")[0] for allocations, _ in offered}
    spanning = {
        host.name: ways
        for host in case.hosts
        if host.name not in theirs and (ways := _spanning_ways(case, host))
    }
    for strategy in ("spread", "pack"):
        snapshot, ours = Snapshot(), {}
        for host in case.hosts:
            snapshot.put(host, case.used.get(host.name, {}))
        scheduler = Scheduler(snapshot, strategy)
        for _ in case.hosts:
            answer = scheduler.place(PlacementQuery(case.request, exclude=dict(ours)))
            if isinstance(answer, Rejection):
                break
            (chosen,) = answer
            ours[chosen.host] = "was already chosen"
            if len(ours) > len(theirs):
                way = brute_force.flat(chosen.allocations), chosen.mappings
                if way not in spanning.get(chosen.host, ()):
                    yield f"{strategy}: {chosen} is no valid way to span NUMA nodes"
            elif (chosen.allocations, chosen.mappings) not in offered:
                yield f"{strategy}: {chosen} is not among Placement's candidates"
        if set(ours) != theirs | spanning.keys():
            expected = f"Placement {sorted(theirs)}, and {sorted(spanning)} by spanning"
            yield f"{strategy}: we fit {sorted(ours)}, {expected}"


def _spanning_ways(case, host):
    request, used = case.request, brute_force.flat(case.used.get(host.name, {}))
    places = {"host": [host.name], "zone": [host.zone], "cell": [host.cell]}
    places["aggregate"] = host.aggregates
    if any(getattr(request, kind) not in (None, *names) for kind, names in places.items()):
        return []
    ways = brute_force.fitting_ways(host, used, request)
    return [each for each in ways if brute_force.spans(request, *each)]


def without_request(**plain):
    return lambda case: case._replace(request=replace(case.request, **plain))


def without_inventory(**plain):
    def strip(provider):
        inventory = {name: replace(each, **plain) for name, each in provider.inventory.items()}
        return replace(provider, inventory=inventory, children=tuple(map(strip, provider.children)))

    return lambda case: case._replace(hosts=[replace(h, tree=strip(h.tree)) for h in case.hosts])


def without_part_traits(case):
    parts = {n: replace(p, traits=()) if p.resources else p for n, p in case.request.parts.items()}
    return without_request(parts=parts)(case)


# Each hides one rule from our side. If that goes unnoticed, the cases do not test the rule.
FAULTS = {
    "use": lambda case: case._replace(used={}),
    "reserved": without_inventory(reserved=0),
    "allocation_ratio": without_inventory(allocation_ratio=1.0),
    "min_unit": without_inventory(min_unit=1),
    "max_unit": without_inventory(max_unit=1000),
    "step_size": without_inventory(step_size=1),
    "traits": without_request(traits=()),
    "traits of parts": without_part_traits,
    "same_subtree": without_request(same_subtree=()),
    "isolate": without_request(isolate=False),
    "aggregate": without_request(aggregate=None),
    "zone": without_request(zone=None),
    "cell": without_request(cell=None),
    "host": without_request(host=None),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    seen, caught = Counter(), {}
    with placement() as client:
        client.declare(traits=cases.TRAITS)
        for seed in range(args.first, args.first + args.cases):
            case = cases.case(seed)
            client.load(case.hosts)
            if used := {path: n for each in case.used.values() for path, n in each.items()}:
                client.allocate(used)
            offered = client.candidates(case.request)
            if found := list(differences(case, offered)):
                print(f"seed {seed}: {case.request}", *found, sep="\n  ", flush=True)
            fitting = {next(iter(each)).partition("/")[0] for each, _ in offered}
            seen.update(differ=bool(found), fit=bool(offered))
            others = [host for host in case.hosts if host.name not in fitting]
            seen.update(spanning=sum(bool(_spanning_ways(case, host)) for host in others))
            seen.update(hosts=len(case.hosts), fitting=len(fitting))
            for name, fault in FAULTS.items():
                if not found and name not in caught and any(differences(fault(case), offered)):
                    caught[name] = seed

    fit, hosts = seen["fit"] / args.cases, seen["fitting"] / seen["hosts"]
    print(f"{args.cases} requests: {fit:.0%} fit somewhere and {1 - fit:.0%} nowhere")
    print(f"{seen['hosts']} hosts: {hosts:.0%} fit their request and {1 - hosts:.0%} do not")
    print(f"Hosts that fit only by spanning NUMA nodes, as Placement cannot: {seen['spanning']}")
    print(f"Planted faults caught: {len(caught)} of {len(FAULTS)}, at the seeds {caught}")
    print(f"Cases that differ from Placement: {seen['differ']}")
    # A short run, made to look at one seed, cannot cover every rule.
    if args.cases >= 500 and not (0.2 < fit < 0.8 and len(caught) == len(FAULTS)):
        sys.exit("The cases are too one-sided to show agreement")
    sys.exit(bool(seen["differ"]))


if __name__ == "__main__":
    main()
