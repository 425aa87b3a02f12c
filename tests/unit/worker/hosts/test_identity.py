"""Only one machine serves a host, whatever other agents are given its name."""

import logging

import pytest
from msgspec.structs import replace

from reserver.compute.journal import Journal
from reserver.errors import Unavailable
from tests.unit.worker.hosts.machines import Machines
from tests.world import Crash, flat, vcpu

FIVE = ["running"] * 5
CONFLICT = [("agent-conflict", "a")]
COPIES = {
    "nothing": {},
    "the state folder": {"journal": True},
    "the guests": {"guests": True},
    "the whole machine": {"journal": True, "guests": True},
}


@pytest.fixture
def world():
    with Machines(flat(8, 2)) as world:
        world.client.boot(vcpu(count=5, host="a", name="vm"))
        yield world


@pytest.fixture
def first(world):
    return world.machines["a"]


class Through:
    """A Reporter that passes each registration through a function."""

    def __init__(self, real, register):
        self.report = real.report
        self.register = lambda agent, reports: register(real.register, agent, reports)


class Released:
    """Makes an agent's calls as release 0.1.0 made them."""

    def __init__(self, real):
        self._real = real

    def register(self, agent, reports):
        return self._real.register(agent, self._plain(reports))

    def report(self, agent, reports):
        return self._real.report(agent, self._plain(reports))

    def _plain(self, reports):
        return [replace(r, identity=None, location=None, next_identity=None) for r in reports]


@pytest.mark.parametrize("copied", COPIES)
def test_a_second_agent_starts_nothing_and_closes_the_host_until_it_stops(
    world, first, copied, caplog
):
    second = first.copy(**COPIES[copied]).start()
    world.run(100)
    assert (first.guests(), first.refusal) == (FIVE, None)
    assert "running" not in second.guests()
    assert "a second agent asks for 'a' while the host's own still reports" in second.refusal
    assert caplog.messages == [f"this agent is refused for host a, and waits: {second.refusal}"]
    assert [(f.kind, f.subject, f.detail) for f in world.findings()] == [
        ("agent-conflict", "a", second.refusal)
    ]
    host = world.admin.host_show("a")
    assert (host.status, host.reason) == ("disabled", second.refusal)
    assert world.admin.instance_show("vm-1").host_status == "disabled"
    assert world.admin.overview().cells[0].hosts == {"disabled": 1, "up": 1}
    assert world.client.boot(vcpu(3)).state == "reverted"

    world.client.instance_release("vm-1")
    world.run(30)
    assert first.guests() == FIVE[1:]
    second.stop()
    world.run(26)
    assert world.kinds() == []
    assert world.client.boot(vcpu(3)).instances[0].host == "a"


@pytest.mark.parametrize("copied", ["nothing", "the state folder"])
def test_a_machine_without_the_guests_takes_a_silent_host_only_after_a_fence(world, first, copied):
    second = first.copy(**COPIES[copied])
    first.stop()
    world.run(100)
    second.start()
    world.run(100)
    assert (second.guests(), world.kinds()) == ([], CONFLICT)
    assert "`reserver host fence a` and then `reserver host unfence a`" in second.refusal
    assert world.admin.host_show("a").status == "silent"

    first.reboot()
    world.admin.host_fence("a")
    world.admin.host_unfence("a")
    world.run(30)
    assert (second.guests(), second.refusal, world.kinds()) == (FIVE, None, [])
    first.start()
    world.run(100)
    assert (first.guests(), second.guests()) == (["stopped"] * 5, FIVE)
    assert world.kinds() == CONFLICT


def test_a_copy_of_the_machine_goes_stale_so_that_a_later_silence_does_not_let_it_in(world, first):
    second = first.copy(journal=True, guests=True).start()
    world.run(15)
    first.stop()
    world.run(200)
    assert second.guests() == ["stopped"] * 5
    assert "does not run the host's guests" in second.refusal
    assert first.start().refusal is None


def test_an_old_copy_does_not_take_a_host_whose_answer_to_a_start_was_lost(world):
    first, hold = world.machines["b"], world.client.reserve(vcpu(host="b"))
    world.client.confirm(hold.id)
    second = first.copy(journal=True, guests=True)
    first.start()
    world.mute.add("b")
    world.client.commit(hold.id, wait=False)
    world.run(1)
    first.stop()
    world.run(40)
    second.start()
    world.run(40)
    assert (first.guests(), second.guests()) == (["running"], ["stopped"])


def test_an_old_identity_is_refused_even_where_it_came_from(world, first):
    old = first.copy(journal=True)
    old.journal.location = first.journal.location
    first.start()
    old.start()
    world.run(30)
    assert (old.guests(), world.kinds()) == ([], CONFLICT)


def test_two_agents_do_not_take_an_empty_host_from_each_other(world):
    first = world.machines["b"]
    second = first.copy().start()
    for _ in range(10):
        world.run(7)
        assert (first.agent.refused, second.agent.refused) == (False, True)
    first.stop()
    world.run(40)
    assert world.client.boot(vcpu(host="b")).state == "committed"
    assert (second.guests(), world.kinds()) == (["running"], [])


