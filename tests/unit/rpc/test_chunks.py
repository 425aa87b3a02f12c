"""No message grows with the fleet. The limit is made small here, so a small fleet passes it."""

import hashlib
import itertools
import json
import uuid

import msgspec
import pytest
from oslo_messaging import ExpectedException

from reserver.client import Client
from reserver.errors import BadInput, Forbidden, Unavailable
from reserver.model import limits
from reserver.model.specs.host import parse_fleet
from reserver.rpc import callers, chunks, endpoints
from reserver.rpc.bus import Unanswered
from reserver.worker.housekeeping import archive
from tests.world import Crash, flat, vcpu

LIMIT = 2000
LARGEST = LIMIT + 500  # with the context and the envelope


class Bus:
    """Gives each call to the next worker, as JSON, and notes the length of every message."""

    def __init__(self, world):
        served = [
            endpoints.of_worker(each.api, each.ledger, late_ms=25_000) for each in world.workers
        ]
        self._served, self.lengths, self.methods = itertools.cycle(served), [], []
        self.after_call = lambda method: None

    def call(self, topic, server, context, method, arguments, *_):
        endpoint = next(self._served)[topic == callers.REPORTS]
        context, arguments = self._carry([context, arguments])
        self.methods.append(method)
        try:
            reply = getattr(endpoint, method)(context, **arguments)
        except ExpectedException as error:
            raise error.exc_info[1] from None
        self.after_call(method)
        return self._carry(reply)

    def _carry(self, message):
        text = json.dumps(message, separators=(",", ":"))
        self.lengths.append(len(text))
        return json.loads(text)


