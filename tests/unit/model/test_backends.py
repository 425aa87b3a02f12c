"""An external host or claim is counted, and never ordered about."""

from tests.world import flat, vcpu

THEIRS = "0b0e6f52-7c1d-4a5e-9d53-2f4f6a1c9e01"


def make_external(world, host):
    with world.sql() as db:
        change = "backend = 'external', agent = NULL, shape = shape + 1, rev = rev + 1"
        db.execute(f"UPDATE hosts SET {change} WHERE id = ?", (host,))
    world.power_off(host)


def test_no_boot_goes_to_an_external_host(make_world):
    world = make_world(flat(8, 1))
    assert world.client.explain(vcpu()).hosts == ("a",)
    make_external(world, "a")
    first, second = world.client.boot_many([vcpu(), vcpu()])
    assert [claim.host for claim in first.claims] == ["b"]
    assert (second.state, second.claims) == ("reverted", ())


def test_an_external_host_is_never_silent(make_world):
    world = make_world(flat(1, 1))
    make_external(world, "a")
    world.power_off("b")
    world.run(world.settings.service_down_time + 1)
    assert [host.status for host in world.admin.host_list()] == ["up", "silent"]
    assert world.admin.overview().silent_hosts == ("b",)


def test_an_external_instance_on_an_agents_host_gets_no_order_even_after_a_restore(make_world):
    world = make_world(flat(4, 4))
    fleet = {"hosts": flat(4), "instances": [{"id": THEIRS, "allocations": {"a": {"VCPU": 3}}}]}
    world.admin.fleet_import(fleet)
    assert world.restore(world.back_up()).claims == 0
    world.run(60)
    assert world.used() == {"a": 3, "b": 0}
    assert "it was imported" in world.client.instance_move(THEIRS).failed[0].reason

    assert world.client.instance_release(THEIRS).state == "released"
    assert world.used() == {"a": 0, "b": 0}
    world.admin.fleet_import(fleet)
    assert world.admin.instance_show(THEIRS).state == "running"
    assert world.sent == []
