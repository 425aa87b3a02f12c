"""Importing, disabling and auditing hosts."""

import pytest

from reserver.errors import Refused
from tests.world import flat, vcpu


def kinds(world):
    return sorted({each.kind for each in world.admin.audit().findings})


def test_import_is_repeatable_and_leaves_other_hosts_alone(make_world):
    world = make_world(flat(4, 4))
    done = world.admin.fleet_import({"hosts": flat(8)})
    assert (done.added, done.changed, done.unchanged) == ((), ("a",), 0)
    assert world.admin.fleet_import(world.admin.fleet_export()).unchanged == 2
    assert [host.capacity for host in world.admin.host_list()] == [{"VCPU": 8}, {"VCPU": 4}]


def test_a_dry_run_changes_nothing(make_world):
    world = make_world(flat(4))
    assert world.admin.fleet_import({"hosts": flat(8, 8)}, dry_run=True).added == ("b",)
    assert world.admin.fleet_export() == {"hosts": flat(4)}


def test_a_lowered_ceiling_blocks_new_claims_and_shows_in_audit(make_world):
    world = make_world(flat(4))
    world.client.boot(vcpu(3))
    (warning,) = world.admin.fleet_import({"hosts": flat(2)}).warnings
    assert warning.startswith("a VCPU: 3 are in use")
    assert world.client.boot(vcpu()).cause == "no-capacity"
    assert kinds(world) == ["over-ceiling"]


def test_removing_what_is_in_use_refuses_the_whole_import(make_world):
    world = make_world(flat(4))
    world.client.boot(vcpu(name="web"))
    hosts = [{"name": "new", "inventory": {"VCPU": 1}}, {"name": "a", "inventory": {"DISK_GB": 1}}]
    with pytest.raises(Refused, match="'web'"):
        world.admin.fleet_import({"hosts": hosts})
    assert world.admin.fleet_export() == {"hosts": flat(4)}


def test_a_host_disabled_after_it_was_chosen_takes_no_claim(make_world):
    world = make_world(flat(8, 4))

    def disable_first(changes):
        if any(change.deltas for change in changes):
            world.workers[0].before_write = None
            world.admin.host_disable("a", reason="fans")

    world.workers[0].before_write = disable_first
    assert [claim.host for claim in world.client.boot(vcpu()).claims] == ["b"]
    assert world.admin.host_show("a").reason == "fans"
    world.admin.host_enable("a")
    assert world.client.boot(vcpu(8)).state == "committed"


def test_an_agent_registers_a_new_host_and_never_overwrites_an_imported_one(make_world):
    world = make_world(flat(4), books=flat(2, 6))
    assert [host.capacity for host in world.admin.host_list()] == [{"VCPU": 4}, {"VCPU": 6}]