@pytest.fixture
def world(make_world, monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", LIMIT)
    return make_world(flat(200, 200), workers=2)


@pytest.fixture
def bus(world):
    return Bus(world)


@pytest.fixture
def client(bus):
    return Client(callers.BusChannel(bus))


def noise(*parts):
    """Text that compresses badly."""
    return hashlib.sha256(repr(parts).encode()).hexdigest().upper()


def fleet(size=100):
    names = [f"host-{noise(n)}" for n in range(size)]
    return {
        "hosts": [{"name": name, "inventory": {"VCPU": 4}} for name in names],
        "instances": [
            {"id": str(uuid.UUID(int=n)), "allocations": {name: {"VCPU": 1}}}
            for n, name in enumerate(names)
        ],
    }


def stored_chunks(world):
    return world.store.sql.execute("SELECT count(*) FROM chunks").fetchone()[0]


def assert_small(world, bus):
    assert max(bus.lengths) <= LARGEST
    assert "chunk_drop" in bus.methods  # so something was too large even when compressed
    assert stored_chunks(world) == 0


def test_a_fleet_is_imported_and_exported_in_small_messages(world, bus, client):
    result = client.fleet_import(fleet())
    assert (result.added, result.instances) == (tuple(h["name"] for h in fleet()["hosts"]), 100)
    assert client.fleet_export() == msgspec.json.decode(
        msgspec.json.encode(world.admin.fleet_export())
    )
    assert client.host_list() == world.admin.host_list()
    assert_small(world, bus)


def test_flavors_travel_in_small_messages(world, bus, client):
    flavors = [vcpu(name=noise(n)) for n in range(100)]
    assert len(client.flavor_import({"flavors": flavors}).added) == 100
    assert client.flavor_list() == world.admin.flavor_list()
    assert_small(world, bus)


def test_an_audits_findings_travel_in_small_messages(world, bus, client):
    world.admin.fleet_import(fleet())
    world.store.sql.execute("UPDATE counters SET used = 3 WHERE scope LIKE 'host:host-%'")
    findings = client.audit().findings
    assert len(findings) == 100
    assert findings == world.admin.audit().findings
    assert_small(world, bus)


def test_a_gang_is_booted_shown_and_moved_in_small_messages(world, bus, client):
    world.admin.host_disable("b")
    gang = client.boot(vcpu(count=60))
    assert [gang] == [client.show(gang.id)] == client.list() == world.admin.list()
    assert client.instance_list() == world.admin.instance_list()
    assert len(client.host_show("a").instances) == 60
    world.admin.host_enable("b")
    assert client.evacuate("a", plan=True) == world.client.evacuate("a", plan=True)
    assert len(client.evacuate("a").moved) == 60
    assert world.guests("b") == ["running"] * 60
    assert_small(world, bus)


def test_a_batch_of_large_requests_travels_in_small_messages(world, bus, client):
    requests = [vcpu(image="".join(noise(n, m) for m in range(10))) for n in range(20)]
    assert [each.state for each in client.boot_many(requests)] == ["committed"] * 20
    assert client.replay(requests).committed == 20
    assert_small(world, bus)


def test_orders_travel_in_small_messages(world, monkeypatch):
    messages, send = [], world.send
    monkeypatch.setattr(world, "send", lambda *letter: (messages.append(letter[1]), send(*letter)))
    assert world.client.boot(vcpu(count=30, host="a", image="i" * 300)).state == "committed"
    assert max(len(msgspec.json.encode(each)) for each in messages) <= LARGEST
    assert max(map(len, messages)) > 1


def test_an_agent_registers_and_reports_in_small_messages(world, bus):
    world.client.boot(vcpu(count=100, host="a"))
    world.upstream = callers.BusReporter(bus, 3)
    world.restart_agent("a")
    world.agents["a"].report()
    assert {"register", "report"} <= set(bus.methods)
    assert_small(world, bus)
    assert world.client.boot(vcpu(host="a")).state == "committed"
    assert world.settled()


def test_a_fault_in_the_last_row_of_a_large_import_changes_nothing(world, client):
    faulty = fleet()
    faulty["hosts"][-1]["inventory"] = {"VCPU": {"total": 4, "allocation_ratio": float("nan")}}
    with pytest.raises(BadInput, match=r"hosts\[99\].*allocation_ratio.*got nan"):
        client.fleet_import(faulty)
    assert [each.name for each in world.admin.host_list()] == ["a", "b"]
    assert stored_chunks(world) == 0


def test_a_large_call_is_held_to_the_policy(world, bus):
    member = Client(callers.BusChannel(bus), {"project_id": "p", "roles": ["member"]})
    with pytest.raises(Forbidden):
        member.fleet_import(fleet())
    assert stored_chunks(world) == 0


def test_a_caller_that_dies_half_way_imports_nothing_and_its_chunks_expire(world, bus, client):
    def die(method):
        if bus.methods.count("chunk_put") == 2:
            raise Crash

    bus.after_call = die
    with pytest.raises(Crash):
        client.fleet_import(fleet())
    assert [each.name for each in world.admin.host_list()] == ["a", "b"]
    for minutes, left in (59, 2), (2, 0):
        world.ms += minutes * 60_000
        archive.archive_some(world.ledger, world.timeouts)
        assert stored_chunks(world) == left


def test_an_import_that_has_lost_a_chunk_changes_nothing(world, bus, client):
    def lose_the_first(method):
        if bus.methods == ["chunk_put"]:
            world.store.sql.execute("DELETE FROM chunks")

    bus.after_call = lose_the_first
    with pytest.raises(Unavailable, match=r"no longer in the ledger.*make the call again"):
        client.fleet_import(fleet())
    assert [each.name for each in world.admin.host_list()] == ["a", "b"]


def test_every_message_of_a_large_import_may_be_repeated(world, bus, client):
    def lose_every_other_reply(method):
        if len(bus.methods) % 2:
            raise Unanswered("no answer")

    bus.after_call = lose_every_other_reply
    assert len(client.fleet_import(fleet()).added) == 100
    assert bus.methods[::2] == bus.methods[1::2]
    assert len(parse_fleet(client.fleet_export())) == 102
    assert len(world.admin.instance_list()) == 100


def test_a_caller_that_knows_nothing_of_chunks_gets_its_whole_reply(world, bus):
    assert (
        len(bus.call(callers.WORKERS, None, {}, "fleet_import", {"fleet": fleet()})["added"]) == 100
    )
    assert len(bus.call(callers.WORKERS, None, {}, "fleet_export", {})["hosts"]) == 102
    assert stored_chunks(world) == 0


@pytest.mark.parametrize("envelope", [{"id": "x", "stored": 0, "last": "AAAA"}, {"id": 1}, None])
def test_a_damaged_envelope_is_bad_input(bus, envelope):
    with pytest.raises(BadInput, match=chunks.KEY):
        bus.call(callers.WORKERS, None, {}, "fleet_import", {chunks.KEY: envelope})


def test_arguments_beyond_the_limit_are_refused_before_any_is_sent(bus, client, monkeypatch):
    monkeypatch.setattr(limits, "CALL_BYTES", 2**20)
    with pytest.raises(BadInput, match="fleet_import: its arguments are over 1 MiB"):
        client.fleet_import({"hosts": ["h" * 2**20]})
    assert bus.methods == []
