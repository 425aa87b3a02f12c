"""The campaign's checker passes a sound cloud, and names each way in which one is doctored."""

import subprocess
import sys
import types
from pathlib import Path

import pytest

from tests.faults.campaign import checker


@pytest.fixture
def cloud():
    """An anti-affine gang of two that runs, a hold that expired, and a booking that ended."""
    group = {"name": "apart", "policy": "anti-affinity"}
    gang = {"count": 2, "resources": {"VCPU": 2}, "group": group}
    used = {("project:p", "VCPU"): 4, ("project:p", "INSTANCES"): 2}
    c = types.SimpleNamespace(instances=[], claims=[], guests=[], started=[], open=[], limits={})
    c.ended, c.clock = [], [{"now": 100}]
    c.bookings = [{"id": "b", "name": "class", "live_name": None, "state": "ended"}]
    c.bookings[0] |= {"starts_at": 200, "ends_at": 300, "touched_at": 50}
    c.bookings[0]["slots"] = [["a", {"a": {"VCPU": 3}}, None]]
    for host in ("a", "b"):
        id, both = f"i{host}", {"host": host, "state": "running"}
        both["allocations"] = {host: {"VCPU": 2}}
        c.instances += [{"id": id, "project": "p", "spec": gang, "state": "running", "move": None}]
        c.instances[-1] |= dict.fromkeys(("lifetime", "slot", "eviction"))
        claim = {"id": f"c{host}", "instance_id": id, "replaces": None, "outcome": "committed"}
        c.claims += [claim | {"started": True, "inherit": False, "slot": None, "since": 0} | both]
        c.guests += [{"claim": f"c{host}", "instance": id, **both}]
        c.started += [{"reservation_id": "r1", "instance_id": id}]
        used |= {(f"host:{host}", ":VCPU"): 2, ("group:g", host): 1}
        c.limits[f"host:{host}", ":VCPU"] = 4
    c.counters = [{"scope": s, "name": n, "used": u, "ceiling": 4} for (s, n), u in used.items()]
    c.groups = [{"id": "g", "rule": group}]
    c.reservations = [
        {"id": "r1", "key": "k1", "kind": "boot", "state": "committed", "cause": None},
        {"id": "r2", "key": "k2", "kind": "boot", "state": "reverted", "cause": "expired"},
    ]
    c.log = [
        {"event": "sent", "key": "k1", "request": gang, "commit": True},
        {"event": "sent", "key": "k2", "request": {"resources": {"VCPU": 1}}, "commit": False},
        {"event": "told", "instances": ["ia", "ib"], **c.reservations[0]},
        {"event": "told", "instances": [], **c.reservations[1]},
        {"event": "booked", "name": "class", "slots": 1},
    ]
    return c


def findings(cloud):
    return list(checker.at_rest(vars(cloud), cloud.guests, cloud.limits, cloud.log))


def evict(instance, cause):
    instance.update(state="evicted", eviction={"cause": cause})


