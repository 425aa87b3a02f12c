"""Random sequences of calls, which a real Placement and we must answer alike."""

import argparse
import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.placement import routes
from reserver.worker.housekeeping.audit import audit
from tests.placement import server
from tests.placement.conformance import gabbi_cases, reads, writes
from tests.placement.conformance.caller import CLASSES, TRAITS, Caller
from tests.placement.conformance.pair import Difference, Pair, route

STEPS = {
    writes.create_provider: 5,
    writes.rename_provider: 3,
    writes.move_provider: 6,
    writes.delete_provider: 2,
    writes.set_inventories: 5,
    writes.add_inventory: 2,
    writes.change_inventory: 3,
    writes.lower_inventory_below_use: 2,
    writes.delete_inventory: 2,
    writes.delete_inventories: 1,
    writes.set_traits: 3,
    writes.delete_traits: 1,
    writes.set_aggregates: 3,
    writes.put_trait: 1,
    writes.delete_trait: 1,
    writes.create_class: 1,
    writes.put_class: 2,
    writes.delete_class: 1,
    writes.allocate: 12,
    writes.allocate_several: 4,
    writes.hand_over: 4,
    writes.deallocate: 2,
    writes.reshape: 5,
    reads.show: 8,
    reads.stray: 2,
    reads.list_traits: 2,
    reads.usages: 4,
    reads.list_providers: 7,
    reads.candidates: 18,
}
# Placement allows an inventory below its use, so that is no fault of the ledger's.
NOT_DRIFT = {"over-ceiling"}

# Agreement means little unless the sequences get this far.
MAIN_PATHS = (
    ("PUT", "/allocations/*", 204),
    ("PUT", "/allocations/*", 409),
    ("POST", "/allocations", 204),
    ("PUT", "/resource_providers/*", 200),
    "candidates that are not empty",
    "candidates with a sharing provider",
    "filtered lists that are not empty",
    "inventories lowered below their use",
    "providers in use moved to another tree",
    "reshapes with allocations",
    "usages that are not empty",
)
ROUTES = {(each.method, route(path)) for path in routes.ROUTES for each in routes.ROUTES[path]}
VERSIONS = range(40)
# Each hides one rule from us, by replacing a pattern in the path and the JSON of our calls.
FAULTS = {
    "the reserved amount is ignored": (r'"reserved": \d+', '"reserved": 0'),
    "traits are not stored": (r'"traits": \[.*?\]', '"traits": []'),
    "a stale consumer is let in": (r'"consumer_generation": -1', '"consumer_generation": null'),
    "the consumer's type is lost": (r'"MIGRATION"', '"INSTANCE"'),
    "names lose their slashes": (r'("name": "\w*)/', r"\1_"),
    "a child cannot become a root": (r', "parent_provider_uuid": null', ""),
    "groups are not isolated": ("group_policy=isolate", "group_policy=none"),
    "aggregates cannot be forbidden": (r"(member_of\w*=)%21", r"\1"),
    "same_subtree is ignored": (r"(same_subtree=[^%&]+)%2C[^&]+", r"\1"),
    "the limit is ignored": (r"&limit=\d+", ""),
    "usages ignore the user": (r"&user_id=[^&]+", ""),
}


@contextlib.contextmanager
def both():
    """The real one runs on SQLite, because on PostgreSQL it fails some valid queries."""
    with (
        tempfile.TemporaryDirectory() as folder,
        server.placement(database="sqlite") as real,
        gabbi_cases.serving(Path(folder), {}) as ours,
    ):
        yield Pair(real, ours)


def run(pair, seed, steps):
    """Raises Difference, with the seed and every call up to the one that differs."""
    pair.empty()
    caller = Caller(seed, pair)
    try:
        _begin(caller)
        for step in caller.choices(list(STEPS), STEPS.values(), k=steps):
            step(caller)
        _call_every_route(caller, seed % len(VERSIONS))
        reads.everything(caller)
        if found := drift(pair.ledger_url):
            raise Difference(f"the audit finds {found}")
    except Difference as error:
        sent = "\n".join(pair.sent)
        raise Difference(f"{sent}\nSeed {seed} differs after that call:\n{error}") from None


