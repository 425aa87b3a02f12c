"""Real daemons on PostgreSQL and RabbitMQ, raced, killed, frozen and stopped."""

import collections
import contextlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reserver.errors import Unavailable
from tests import services
from tests.integration.cloud import hosts, running, until

ONE = {"resources": {"VCPU": 1}}
SLOTS = [f"slot-{n}" for n in range(10)]
STATES = ["pending", "reserved", "confirming", "confirmed", "committed", "reverting"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A cloud whose two simulators are registered, and stay for the whole module."""
    with running(tmp_path_factory.mktemp("cloud")) as cloud:
        plain = hosts(*SLOTS, vcpus=5, zone="slots") + hosts("plain")
        worker, *_ = cloud.ready(
            cloud.worker(),
            cloud.compute("most", plain + hosts("spare", vcpus=2, zone="pair")),
            cloud.compute("quiet", hosts("quiet", zone="pair")),
        )
        worker.stop(signal.SIGKILL)
        yield cloud


@pytest.fixture
def cloud(fleet):
    """Each test starts the workers that it needs."""
    before = len(fleet.processes)
    yield fleet
    for each in fleet.processes[before:]:
        each.stop(signal.SIGKILL)


def unanswered_reports(cloud):
    virtual_host = cloud.transport_url.rpartition("/")[2]
    command = ["rabbitmqctl", "-s", "list_queues", "-p", virtual_host, "name", "messages"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return int(dict(each.split("\t") for each in lines)["reserver-reports"])


def named(cloud, name):
    return next(each for each in cloud.processes if each.name == name)


def guests_of(cloud, reservation):
    ids = {each.id for each in reservation.instances}
    return [(each["host"], each["state"]) for each in cloud.guests() if each["instance"] in ids]


def settled(client, id):
    def look():
        found = client.show(id)
        return found.state in ("committed", "reverted") and not found.waiting and found

    return until(look, what=f"{id} to settle")


def test_200_parallel_requests_for_50_slots_commit_exactly_50(cloud):
    usual = {"reservation": {"lease": None}}  # the other tests shorten it, to see a takeover soon
    workers = cloud.ready(cloud.worker("a", usual), cloud.worker("b", usual))
    client = cloud.client()
    with ThreadPoolExecutor(200) as pool:
        results = list(pool.map(client.boot, [ONE | {"zone": "slots"}] * 200))
    outcomes = collections.Counter((each.state, each.cause) for each in results)
    assert outcomes == {("committed", None): 50, ("reverted", "no-capacity"): 150}
    guests = collections.Counter((each["host"], each["state"]) for each in cloud.guests(*SLOTS))
    assert guests == {(host, "running"): 5 for host in SLOTS}
    writers = {int(each.history[0].by.rpartition("-")[2]) for each in results}
    assert writers == {each.pid for each in workers}
    assert client.audit().findings == ()


@pytest.mark.parametrize("state", STATES)
def test_a_worker_killed_in_each_state_has_its_work_finished_once(cloud, state):
    script, client = Path(__file__).with_name("doomed_worker.py"), cloud.client()
    doomed, cleanup = cloud.ready(cloud.start("doomed", sys.executable, script), cloud.cleanup())
    key = f"die-in-{state}"
    request = ONE | {"host": "plain", "key": key}

    def send():
        with contextlib.suppress(Unavailable):
            if state == "reverting":
                client.cancel(client.confirm(client.reserve(request).id).id, wait=False)
            elif state in ("reserved", "confirmed"):  # which are stored only as goals
                client.confirm(client.reserve(request).id)
            else:
                client.boot(request, wait=False)

    # Or else cleanup would take over from a worker that is only slow, and it would never die.
    with cleanup.frozen():
        # The call may never be answered, so nothing waits for it.
        threading.Thread(target=send, daemon=True).start()
        assert doomed.wait() == -signal.SIGKILL
        if state in ("reserved", "confirmed"):  # as a caller would, through another worker
            with services.engine(cloud.ledger_url).connect() as db:
                goal = "UPDATE reservations SET goal = 'committed', rev = rev + 1 WHERE key = %s"
                db.exec_driver_sql(goal, (key,))
    ended = settled(client, key)
    last = ended.history[-1]
    if state == "committed":
        assert last.by.endswith(f"-{doomed.pid}")
    else:
        (takeover,) = [each for each in ended.history if "taken over" in each.detail]
        assert takeover.state == state
        assert last.by.endswith(f"-{cleanup.pid}")
    if state == "reverting":
        assert (ended.state, ended.cause) == ("reverted", "cancelled")
        assert guests_of(cloud, ended) == []
    else:
        assert [each.state for each in ended.history].count("committed") == 1
        assert [each.state for each in ended.claims] == ["running"]
        assert guests_of(cloud, ended) == [("plain", "running")]
    assert [each.key for each in client.list()].count(key) == 1
    assert client.audit().findings == ()


def test_a_silent_hosts_share_stays_counted_until_it_answers_the_drop(cloud):
    # Reports are lost between workers. An overdue one must not keep `quiet` from being tried first.
    settings = {"DEFAULT": {"report_interval": 600}, "reservation": {"confirm_timeout": 4}}
    cloud.ready(cloud.worker(settings=settings))
    client = cloud.client(settings)
    with named(cloud, "quiet").frozen():
        id = client.boot({"resources": {"VCPU": 2}, "zone": "pair"}, wait=False).id
        until(lambda: "running" in [each.state for each in client.show(id).claims])
        boot = client.show(id)
        assert boot.state == "committed"
        claims = [(each.host, each.state) for each in boot.claims]
        assert claims == [("quiet", "dropping"), ("spare", "running")]
        (stuck,) = until(lambda: client.list(stuck=True))
        assert stuck.id == boot.id
        assert "quiet" in stuck.waiting.waits_for
        assert client.host_show("quiet").used["VCPU"] == 2
    until(lambda: not client.host_show("quiet").used.get("VCPU"))
    assert guests_of(cloud, boot) == [("spare", "running")]
    assert client.list(stuck=True) == []
    assert client.audit().findings == ()


def test_one_pass_of_cleanup_alone_expires_a_hold(cloud):
    (worker,) = cloud.ready(cloud.worker())
    client = cloud.client()
    hold = client.confirm(client.reserve(ONE | {"host": "plain"}).id)
    assert guests_of(cloud, hold) == [("plain", "prepared")]
    worker.stop(signal.SIGKILL)
    # The deadline comes only now, so that the worker cannot be the one to meet it.
    with services.engine(cloud.ledger_url).connect() as ledger:
        expire = "UPDATE reservations SET expires_at = since, due_at = since WHERE id = %s"
        ledger.exec_driver_sql(expire, (hold.id,))
    assert client.show(hold.id).waiting.stuck
    assert client.show(hold.id).state == "confirmed"
    assert cloud.start("once", "reserver-cleanup", "--once").wait() == 0
    ended = client.show(hold.id)
    assert (ended.state, ended.cause) == ("reverted", "expired")
    assert [each.state for each in ended.claims] == ["dropped"]
    assert guests_of(cloud, hold) == []


def test_each_daemon_exits_0_on_sigterm_and_releases_the_leases_of_its_flows(cloud):
    # A lease longer than any wait here, so that only handing it back lets another go on.
    long = {"reservation": {"lease": 600}}
    worker, agent = cloud.ready(cloud.worker("first", long), cloud.compute("late", hosts("late")))
    client = cloud.client()
    with agent.frozen():
        boot = client.boot(ONE | {"host": "late"}, wait=False)
        until(lambda: client.show(boot.id).state == "confirming")
        assert worker.stop() == 0
        left = client.show(boot.id)
        assert (left.state, left.waiting.owner) == ("confirming", None)
        (cleanup,) = cloud.ready(cloud.cleanup(settings=long))
        until(lambda: client.show(boot.id).waiting.owner)
        assert cleanup.stop() == 0
        assert client.show(boot.id).waiting.owner is None
    (second,) = cloud.ready(cloud.worker("second"))
    assert guests_of(cloud, settled(client, boot.id)) == [("late", "running")]
    with second.frozen():  # so that the agent is told to stop while it waits for a reply
        until(lambda: unanswered_reports(cloud) >= 3)  # one from each simulator
        timeouts = agent.log().count("no reserver-worker answered")
        assert agent.stop() == 0
        assert agent.log().count("no reserver-worker answered") == timeouts
    second.send_signal(signal.SIGTERM)
    for each in (agent, second, worker, cleanup):
        assert each.wait() == 0
        assert "Traceback" not in each.log()
