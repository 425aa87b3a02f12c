"""Compares what clients were told, the ledger's rows and the hosts' guests.

It imports nothing of Reserver's. Each check yields one line for each promise that is broken.
"""

import collections
import contextlib
import json
import sqlite3

ENDED = ("committed", "reverted")
_NOW = {
    "counters": "SELECT * FROM counters",
    "groups": "SELECT id, rule FROM instance_groups",
    "instances": "SELECT * FROM instances WHERE state NOT IN ('failed', 'released')",
    "claims": "SELECT c.*, r.state AS outcome FROM claims c"
    " LEFT JOIN reservations r ON r.id = c.reservation_id WHERE c.state <> 'dropped'",
    "open": "SELECT id, state FROM reservations WHERE state NOT IN ('committed', 'reverted')",
}
_PAST = {
    "reservations": "SELECT r.id, r.key, r.project, r.kind, r.state, r.cause, r.request"
    " FROM reservations r",
    "started": "SELECT DISTINCT reservation_id, instance_id FROM claims WHERE started",
}
_JSON = ("rule", "spec", "move", "allocations", "request")


def read_ledger(engine, past=False):
    """Rows by table, all of one moment. `past` adds what has ended."""
    queries = _NOW | _PAST if past else _NOW
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        return {
            name: [_decoded(row) for row in connection.exec_driver_sql(query).mappings()]
            for name, query in queries.items()
        }


def read_guests(state_path):
    guests = []
    for path in sorted(state_path.glob("**/agents/*/guests.sqlite")):
        with contextlib.closing(sqlite3.connect(path, timeout=0.5)) as db:
            db.row_factory = sqlite3.Row
            guests += map(_decoded, db.execute("SELECT * FROM guests").fetchall())
    return guests


def sample(engine, state_path):
    """The ledger, and the guests that were the same just before and just after it was read."""
    before = {(g["claim"], g["state"]) for g in read_guests(state_path)}
    ledger = read_ledger(engine)
    return ledger, [g for g in read_guests(state_path) if (g["claim"], g["state"]) in before]


def at_any_time(ledger, guests, limits):
    """`limits` holds the ceilings that the campaign set, as {(scope, name): ceiling}."""
    yield from _counters(ledger, limits)
    yield from _guests(ledger, guests, limits)


def unsettled(ledger):
    for each in ledger["open"]:
        yield f"unsettled: reservation {each['id']} is {each['state']}"
    for each in ledger["claims"]:
        if each["state"] != "running":
            yield f"unsettled: claim {each['id']} on {each['host']} is {each['state']}"
    for each in ledger["instances"]:
        if each["state"] != "running" or each["move"]:
            yield f"unsettled: instance {each['id']} is {each['state']}, move {each['move']}"


def at_rest(ledger, guests, limits, log):
    yield from at_any_time(ledger, guests, limits)
    yield from unsettled(ledger)
    yield from _answers(ledger, log)
    yield from _gangs(ledger, log)
    yield from _survivors(ledger, guests, log)


def _counters(ledger, limits):
    sums = _sums(ledger)
    counters = {(each["scope"], each["name"]): each for each in ledger["counters"]}
    for key in sorted(sums.keys() | counters.keys()):
        row = counters.get(key, {"used": 0, "ceiling": 0})
        if row["used"] != sums[key]:
            yield f"counter: {key} is {row['used']}, and its claims add up to {sums[key]}"
        ceiling = min(row["ceiling"], limits.get(key, row["ceiling"]))
        if row["used"] > ceiling:
            yield f"ceiling: {key} is {row['used']}, over {ceiling}"


def _sums(ledger):
    sums, homes = collections.Counter(), collections.defaultdict(set)
    claims = {each["id"]: each for each in ledger["claims"]}
    for claim in claims.values():
        # A resize in place holds only its growth while the old claim stands.
        old = _size(claims[claim["replaces"]]) if claim["replaces"] in claims else {}
        for resource, amount in _size(claim).items():
            sums[f"host:{claim['host']}", f":{resource}"] += max(0, amount - old.get(resource, 0))
        if claim["state"] != "dropping":
            homes[claim["instance_id"]].add(claim["host"])
    groups = {each["rule"]["name"]: each["id"] for each in ledger["groups"]}
    for each in ledger["instances"]:
        spec, move = each["spec"], each["move"] or {}
        grown = move.get("spec", spec)["resources"]
        for resource, amount in (spec["resources"] | {"INSTANCES": 1}).items():
            sums[f"project:{each['project']}", resource] += max(amount, grown.get(resource, 0))
        sums.update((f"moves:{host}", "in flight") for host in move.get("lanes", ()))
        if "group" in spec:
            sums.update((f"group:{groups[spec['group']['name']]}", h) for h in homes[each["id"]])
    return sums