DOCTORED = [
    ("lost: reservation r2", lambda c: c.reservations.pop()),
    ("lost: instance ib is not among the guests", lambda c: c.guests.pop()),
    ("doubled: key k2", lambda c: c.reservations.append(c.reservations[1] | {"id": "r3"})),
    ("doubled: key k1", lambda c: c.log[3].update(key="k1")),
    ("changed: r1", lambda c: c.reservations[0].update(state="reverted")),
    ("changed: r2", lambda c: c.reservations[1].update(cause="cancelled")),
    ("unasked: no client sent", lambda c: c.log.pop(0)),
    ("unasked: no client committed", lambda c: c.log[0].update(commit=False)),
    ("counter: ('project:p', 'VCPU')", lambda c: c.counters[0].update(used=3)),
    ("counter: ('group:g', 'b')", lambda c: c.counters.pop()),
    ("counter: ('host:b', ':VCPU')", lambda c: c.claims.pop()),
    ("ceiling: ('project:p', 'VCPU')", lambda c: c.counters[0].update(ceiling=3)),
    ("ceiling: ('project:p', 'VCPU')", lambda c: c.limits.update({("project:p", "VCPU"): 3})),
    ("overfull", lambda c: c.guests[0].update(allocations={"a": {"VCPU": 5}})),
    ("uncounted: guest cb", lambda c: c.claims.pop()),
    ("uncommitted: guest ca", lambda c: c.claims[0].update(outcome="confirmed")),
    ("two copies: instance ia", lambda c: c.guests[1].update(instance="ia", state="prepared")),
    ("group: ('apart', 'a')", lambda c: c.guests[1].update(host="a")),
    ("gang: r1", lambda c: c.started.pop()),
    ("gang: r2", lambda c: c.started.append({"reservation_id": "r2", "instance_id": "x"})),
    ("leaked: instance ia", lambda c: c.log.append({"event": "released", "id": "ia"})),
    ("mismatch: claim ca", lambda c: c.guests[0].update(allocations={"a": {"VCPU": 1}})),
    ("unsettled: reservation", lambda c: c.open.append({"id": "r3", "state": "reverting"})),
    ("unsettled: claim ca", lambda c: c.claims[0].update(state="dropping")),
    ("unsettled: instance ia", lambda c: c.instances[0].update(move={"reservation": "r3"})),
    ("unsettled: instance ia", lambda c: c.instances[0].update(lifetime={"ends_at": 90})),
    ("unsettled: booking", lambda c: c.bookings[0].update(live_name="class")),
    ("overbooked: 5 VCPU of a", lambda c: c.bookings[0].update(live_name="class")),
    ("lost: booking class", lambda c: c.bookings[0].update(slots=[])),
    ("unasked: no client cancelled", lambda c: c.bookings[0].update(state="cancelled")),
    (
        "counter: ('booked:b', '0')",
        lambda c: c.claims[0].update(slot={"booking": "b", "number": 0}),
    ),
    *(
        (f"evicted: instance ia, as {why}", lambda c, why=why: evict(c.instances[0], why))
        for why in ("preempted", "lifetime", "cancelled")
    ),
    ("leaked: instance ia is among the guests", lambda c: evict(c.instances[0], "lifetime")),
    ("leaked: the evicted", lambda c: (evict(c.instances[0], "lifetime"), c.log.pop(2))),
]


def test_a_sound_cloud_passes(cloud):
    assert findings(cloud) == []


@pytest.mark.parametrize(("finding", "doctor"), DOCTORED, ids=[each for each, _ in DOCTORED])
def test_a_doctored_cloud_fails(cloud, finding, doctor):
    doctor(cloud)
    assert any(each.startswith(finding) for each in findings(cloud)), findings(cloud)


@pytest.mark.parametrize(
    ("claim", "guest", "kinds"),
    [
        ({}, {}, set()),
        ({}, {"state": "running"}, {"two copies", "uncommitted"}),
        ({"state": "prepared"}, {}, {"two copies"}),
        ({"inherit": True}, {}, {"two copies"}),
        ({"started": True}, {}, {"two copies"}),
    ],
)
def test_only_a_boots_abandoned_try_may_wait_paused_beside_its_guest(cloud, claim, guest, kinds):
    old = {"id": "old", "host": "b", "state": "dropping", "started": False}
    cloud.claims.append(cloud.claims[0] | old | claim)
    cloud.guests.append(
        cloud.guests[0] | {"claim": "old", "host": "b", "state": "prepared"} | guest
    )
    found = checker.at_any_time(vars(cloud), cloud.guests, cloud.limits)
    assert {each.partition(":")[0] for each in found} & {"two copies", "uncommitted"} == kinds


def test_the_checker_loads_none_of_the_product():
    script = f"import sys, {checker.__name__}; assert 'reserver' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True)
