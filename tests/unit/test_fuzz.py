"""Given anything, an RPC method gives plain values or one of our errors, and harms nothing."""

import contextlib
import functools
import inspect
import json

import msgspec
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from oslo_messaging import ExpectedException

from reserver import conf
from reserver.errors import BadInput, ReserverError, Unavailable
from reserver.model import limits
from reserver.model.specs.host import parse_fleet
from reserver.rpc.embedded import Embedded
from reserver.rpc.endpoints import AgentEndpoint, ReportEndpoint
from reserver.worker.api import methods
from tests import keys
from tests.world import World, flat, vcpu

HOSTILE = "='\"; DROP TABLE hosts; -- <a>&%s %(x)s :x {0} $(x) \\\x1b[2J\n\u202e"
WIDE = "\U0001f600"  # four bytes in UTF-8
DEEP = functools.reduce(lambda inner, _: [inner], range(5000), [])
NUMBERS = [0, 1, 2, -1, 64, 2**31 - 1, 2**31, 2**63, -(2**64), 10**400, 10**5000]
NUMBERS += [0.5, 1e-320, 1e308, float("nan"), float("inf")]
TEXTS = ["", " ", "\0", "\ud800", "a/b", "%", "-x", "a", "b", "vm", "held", "VCPU", "in:", HOSTILE]
TEXTS += [WIDE * 200, WIDE * 255, "x" * 100_000, "CUSTOM_" + "X" * 248]
ODD = [*NUMBERS, *TEXTS, None, True, False, [], {}, DEEP, {"x": DEEP}]

INVENTORY = {"total": 8, "reserved": 1, "allocation_ratio": 2.0, "min_unit": 1, "step_size": 1}
NODE = {"name": "n0", "inventory": {"VCPU": INVENTORY, "VGPU": 2}, "traits": ["CUSTOM_A"]}
TREE = {"name": "t", "cell": "c", "zone": "z", "rack": "r", "aggregates": ["g"], "children": [NODE]}
PARTS = {"p": {"resources": {"VCPU": 1}, "traits": ["CUSTOM_A"], "count": 1}}
GROUP = {"name": "g", "policy": "anti-affinity", "domain": "rack", "max_per_domain": 2}
REQUESTS = [
    vcpu(name="n", key="k", project="p", count=2, min_count=1, ttl=60, image="i", group=GROUP),
    {"parts": PARTS, "same_subtree": [["p"]], "isolate": True, "traits": ["!CUSTOM_B"]},
    {"flavor": "small", "host": "t", "cell": "c", "zone": "z", "aggregate": "g", "queue_for": 0},
    vcpu(ssh_keys=[keys.PUBLIC], user_data="#cloud-config", tags={"k": "v"}),
    vcpu(lifetime=600, at_end="release", priority=1, preemptible=True),
    {"booking": "small"},
]
# Good values, by the argument's name.
GOOD = {
    **dict.fromkeys(
        ("wait", "stuck", "unsettled", "plan", "hold", "dry_run", "fix", "full", "live", "erase"),
        (False, True),
    ),
    **dict.fromkeys(("ttl", "first", "limit", "lifetime"), (5,)),
    "start": ["now", "+1h", "earliest"],
    "end": [None, "+9h", "+10h"],
    "duration": [None, None, 3600],
    "request": REQUESTS,
    "requests": [REQUESTS],
    "id": ["vm", "held"],
    "ids": [["vm"]],
    "hosts": [["a"]],
    "name": ["a", "t", "small"],
    "new_name": ["a", "t", "renamed"],
    "fleet": [{"hosts": [TREE, *flat(6)]}],
    "flavors": [{"flavors": [vcpu(2, name="small", parts=PARTS)]}],
    "limits": [{"VCPU": 50, "INSTANCES": 20}],
    "resources": [{"VCPU": 2}],
    "token": ["token"],
    "flavor": [None, "small"],
    "tags": [None, {"k": "v"}],
    **dict.fromkeys(("strict", "external", "overwrite", "default"), (False, False, True)),
    **dict.fromkeys(("shuffle", "ignore_group", "consolidate", "spread"), (False, True)),
    "make_room": [None, None, *REQUESTS],
    "max_moves": [None, 5],
    "digest": ["0" * 64],
    "url": ["http://placement.example"],
    "read_at": [1000],
    **dict.fromkeys(("add_traits", "remove_traits"), (None, ["CUSTOM_A"], "CUSTOM_B")),
    **{each: [None, good] for each, good in (("rack", "r"), ("status", "up"))},
    "add_aggregates": [None, ["g"]],
    "reason": ["repairs"],
    **{each: [None, good] for each, good in (("project", "default"), ("state", "committed"))},
    **{each: [None, good] for each, good in (("host", "t"), ("cell", "c"), ("zone", "z"))},
    **{each: [None, good] for each, good in (("aggregate", "g"), ("by", "rack"), ("after", "a"))},
}
CONTEXT = {"project_id": "default", "user_id": "u", "roles": ["admin"], "is_admin": False}

_leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
_anything = st.recursive(
    _leaves, lambda s: st.lists(s, max_size=3) | st.dictionaries(st.text(max_size=5), s, max_size=3)
)


def fuzz(examples):
    phases = [Phase.generate]  # shrinking is slow, and a mutant is small already
    options = {"derandomize": True, "database": None, "deadline": None, "phases": phases}
    return settings(max_examples=examples, suppress_health_check=list(HealthCheck), **options)


def _paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from _paths(value[key], (*path, key))


def mutant(good, random, other):
    """A copy with one entry removed, renamed, or replaced by an odd value or by `other`."""
    copy = holder = json.loads(json.dumps(good))
    *way, last = random.choice(list(_paths(copy)) or [("extra",)])
    for key in way:
        holder = holder[key]
    old, how = holder.get(last) if isinstance(holder, dict) else holder[last], random.random()
    if how < 0.05 and old is not None:
        del holder[last]
    elif how < 0.2 and isinstance(holder, dict):
        holder[random.choice(TEXTS)] = holder.pop(last, None)
    elif how < 0.7:  # of the same type, so that it gets past the first check
        holder[last] = random.choice({str: TEXTS, int: NUMBERS, float: NUMBERS}.get(type(old), ODD))
    else:
        holder[last] = random.choice(ODD) if how < 0.9 else other
    return copy


def mutant_call(method, random, other):
    _, *names = inspect.signature(getattr(methods.Api, method)).parameters
    arguments = {name: random.choice(GOOD[name]) for name in names}
    if random.random() < 0.2:
        return mutant(CONTEXT, random, other), method, arguments
    return random.choice([{}, {}, CONTEXT]), method, mutant(arguments, random, other)


def attempt(function, *args, **kwargs):
    try:
        json.dumps(function(*args, **kwargs), allow_nan=False, ensure_ascii=False).encode()
    except Exception as raised:
        error = raised.exc_info[1] if isinstance(raised, ExpectedException) else raised
        # Nothing is down, so Unavailable could only be the database choking on a value.
        if not isinstance(error, ReserverError) or isinstance(error, Unavailable):
            raise
        assert len(str(error).encode()) < 5000
        assert len(str(error).splitlines()) == 1


def furnish(call):
    call({}, "fleet_import", {"fleet": {"hosts": [TREE, *flat(8, 8)]}})
    call({}, "flavor_import", {"flavors": {"flavors": [vcpu(name="small")]}})
    call({}, "boot", {"request": vcpu(name="vm", host="a")})
    call({}, "reserve", {"request": vcpu(key="held")})
    call({}, "booking_create", {"name": "small", "request": vcpu(), "start": "now", "end": "+8h"})


def assert_unharmed(call, caplog):
    assert [each.getMessage() for each in caplog.records if each.levelname == "ERROR"] == []
    assert [r["reason"] for r in call({}, "list", {}) if "worker failed" in str(r["reason"])] == []
    assert [f for f in call({}, "audit", {})["findings"] if "drift" in f["kind"]] == []
    parse_fleet(call({}, "fleet_export", {}))


@pytest.mark.parametrize("method", methods.METHODS)
@fuzz(3)
@given(random=st.randoms(use_true_random=True), other=_anything)
def test_a_public_method_takes_anything(caplog, method, random, other):
    with World([TREE, *flat(8, 8)]) as world:
        call = world.workers[0].call
        furnish(call)
        for _ in range(40 if method in ("boot", "explain", "capacity", "fleet_import") else 12):
            attempt(call, *mutant_call(method, random, other))
        attempt(call, {}, "boot", {"request": vcpu()})
        world.run(1)
        assert_unharmed(call, caplog)


@pytest.fixture
def on_each_database(ledger_url, tmp_path):
    chosen = conf.defaults(connection=ledger_url, state_path=tmp_path)
    with contextlib.closing(Embedded(chosen)) as embedded:
        furnish(embedded.call)
        yield embedded.call


