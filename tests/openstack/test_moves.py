"""Two members of a group of five move at once, and only one of the six hosts is free for them."""

import pytest

from tests.integration.cloud import until
from tests.openstack.cloud.nova import HOSTS, MOVES


class Race:
    def __init__(self, nova, placement):
        self.nova, self.placement, self.late_checks = nova, placement, nova.late_checks()
        self.group, self.hosts = nova.members(5)
        (self.free,) = set(HOSTS) - set(self.hosts.values())
        self.winner, self.loser = list(self.hosts)[:2]
        self.source = self.hosts[self.winner]

    def run(self, move):
        """The free host's compute stands still, so Nova's own filter takes that host for free."""
        nova = self.nova
        nova.relay.reset()
        # Otherwise a resize, and even a cold migration, could stay on its own host.
        with nova.disabled(self.source, self.hosts[self.loser]), nova.daemons[self.free].frozen():
            nova.act(self.winner, *MOVES[move])
            until(lambda: any(each.method == "PUT" for each in nova.relay.writes), 240, "the claim")
            nova.act(self.loser, *MOVES[move])
            until(nova.relay.refusals, 240, "the refusal")
        for server in self.winner, self.loser:
            nova.finished(server)
        assert [each.consumer for each in nova.relay.refusals()] == [self.loser]
        self.hosts[self.winner] = self.free

    def check(self):
        assert {key: host for key, (_, host) in self.nova.settled().items()} == self.hosts
        assert self.placement.consumers() == {key: {host} for key, host in self.hosts.items()}
        assert self.placement.closed_to(self.group) == set(self.hosts.values())
        assert self.nova.late_checks() == self.late_checks


@pytest.mark.parametrize(
    ("move", "ending"), [("migrate", "confirm"), ("resize", "confirm"), ("resize", "revert")]
)
def test_cold_moves(nova, placement, move, ending):
    race = Race(nova, placement)
    race.run(move)
    # The server may still go back, so both of its hosts are closed to the others.
    assert placement.closed_to(race.group) == set(HOSTS)
    getattr(nova, ending)(race.winner)
    if ending == "revert":
        race.hosts[race.winner] = race.source
    race.check()


def test_live_migrations(nova, placement):
    race = Race(nova, placement)
    race.run("live-migrate")
    # Nova frees the source after it has reported the end of the migration.
    until(lambda: len(placement.consumers()) == 5, 240, "the source to be freed")
    race.check()


def test_evacuations(nova, placement):
    race = Race(nova, placement)
    with nova.down(race.source, race.hosts[race.loser]):
        nova.daemons[race.source].kill()
        try:
            race.run("evacuate")
            # The dead host keeps its share until its compute returns and deletes the old copy.
            assert placement.consumers()[race.winner] == {race.source, race.free}
            assert placement.closed_to(race.group) == set(HOSTS)
        finally:
            nova.restart(race.source)
        race.check()


@pytest.mark.parametrize("ending", ["confirm", "revert"])
def test_a_member_is_resized_on_its_own_host_when_no_other_is_free(nova, placement, ending):
    group, hosts = nova.members(6)
    server = next(iter(hosts))
    nova.act(server, *MOVES["resize"])
    nova.finished(server)
    assert nova.settled()[server] == ("VERIFY_RESIZE", hosts[server])
    getattr(nova, ending)(server)
    assert placement.consumers() == {key: {host} for key, host in hosts.items()}
    (allocation,) = placement.call("GET", f"/allocations/{server}")["allocations"].values()
    assert allocation["resources"]["VCPU"] == (2 if ending == "confirm" else 1)
    assert placement.closed_to(group) == set(HOSTS)


def test_an_affine_server_is_resized_in_place(nova, placement):
    _, hosts = nova.members(2, "affinity")
    server = next(iter(hosts))
    nova.act(server, *MOVES["resize"])
    nova.finished(server)
    nova.confirm(server)
    assert nova.settled() == {key: ("ACTIVE", host) for key, host in hosts.items()}
    assert placement.consumers() == {key: {host} for key, host in hosts.items()}