def _guests(ledger, guests, limits):
    claims = {each["id"]: each for each in ledger["claims"]}
    groups = {each["id"]: each["spec"].get("group") for each in ledger["instances"]}
    copies, load, neighbours = (collections.Counter() for _ in range(3))
    for guest in guests:
        claim, host = claims.get(guest["claim"]), guest["host"]
        if claim is None or claim["host"] != host:
            yield f"uncounted: guest {guest['claim']} on {host} has no claim"
        elif guest["state"] == "running" and claim["outcome"] != "committed":
            yield f"uncommitted: guest {guest['claim']} runs, and is {claim['outcome']}"
        elif guest["state"] == "running" and not claim["started"]:
            yield f"uncommitted: guest {guest['claim']} runs, and its try was given up"
        if guest["state"] != "stopped":
            copies[guest["instance"]] += not _abandoned_try(guest, claim)
            load.update({(f"host:{host}", f":{r}"): n for r, n in _size(guest).items()})
        if guest["state"] == "running" and (group := groups.get(guest["instance"])):
            neighbours[group["name"], host] += 1
    yield from (f"two copies: instance {id}" for id, count in copies.items() if count > 1)
    yield from (f"overfull: {key} runs {n}" for key, n in load.items() if n > limits[key])
    yield from (f"group: {key} has {n} members" for key, n in neighbours.items() if n > 1)


def _abandoned_try(guest, claim):
    """A boot does not wait for a silent host to drop its try, which has a disk of its own."""
    given_up = claim and claim["state"] == "dropping" and not (claim["started"] or claim["inherit"])
    return given_up and guest["state"] == "prepared"


def _answers(ledger, log):
    rows = {each["id"]: each for each in ledger["reservations"]}
    sent = {each["key"] for each in log if each["event"] == "sent"}
    ids = collections.defaultdict(set)
    for row in rows.values():
        if row["kind"] == "boot":
            ids[row["key"]].add(row["id"])
    for told in (each for each in log if each["event"] == "told"):
        row = rows.get(told["id"])
        if told["key"]:
            ids[told["key"]].add(told["id"])
        if row is None:
            yield f"lost: reservation {told['id']} was acknowledged"
        elif told["state"] in ENDED and any(told[f] != row[f] for f in ("state", "cause")):
            yield f"changed: {told['id']} was told as {told['state']}, and is {row['state']}"
    yield from (f"doubled: key {key} names {sorted(v)}" for key, v in ids.items() if len(v) > 1)
    yield from (f"unasked: no client sent the key {key}" for key in ids.keys() - sent)
    holds = {each["key"] for each in log if each["event"] == "sent" and not each["commit"]}
    for row in rows.values():
        if row["key"] in holds and row["state"] == "committed":
            yield f"unasked: no client committed the hold {row['id']}"


def _gangs(ledger, log):
    sent = {each["key"]: each["request"] for each in log if each["event"] == "sent"}
    started = collections.Counter(each["reservation_id"] for each in ledger["started"])
    for row in ledger["reservations"]:
        if request := sent.get(row["key"]):
            most = request.get("count", 1) if row["state"] == "committed" else 0
            if not min(most, request.get("min_count", most)) <= started[row["id"]] <= most:
                yield f"gang: {row['id']} is {row['state']}, and started {started[row['id']]}"


def _survivors(ledger, guests, log):
    """Exactly the instances that were told as committed, and not released, run."""
    wanted = {id for e in log if e.get("state") == "committed" for id in e["instances"]}
    wanted -= {each["id"] for each in log if each["event"] == "released"}
    views = {
        "instances": {each["id"] for each in ledger["instances"]},
        "claims": {each["instance_id"] for each in ledger["claims"]},
        "guests": {each["instance"] for each in guests if each["state"] == "running"},
    }
    for name, found in views.items():
        yield from (f"lost: instance {id} is not among the {name}" for id in wanted - found)
        yield from (f"leaked: instance {id} is among the {name}" for id in found - wanted)
    running = {each["claim"]: _size(each) for each in guests if each["state"] == "running"}
    sizes = {each["id"]: each["spec"]["resources"] for each in ledger["instances"]}
    for claim in ledger["claims"]:
        if not running.get(claim["id"]) == _size(claim) == sizes.get(claim["instance_id"]):
            yield f"mismatch: claim {claim['id']} has no running guest of its instance's size"


def _size(row):
    return dict(sum(map(collections.Counter, row["allocations"].values()), collections.Counter()))


def _decoded(row):
    return {k: json.loads(v) if k in _JSON and v else v for k, v in dict(row).items()}