@fuzz(4)
@given(random=st.randoms(use_true_random=True), other=_anything)
def test_no_database_chokes_on_a_value(on_each_database, caplog, random, other):
    for method in methods.METHODS:
        context, _, arguments = mutant_call(method, random, other)
        if "wait" in arguments:
            arguments["wait"] = False  # this clock is the real one
        attempt(on_each_database, context, method, arguments)
    assert_unharmed(on_each_database, caplog)


def test_the_longest_of_everything_fits_each_database(on_each_database, caplog):
    def call(method, **arguments):
        return on_each_database({}, method, arguments)

    name, resource = WIDE * limits.NAME_LENGTH, "CUSTOM_" + "X" * 248
    leaf = {"name": WIDE * (limits.PATH_LENGTH - len(name) - 2)}
    leaf["inventory"] = {resource: {"total": limits.AMOUNT, "allocation_ratio": 1e6}}
    place = dict.fromkeys(("cell", "zone", "rack"), name)
    host = {"name": name, **place, "children": [{"name": name, "children": [leaf]}]}
    call("fleet_import", fleet={"hosts": [host]})
    call("quota_set", project=name, limits={resource: 2**62 - 1})
    group = {"name": name, "policy": "affinity", "domain": "rack"}
    request = {"name": name, "project": name, "resources": {resource: limits.AMOUNT}}
    request |= {"image": WIDE * limits.IMAGE_LENGTH, "group": group}
    held = call("reserve", request=request | {"key": name, "count": 1000}, token=WIDE * 255)
    assert name + "-1000" in [each["name"] for each in held["instances"]]
    assert call("cancel", id=held["id"])["cause"] == "cancelled"
    assert call("host_disable", name=name, reason=WIDE * 1000)["name"] == name
    assert_unharmed(on_each_database, caplog)


def test_the_longest_refusal_fits_each_database(on_each_database, caplog):
    traits = [f"CUSTOM_{number:X>248}" for number in range(limits.TRAITS)]
    for wanted in (traits, ["in:" + ",".join(traits)]):
        refused = on_each_database({}, "boot", {"request": vcpu(traits=wanted), "wait": 10})
        assert (refused["state"], traits[0] in refused["reason"]) == ("reverted", True)
    assert_unharmed(on_each_database, caplog)


def good_report(world, host):
    guests = [{"claim": "c", "instance": "i", "state": "running", "version": 1}]
    spec = json.loads(msgspec.json.encode(world.books["t"])) | {"name": host}
    return {"host": host, "epoch": "e", "guests": guests, "load": 0.5, "spec": spec}


@pytest.mark.parametrize("method", ["register", "report"])
@fuzz(8)
@given(random=st.randoms(use_true_random=True), other=_anything)
def test_an_agent_may_say_anything(caplog, method, random, other):
    with World([TREE, *flat(8, 8)]) as world:
        call, serve = world.workers[0].call, getattr(ReportEndpoint(world.upstream), method)
        furnish(call)
        for number in range(40):
            reports = [good_report(world, f"new{number}"), good_report(world, "b")]
            attempt(serve, {}, **mutant({"agent": "x", "reports": reports}, random, other))
        attempt(call, {}, "host_list", {})
        attempt(call, {}, "capacity", {"request": vcpu()})
        assert_unharmed(call, caplog)


@pytest.mark.parametrize(
    ("field", "value"),
    [("name", "other"), ("rack", "r" * 201), ("tree", {"inventory": {"VCPU": {"total": -1}}})],
)
def test_a_host_that_registers_is_checked_like_one_that_is_imported(make_world, field, value):
    world = make_world([TREE])
    register, report = ReportEndpoint(world.upstream).register, good_report(world, "new")
    with pytest.raises(ExpectedException) as raised:
        register({}, agent="x", reports=[report | {"spec": report["spec"] | {field: value}}])
    assert isinstance(raised.value.exc_info[1], BadInput)
    assert [each.name for each in world.admin.host_list()] == ["t"]
    register({}, agent="x", reports=[report])
    assert [each.name for each in world.admin.host_list()] == ["new", "t"]


@fuzz(8)
@given(random=st.randoms(use_true_random=True), other=_anything)
def test_an_agent_may_be_told_anything(random, other):
    with World(flat(8)) as world:
        world.client.boot(vcpu(image="i"))
        obey = AgentEndpoint(world.agents["a"]).obey
        for number in range(60):
            state = random.choice(["checked", "prepared", "running", "stopped", "dropped"])
            order = msgspec.to_builtins(world.sent[-1]) | {"claim": f"c{number}", "state": state}
            attempt(obey, {}, **mutant({"orders": [order | {"replaces": "c"}]}, random, other))
        world.agents["a"].report()
        world.restart_agent("a")
        assert "running" in world.guests("a")
