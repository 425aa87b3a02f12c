from collections import Counter

from tests.openstack.cloud.nova import HOSTS, at_once

ONE_ON_EACH = [("ACTIVE", host) for host in HOSTS]


def burst(nova, group, count=6):
    """(status, host) of servers that are sent at once, in two flavors."""
    ids = at_once(lambda number: nova.boot(group, flavor=1 + number % 2), range(count))
    servers = nova.settled()
    return sorted((servers[each] for each in ids), key=str)


def held(nova):
    """The allocations that Nova's servers should have."""
    return {server: {host} for server, (_, host) in nova.settled().items() if host}


def test_ten_bursts_of_six_anti_affine_servers_start_on_six_hosts(nova, placement):
    late_checks = nova.late_checks()
    for _ in range(10):
        assert burst(nova, nova.group("anti-affinity")) == ONE_ON_EACH
        assert placement.consumers() == held(nova)
        nova.delete_servers()
    assert nova.late_checks() == late_checks
    assert placement.consumers() == {}
    assert nova.relay.refusals(), "The servers never raced."
    print(f"The ledger refused {len(nova.relay.refusals())} claims.")


def test_without_the_filter_the_race_is_lost_and_older_members_are_learnt(nova, placement):
    """Both are in one test, because a scheduler takes long to restart."""
    late_checks = nova.late_checks()
    with nova.without_filter():
        started = []
        for _ in range(3):
            started.append(sum(s == "ACTIVE" for s, _ in burst(nova, nova.group("anti-affinity"))))
            nova.delete_servers()
        print(f"Without the filter, {started} of six servers started.")
        assert nova.late_checks() > late_checks
        assert not nova.relay.refusals()
        group, older = nova.members(3)
    assert placement.closed_to(group) == set()

    newer = nova.boot(group)
    _, host = nova.settled()[newer]
    assert placement.closed_to(group) == {*older.values(), host}


def test_a_seventh_server_is_refused_by_the_scheduler(nova, placement):
    late_checks = nova.late_checks()
    assert burst(nova, nova.group("anti-affinity"), 7) == [*ONE_ON_EACH, ("ERROR", None)]
    assert nova.late_checks() == late_checks
    assert placement.consumers() == held(nova)


def test_a_burst_keeps_to_max_server_per_host(nova):
    late_checks = nova.late_checks()
    group = nova.group("anti-affinity", max_server_per_host=2)
    assert Counter(burst(nova, group, 10)).most_common(1)[0][1] == 2
    assert {status for status, _ in nova.settled().values()} == {"ACTIVE"}
    assert nova.late_checks() == late_checks


def test_bursts_of_affine_servers_start_on_one_host(nova, placement):
    late_checks = nova.late_checks()
    for _ in range(3):
        # The servers of earlier bursts stay, so the weighers' order changes during a burst.
        ((status, _),) = set(burst(nova, nova.group("affinity")))
        assert status == "ACTIVE"
    assert nova.late_checks() == late_checks
    assert placement.consumers() == held(nova)


def test_an_affine_server_joins_a_member_that_is_not_built_yet(nova):
    late_checks, group = nova.late_checks(), nova.group("affinity")
    nova.boot(host="host3")  # This makes it the weighers' last choice.
    nova.settled()
    nova.relay.reset()
    # Nova learns a server's host when that host's compute takes the server.
    with nova.daemons["host3"].frozen():
        nova.boot(group, host="host3")
        nova.relay.wait_for(1)
        nova.boot(group)
        nova.relay.wait_for(2)
    assert list(nova.settled().values()) == [("ACTIVE", "host3")] * 3
    assert len(nova.relay.refusals()) == 1
    assert nova.late_checks() == late_checks


def test_two_requests_for_three_servers_each_start_on_six_hosts(nova, placement):
    late_checks, group = nova.late_checks(), nova.group("anti-affinity")
    at_once(lambda _: nova.boot(group, min_count=3, max_count=3), range(2))
    assert sorted(nova.settled().values()) == ONE_ON_EACH
    assert nova.late_checks() == late_checks
    assert placement.consumers() == held(nova)


def test_a_claim_on_an_alternate_is_guarded(nova, placement):
    late_checks, (group, members) = nova.late_checks(), nova.members(3)
    first, second, third = sorted(set(HOSTS) - set(members.values()))
    # A server with no group makes a host the weighers' later choice.
    for host in second, third, third:
        nova.boot(host=host)
    nova.settled()
    nova.relay.reset()
    with nova.broken(first):
        with nova.daemons[first].frozen():
            server = nova.boot(group)
            nova.relay.wait_for(1)
            # The rival takes the first alternate, which Nova has chosen already.
            rival = nova.boot(group, host=second)
            nova.relay.wait_for(2)
        servers = nova.settled()
    assert (servers[server], servers[rival]) == (("ACTIVE", third), ("ACTIVE", second))
    assert [each.consumer for each in nova.relay.refusals()] == [server]
    assert nova.late_checks() == late_checks
    assert placement.closed_to(group) == set(HOSTS) - {first}
    assert placement.consumers() == held(nova)