@pytest.mark.parametrize("lose_journal", [False, True])
def test_a_host_that_reboots_gets_its_guests_back(world, first, lose_journal):
    first.reboot()
    if lose_journal:
        first.journal = Journal(None)
    first.start()
    world.run(40)
    assert (first.guests(), first.refusal, world.kinds()) == (FIVE, None, [])


@pytest.mark.parametrize("reboots", [False, True])
@pytest.mark.parametrize("ledger_has_it", [False, True])
def test_a_crash_during_a_registration_recovers_by_itself(world, first, ledger_has_it, reboots):
    def crash(register, agent, reports):
        if ledger_has_it:
            register(agent, reports)
        raise Crash

    first.reporter = Through(world.upstream, crash)
    for _ in range(3):
        with pytest.raises(Crash):
            first.start()
    # With one guest gone, nothing but its identity speaks for it.
    first.hypervisor.db.execute("DELETE FROM guests WHERE rowid = 1")
    first.reporter = None
    (first.reboot() if reboots else first).start()
    world.run(40)
    assert (first.guests(), world.kinds()) == (FIVE, [])


def test_a_delayed_registration_neither_brings_back_an_identity_nor_looks_like_a_conflict(
    world, first
):
    sent = []

    def remember(register, agent, reports):
        sent.append((agent, reports))
        return register(agent, reports)

    first.reporter = Through(world.upstream, remember)
    first.start()
    first.journal = Journal(None)
    first.start()
    world.run(40)
    first.start()
    *delayed, _ = sent
    for call in delayed:
        assert [each.epoch for each in world.upstream.register(*call)] == [None]
    assert world.kinds() == []
    assert world.client.boot(vcpu(host="a")).state == "committed"
    assert len(sent) == len(delayed) + 1


def test_a_restored_ledger_takes_its_agent_back_but_not_a_second_one(world, first):
    backup = world.back_up()
    first.start()
    for number in range(1, 6):
        world.client.instance_release(f"vm-{number}")
    first.reboot()
    world.run(100)
    world.restore(backup)
    assert first.copy().start().agent.refused
    assert not first.start().agent.refused


def test_an_agent_of_the_first_release_works_until_its_host_has_an_identity(world, first):
    old = first.copy()
    old.reporter = Released(world.upstream)
    old.start("c").start()
    assert world.client.boot(vcpu(host="c")).state == "committed"
    new = old.copy().start()
    assert new.agent.refused
    new.stop()

    old.journal.db.execute("DELETE FROM identities")
    old.reporter = None
    assert not old.start().agent.refused
    other = old.copy()
    other.reporter = Released(world.upstream)
    with pytest.raises(Unavailable, match=r"of release 0\.1\.0 asks for 'c'"):
        other.start()
    world.run(30)
    assert (old.guests(), other.guests()) == (["running"], [])


@pytest.mark.parametrize("name", ["A", "a.example.org", "imported"])
def test_a_busy_agent_under_another_name_is_refused_and_names_the_remedy(world, first, name):
    world.admin.fleet_import({"hosts": [{"name": "imported", "inventory": {"VCPU": 8}}]})
    first.journal = Journal(None)
    first.start(name)
    world.run(100)
    assert "has guests of the host 'a'" in first.refusal
    assert f"`reserver host rename a {name}`" in first.refusal
    assert ("`reserver host delete imported`" in first.refusal) == (name == "imported")
    statuses = {each.name: each.status for each in world.admin.host_list()}
    assert (statuses, world.kinds()) == ({"a": "silent", "b": "up", "imported": "silent"}, CONFLICT)

    if name == "imported":
        world.admin.host_delete(name)
    world.admin.host_rename("a", name)
    world.run(10)
    assert (first.refusal, first.guests(), world.kinds()) == (None, FIVE, [])
    assert (world.admin.host_show(name).status, world.used()[name]) == ("up", 5)


def test_the_identity_is_replaced_at_each_registration_and_only_the_journal_has_it(
    world, first, caplog
):
    caplog.set_level(logging.DEBUG, "reserver")
    seen = []

    def remember(register, agent, reports):
        seen.extend([reports, replies := register(agent, reports)])
        return replies

    first.reporter = Through(world.upstream, remember)
    identities = {first.start().journal.identity("a") for _ in range(3)}
    first.copy(journal=True).start()
    shown = [seen, caplog.text, world.findings(), world.admin.host_show("a")]
    shown.append(list(world.store.sql.iterdump()))
    assert len(identities) == 3
    assert [each for each in identities if each in repr(shown)] == []


@pytest.mark.parametrize("name", ["B", "b.example.org"])
def test_an_idle_agent_does_not_add_its_host_again_under_another_spelling(world, name):
    machine = world.machines["b"].start(name)
    assert list(world.used()) == ["a", "b"]
    assert f"`reserver host rename b {name}`" in machine.refusal
    world.admin.host_rename("b", name)
    world.run(10)
    assert (machine.refusal, world.admin.host_show(name).status) == (None, "up")
