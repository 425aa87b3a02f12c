"""All processes of reserver-placement get SIGKILL while a member of a group moves."""

import itertools

import pytest

from tests.integration.cloud import until
from tests.openstack.cloud.nova import MOVES

# The methods of Nova's writes in each move. The first POST hands the source to the migration, the
# first PUT claims the target, and the third write gives one of the two up.
WRITES = {
    "migrate": ["POST", "PUT", "PUT"],
    "resize": ["POST", "PUT", "POST"],
    "live-migrate": ["POST", "PUT", "PUT"],
    "evacuate": ["PUT"],
}


class Move:
    """A cold migration is confirmed, and a resize is reverted."""

    def __init__(self, nova, kind):
        self.nova, self.kind, self.late_checks = nova, kind, nova.late_checks()
        self.group, hosts = nova.members(2)
        (self.server, self.source), (self.other, self.others_host) = hosts.items()
        nova.relay.reset()

    def source_out_of_use(self):
        return (self.nova.down if self.kind == "evacuate" else self.nova.disabled)(self.source)

    def run(self):
        nova = self.nova
        nova.act(self.server, *MOVES[self.kind])
        nova.finished(self.server)
        if nova.settled()[self.server][0] == "VERIFY_RESIZE":
            (nova.confirm if self.kind == "migrate" else nova.revert)(self.server)
        # Nova frees the source of a live migration after it has reported the end.
        until(self._has_written_all, 240, "Nova's last write")

    def _has_written_all(self):
        writes = self.nova.relay.writes
        return len(writes) == len(WRITES[self.kind]) or any(not each.status for each in writes)

    def outcome(self, placement):
        """The server's status and host, and who has allocations where. The group must be apart."""
        servers, consumers = self.nova.settled(), placement.consumers()
        status, host = servers[self.server]
        assert servers[self.other] == ("ACTIVE", self.others_host)
        assert consumers.pop(self.other) == {self.others_host}
        held = set().union(*consumers.values())
        assert host in held
        assert self.others_host not in held
        assert placement.closed_to(self.group) == {*held, self.others_host}
        assert self.nova.late_checks() == self.late_checks

        def place(name):
            return "source" if name == self.source else "target"

        migrations = self.nova.call("GET", f"/os-migrations?instance_uuid={self.server}")
        names = {each["uuid"]: "migration" for each in migrations["migrations"]}
        names[self.server] = "server"
        allocations = [
            f"{names[key]}@{place(each)}" for key in consumers for each in consumers[key]
        ]
        return f"{status}@{place(host)}", " ".join(sorted(allocations))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("migrate", ("ACTIVE@target", "server@target")),
        ("resize", ("ACTIVE@source", "server@source")),
        ("live-migrate", ("ACTIVE@target", "server@target")),
        ("evacuate", ("ACTIVE@target", "server@source server@target")),
    ],
)
def test_a_move_ends_as_usual_if_the_server_restarts_before_each_write(
    nova, placement, kind, expected
):
    def restart_first(_method, send):
        placement.kill()
        placement.start()
        return send()

    move = Move(nova, kind)
    with move.source_out_of_use():
        nova.relay.intercept = restart_first
        move.run()
        assert [each.method for each in nova.relay.writes] == WRITES[kind]
        nova.relay.reset()
        assert move.outcome(placement) == expected


# What Nova leaves behind if a write of its own is lost, or is stored but never answered.
UNTIL_THE_CLAIM = [
    (0, "lost", ("ACTIVE@source", "server@source")),
    (0, "stored", ("ACTIVE@source", "migration@source")),
    (1, "lost", ("ACTIVE@source", "migration@source")),
    (1, "stored", ("ACTIVE@source", "migration@source server@target")),
]
CASES = [
    *((kind, *each) for kind in ("migrate", "resize", "live-migrate") for each in UNTIL_THE_CLAIM),
    # Nova only logs that it could not reach the service to free a source.
    ("migrate", 2, "lost", ("ACTIVE@target", "migration@source server@target")),
    ("migrate", 2, "stored", ("ACTIVE@target", "server@target")),
    ("resize", 2, "lost", ("ACTIVE@source", "migration@source server@target")),
    ("resize", 2, "stored", ("ACTIVE@source", "server@source")),
    ("live-migrate", 2, "lost", ("ACTIVE@target", "migration@source server@target")),
    ("live-migrate", 2, "stored", ("ACTIVE@target", "server@target")),
    ("evacuate", 0, "lost", ("ERROR@source", "server@source")),
    ("evacuate", 0, "stored", ("ERROR@source", "server@source server@target")),
]


@pytest.mark.parametrize(("kind", "write", "fate", "expected"), CASES)
def test_the_group_stays_apart_if_the_server_dies_in_a_write(
    nova, placement, kind, write, fate, expected
):
    """Nova gets no answer to that write, and none to its attempts to clean up."""
    numbers, killed = itertools.count(), []

    def kill(method, send):
        if next(numbers) != write:
            return send()
        if fate == "stored":
            send()
        placement.kill()
        killed.append(method)
        return None

    move = Move(nova, kind)
    with move.source_out_of_use():
        nova.relay.intercept = kill
        try:
            move.run()
        finally:
            nova.relay.reset()
            placement.kill()
            placement.start()
        assert killed == [WRITES[kind][write]]
        assert move.outcome(placement) == expected
