"""Runs the manual's example of an API service, both when it succeeds and when parts fail."""

import runpy
from pathlib import Path

import pytest

from tests.world import Crash, flat, vcpu

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "etc/examples/api_service.py"))
create_server, NotCreated, TTL = (EXAMPLE[n] for n in ("create_server", "NotCreated", "TTL"))


class Backend:
    def __init__(self, meanwhile=lambda: None):
        self.made, self.meanwhile = set(), meanwhile

    def ensure(self, owner, instance, host):
        self.made.add((owner, instance, host))
        self.meanwhile()

    def remove(self, owner):
        self.made = {each for each in self.made if each[0] != owner}


def fail_once(error):
    errors = [error]

    def fail():
        if errors:
            raise errors.pop()

    return fail


@pytest.fixture
def world(make_world):
    return make_world(flat(8, 4))


def assert_served(world, instances, backends):
    assert list(instances) == world.client.instance_list()
    assert {each.state for each in instances} == {"running"}
    for backend in backends:
        assert backend.made == {(each.reservation, each.id, each.host) for each in instances}


def assert_nothing_is_left(world, backends):
    assert not any(each.made for each in backends)
    assert world.used() == {"a": 0, "b": 0}
    assert world.settled()


def test_slow_work_keeps_its_hold_and_a_repeated_call_creates_nothing_twice(world):
    backends = [Backend(lambda: world.run(TTL * 0.9)) for _ in range(2)]
    instances = create_server(world.client, backends, "k", vcpu(count=2))
    assert create_server(world.client, backends, "k", vcpu(count=2)) == instances
    assert_served(world, instances, backends)


def test_ports_are_made_on_the_host_that_confirmed(world):
    world.hypervisor.broken.add((world.client.explain(vcpu()).hosts[0], "prepare"))
    instances = create_server(world.client, backends := [Backend()], "k", vcpu())
    assert len(world.client.show("k").claims) == 2
    assert_served(world, instances, backends)


def test_a_repeated_call_continues_after_a_crash(world):
    backends = [Backend(fail_once(Crash())), Backend()]
    with pytest.raises(Crash):
        create_server(world.client, backends, "k", vcpu())
    assert_served(world, create_server(world.client, backends, "k", vcpu()), backends)


def test_a_repeated_call_cleans_up_if_the_hold_has_expired(world):
    backends = [Backend(fail_once(Crash()))]
    with pytest.raises(Crash):
        create_server(world.client, backends, "k", vcpu())
    world.run(TTL + 5)
    with pytest.raises(NotCreated, match="expired"):
        create_server(world.client, backends, "k", vcpu())
    assert_nothing_is_left(world, backends)


@pytest.mark.parametrize("cause", ["cancelled", "expired", "no-capacity"])
def test_a_failure_leaves_nothing(world, cause):
    trouble = {"cancelled": fail_once(OSError("no volume")), "expired": lambda: world.run(TTL + 5)}
    backends = [Backend(), Backend(trouble.get(cause))]
    with pytest.raises(NotCreated, match=cause):
        create_server(world.client, backends, "k", vcpu(9 if cause == "no-capacity" else 1))
    assert_nothing_is_left(world, backends)


def test_a_failure_does_not_undo_what_a_concurrent_call_committed(world):
    def concurrent_call_commits():
        backend.meanwhile = lambda: None
        create_server(world.client, [backend], "k", vcpu())
        raise OSError("timed out")

    backend = Backend(concurrent_call_commits)
    assert_served(world, create_server(world.client, [backend], "k", vcpu()), [backend])
