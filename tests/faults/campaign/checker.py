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
    "clock": "SELECT max(seen_at) AS now FROM agents",
    "claims": "SELECT c.*, r.state AS outcome, i.slot FROM claims c"
    " LEFT JOIN instances i ON i.id = c.instance_id"
    " LEFT JOIN reservations r ON r.id = c.reservation_id WHERE c.state <> 'dropped'",
    "bookings": "SELECT * FROM bookings",
    "open": "SELECT id, state FROM reservations WHERE state NOT IN ('committed', 'reverted')",
}
_PAST = {
    "reservations": "SELECT r.id, r.key, r.project, r.kind, r.state, r.cause, r.request"
    " FROM reservations r",
    "ended": "SELECT * FROM instances WHERE state = 'released' AND reason LIKE 'it was evicted%%'",
    "started": "SELECT DISTINCT reservation_id, instance_id FROM claims WHERE started",
}
_JSON = ("rule", "spec", "move", "allocations", "request")
_JSON += ("lifetime", "slot", "eviction", "slots")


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
    yield from _booked_room(ledger, limits)
    for each in ledger["instances"]:
        if each["eviction"] and not _may_be_evicted(each, each["eviction"]["cause"], ledger):
            yield f"evicted: instance {each['id']}, as {each['eviction']['cause']}"


def unsettled(ledger):
    for each in ledger["open"]:
        yield f"unsettled: reservation {each['id']} is {each['state']}"
    for each in ledger["claims"]:
        if each["state"] != "running":
            yield f"unsettled: claim {each['id']} on {each['host']} is {each['state']}"
    for each in ledger["instances"]:
        # The campaign's lifetimes and bookings are so short that it waits for their ends.
        is_ending = each["lifetime"] or each["eviction"]
        if each["state"] != "evicted" and (each["state"] != "running" or each["move"] or is_ending):
            yield f"unsettled: instance {each['id']} is {each['state']}, move {each['move']}"
    for each in ledger["bookings"]:
        if each["live_name"]:
            yield f"unsettled: booking {each['name']} is {each['state']}"


def at_rest(ledger, guests, limits, log):
    yield from at_any_time(ledger, guests, limits)
    yield from unsettled(ledger)
    yield from _answers(ledger, log)
    yield from _gangs(ledger, log)
    yield from _survivors(ledger, guests, log)
    yield from _bookings(ledger, log)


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
        # A marked instance gives its quota back at once, and takes it again when it is placed.
        counts = homes[each["id"]] if each["state"] == "evicted" else not each["eviction"]
        for resource, amount in (spec["resources"] | {"INSTANCES": 1}).items() if counts else ():
            sums[f"project:{each['project']}", resource] += max(amount, grown.get(resource, 0))
        sums.update((f"moves:{host}", "in flight") for host in move.get("lanes", ()))
        if "group" in spec:
            sums.update((f"group:{groups[spec['group']['name']]}", h) for h in homes[each["id"]])
    slots = {each["instance_id"]: each["slot"] for each in claims.values()}
    slots |= {i["id"]: i["slot"] for i in ledger["instances"] if i["state"] == "evicted"}
    sums.update((f"booked:{s['booking']}", str(s["number"])) for s in slots.values() if s)
    return sums


def _booked_room(ledger, limits):
    """At no booking's start do its hosts' slots and firm instances need more than there is."""
    bookings = [each for each in ledger["bookings"] if each["live_name"]]
    firm = {i["id"]: i for i in ledger["instances"] if not i["spec"].get("preemptible")}
    # The agents' clock is behind, and room may have been promised again since an instance's end.
    now = max([ledger["clock"][0]["now"], *(each["touched_at"] for each in bookings)])
    now = max([now, *(each["since"] for each in ledger["claims"])])
    for at in {max(now, each["starts_at"]) for each in bookings}:
        needs = collections.defaultdict(collections.Counter)  # by host, then by slot or instance
        for each in (b for b in bookings if b["starts_at"] <= at < b["ends_at"]):
            for number, (host, allocations, _) in enumerate(each["slots"]):
                needs[host][each["id"], number] = allocations[host]["VCPU"]
        for claim in ledger["claims"]:
            each, there = firm.get(claim["instance_id"]), needs.get(claim["host"])
            if each and there and not each["eviction"] and claim["state"] != "dropping":
                key = tuple(each["slot"].values()) if each["slot"] else each["id"]
                if not each["lifetime"] or at < each["lifetime"]["ends_at"]:
                    there[key] = max(there[key], _size(claim)["VCPU"])
        for host, there in needs.items():
            if there.total() > limits[f"host:{host}", ":VCPU"]:
                yield f"overbooked: {there.total()} VCPU of {host} are promised"


def _may_be_evicted(instance, cause, ledger):
    if cause == "preempted":
        return instance["spec"].get("preemptible")
    # One that is being started again has already left its slot, so this goes by its request.
    booking = instance["spec"].get("booking")
    if cause == "lifetime":
        return "lifetime" in instance["spec"] or booking
    return any((b["name"], b["state"]) == (booking, "cancelled") for b in ledger["bookings"])


def _bookings(ledger, log):
    rows = {each["name"]: each for each in ledger["bookings"] if each["state"] != "refused"}
    cancelled = {each["name"] for each in log if each["event"] == "cancelled"}
    for told in (each for each in log if each["event"] == "booked"):
        name = told["name"]
        if name not in rows or len(rows[name]["slots"]) != told["slots"]:
            yield f"lost: booking {name} was accepted with {told['slots']} slots"
        elif rows[name]["state"] == "cancelled" and name not in cancelled:
            yield f"unasked: no client cancelled the booking {name}"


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
    """Exactly the instances that were told as committed, and not released or evicted, run."""
    wanted = {id for e in log if e.get("state") == "committed" for id in e["instances"]}
    wanted -= {each["id"] for each in log if each["event"] == "released"}
    kept = {each["id"] for each in ledger["instances"] if each["state"] == "evicted"}
    yield from (f"leaked: the evicted instance {id} is kept" for id in kept - wanted)
    for each in ledger["ended"]:
        spec = each["spec"]
        may_end = spec.keys() & {"preemptible", "lifetime", "booking"}
        if may_end and spec.get("at_end") == "release":
            wanted.discard(each["id"])
    wanted -= kept
    views = {
        "instances": {each["id"] for each in ledger["instances"]} - kept,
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