def drift(ledger_url):
    with contextlib.closing(Ledger(Database(ledger_url))) as ledger:
        return [each for each in audit(ledger, fix=False).findings if each.kind not in NOT_DRIFT]


def not_reached(counts, wanted):
    return [each for each in wanted if not counts[each]]


def not_tried(pair, versions):
    return {(*each, version) for each in ROUTES for version in versions} - pair.tried


def catch(pair, fault, seeds, steps):
    """The report of the first sequence that notices the fault, or ""."""

    def planted(call):
        body = call.body
        if isinstance(body, dict):
            body = json.loads(re.sub(*fault, json.dumps(body)))
        return call._replace(path=re.sub(*fault, call.path), body=body)

    with mock.patch.object(pair, "fault", planted):
        for seed in seeds:
            try:
                run(pair, seed, steps)
            except Difference as error:
                return str(error)
    return ""


def _begin(caller):
    """Make a small fleet without mistakes, so that the steps have something to work on."""
    caller.careful = True
    for kind, names in ("resource_classes", CLASSES), ("traits", TRAITS):
        for name in names:
            if name.startswith("CUSTOM_"):
                caller.call("PUT", f"/{kind}/{name}")
    for _ in range(caller.randint(3, 7)):
        writes.create_provider(caller)
    for uuid in caller.providers:
        for step in writes.set_inventories, writes.set_traits, writes.set_aggregates:
            step(caller, uuid)
    for _ in range(4):
        writes.allocate(caller)
    caller.careful = False


def _call_every_route(caller, version):
    caller.careful, caller.only_version = True, version
    for path in reads.paths(caller):
        caller.call("GET", path)
    for step in caller.sample(list(STEPS), len(STEPS)):
        step(caller)


def _print_counts(pair):
    calls = {key: count for key, count in pair.counts.items() if isinstance(key, tuple)}
    good = {key: count for key, count in calls.items() if key[2] < 300}
    changes = sum(count for key, count in good.items() if key[0] != "GET")
    failures = sum(count for key, count in calls.items() if key[2] == 500)
    print(f"{sum(calls.values())} calls, of which {sum(good.values())} succeeded")
    print(f"{changes} successful writes; Placement answered {failures} calls with status 500")
    print(f"Answers that differ by a known bug of Placement's: {dict(pair.excused)}")
    print(*(f"{each}: {pair.counts[each]}" for each in MAIN_PATHS), sep="\n", flush=True)


def gaps(pair):
    """What the sequences so far should have done, and have not."""
    succeeded = {key[:2] for key in pair.counts if isinstance(key, tuple) and key[2] < 300}
    return [*not_reached(pair.counts, MAIN_PATHS), *ROUTES - succeeded, *not_tried(pair, VERSIONS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=50, help="how many sequences to run")
    parser.add_argument("--steps", type=int, default=120, help="the length of each")
    args = parser.parse_args()
    seeds, problems = range(args.first, args.first + args.seeds), []
    with both() as pair:
        for seed in seeds:
            try:
                run(pair, seed, args.steps)
            except Difference as error:
                print(error, flush=True)
                problems.append(f"seed {seed} differs")
        _print_counts(pair)
        # A short run, made to look at one seed, cannot cover every rule.
        if args.seeds >= len(VERSIONS) and not problems:
            problems += [f"never reached: {each}" for each in gaps(pair)]
            hidden = [name for name in FAULTS if not catch(pair, FAULTS[name], seeds, args.steps)]
            problems += [f"never caught: {name}" for name in hidden]
            print(f"Planted faults caught: {len(FAULTS) - len(hidden)} of {len(FAULTS)}")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
