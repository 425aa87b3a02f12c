"""Real agents that share a name, or change it."""

import contextlib
import shutil
import sqlite3

import pytest

from tests.integration.cloud import hosts, running, until

REFUSED = "this agent is refused for host"
FIVE = {"resources": {"VCPU": 1}, "count": 5, "name": "vm"}


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with running(tmp_path_factory.mktemp("identity")) as cloud:
        cloud.ready(cloud.start("worker", "reserver-worker", "--debug"))
        yield cloud


def column(path, query):
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as db:
        return [value for (value,) in db.execute(query)]


def test_a_second_agent_starts_nothing_takes_no_order_and_says_why(cloud):
    (first,), client = cloud.ready(cloud.compute("first", hosts("h"))), cloud.client()
    boot = client.boot(FIVE | {"host": "h"})
    folder = cloud.folder / "copy/agents/simulated-h"
    shutil.copytree(
        cloud.state_path / "agents/simulated-h", folder, ignore=shutil.ignore_patterns("guests.*")
    )
    others = [
        cloud.compute(
            name, hosts("h"), {"DEFAULT": {"state_path": cloud.folder / name, "debug": True}}
        )
        for name in ("empty", "copy")
    ]
    # If the two ask at the same moment, one is told why only at its next try.
    why = f"{REFUSED} h, and waits: a second agent asks for 'h'"
    for each in others:
        until(lambda each=each: why in each.log() or each.is_ready())
    for instance in boot.instances[:4]:
        client.instance_release(instance.id)
    until(lambda: len(cloud.guests("h")) == 1)

    (finding,) = client.audit().findings
    assert (finding.kind, finding.subject) == ("agent-conflict", "h")
    assert client.boot({"resources": {"VCPU": 1}, "host": "h"}).state == "reverted"
    for each in others:
        assert why in each.log()
        assert not each.is_ready()
        assert each.stop() == 0
        guests = cloud.folder / each.name / "agents/simulated-h/guests.sqlite"
        assert column(guests, "SELECT claim FROM guests") == []
    until(lambda: client.host_show("h").status == "up")

    journals = (folder, cloud.state_path / "agents/simulated-h")
    secrets = [
        column(each / "journal.sqlite", "SELECT identity FROM identities")[0] for each in journals
    ]
    assert len(set(secrets)) == 2
    assert not any(secret in each.log() for secret in secrets for each in cloud.processes)
    first.stop()


def test_a_simulator_keeps_its_guests_through_renames_and_a_new_order_of_its_hosts(cloud):
    (agent,), client = cloud.ready(cloud.compute("rack", hosts("a", "b"))), cloud.client()
    for host in "ab":
        client.boot({"resources": {"VCPU": 1}, "host": host})
    claims = sorted(each["claim"] for each in cloud.guests("a", "b"))
    agent.stop()

    client.host_rename("a", "a2")
    (agent,) = cloud.ready(cloud.compute("rack", hosts("a2", "b2")))
    assert "`reserver host rename b b2`" in agent.log()
    assert "b2" not in [each.name for each in client.host_list()]
    client.host_rename("b", "b2")
    until(lambda: client.host_show("b2").status == "up")
    agent.stop()

    (agent,) = cloud.ready(cloud.compute("rack", hosts("b2", "a2")))
    assert REFUSED not in agent.log()
    assert sorted(each["claim"] for each in cloud.guests("a", "b", "a2", "b2")) == claims
    for host in ("a2", "b2"):
        client.instance_release(client.instance_list(host=host)[0].id)
    until(lambda: not cloud.guests("a", "b", "a2", "b2"))
    assert client.audit().findings == ()
