"""What an operator's calls may do to external hosts and to consumers."""

import pytest

from reserver.client import Client
from reserver.daemon import metrics
from reserver.errors import BadInput, Forbidden, Refused
from reserver.model.specs.host import NOVA_DISABLED, SHARES
from reserver.worker.housekeeping import notifications
from tests.placement.inprocess import stamp, uuid_of
from tests.world import flat, vcpu

VM = uuid_of("vm")
HOST = {"name": "own", "inventory": {"VCPU": 8}}


def rows(world):
    tables = ("hosts", "providers", "instances", "claims", "counters", "reservations")
    with world.sql() as ledger:
        return [ledger.execute(f"SELECT * FROM {each}").fetchall() for each in tables]


REFUSED = {
    "service set --disable a": lambda c: c.host_disable("a"),
    "service set --enable a": lambda c: c.host_enable("a"),
    "service set --down a": lambda c: c.host_fence("a"),
    "service set --up a": lambda c: c.host_unfence("a"),
    "service delete": lambda c: c.host_delete("b"),
    "follows that of its root": lambda c: c.host_rename("a", "z"),
    "trait set": lambda c: c.host_set("a", add_traits="CUSTOM_X"),
    "set traits": lambda c: c.host_set("a", remove_traits="CUSTOM_X"),
    "aggregate add host": lambda c: c.host_set("a", add_aggregates="x"),
    "server evacuate": lambda c: c.evacuate("a"),
    "server migrate": lambda c: c.evacuate("a", plan=True),
    "server resize": lambda c: c.instance_resize(VM, {"VCPU": 2}),
    "with --external": lambda c: c.fleet_import({"hosts": flat(9)}),
    "'b' is an external": lambda c: c.fleet_import({"hosts": [HOST | {"uuid": uuid_of("b")}]}),
    "'c' is an external": lambda c: c.fleet_import({"hosts": [HOST | {"uuid": uuid_of("gpu")}]}),
    "only records what Nova did": lambda c: c.cancel(VM),
    "no step to take": lambda c: c.retry(c.show(VM).id, reason="why"),
    "`openstack server` commands": lambda c: c.commit(VM),
    "instance release": lambda c: c.extend(VM, 60),
}


@pytest.mark.parametrize("advice", REFUSED)
def test_what_is_novas_to_change_is_refused_with_what_to_do_instead(cloud, world, advice):
    cloud.claim("vm", "a")
    cloud.provider("gpu", parent="c", VGPU=1)
    before = rows(world)
    with pytest.raises(Refused, match=advice):
        REFUSED[advice](world.client)
    assert rows(world) == before


def test_a_consumer_is_not_moved_and_no_fleet_file_takes_it_over(cloud, world):
    cloud.claim("vm", "a")
    world.add_hosts([HOST])
    (failed,) = world.client.instance_move(VM).failed
    assert "openstack server migrate" in failed.reason
    taken = {"id": VM, "project": "p", "allocations": {"own": {"VCPU": 1}}}
    with pytest.raises(BadInput, match="is a consumer"):
        world.client.fleet_import({"hosts": [HOST], "instances": [taken]})


def test_our_own_guests_never_go_to_external_hosts(cloud, world):
    assert "only external hosts" in world.client.boot(vcpu()).reason
    assert "--external" in world.client.explain(vcpu()).reason
    assert "--external" in world.client.capacity(vcpu()).reason
    world.add_hosts([HOST])
    assert "'a' is an external host" in world.client.boot(vcpu(host="a")).reason
    assert world.client.boot(vcpu(name="mine")).instances[0].host == "own"
    assert (
        "'a' is an external host" in world.client.instance_move("mine", host="a").failed[0].reason
    )
    assert world.client.evacuate("own").moved == ()
    with pytest.raises(Refused, match="an external host is already named"):
        world.client.host_rename("own", "a")


@pytest.mark.parametrize("spec", [{"name": "a"}, {"uuid": uuid_of("a")}])
def test_no_agent_registers_an_external_host(cloud, world, spec):
    before = rows(world)
    world.add_hosts([], books=[HOST | spec])
    world.run(30)
    (refusal,) = (why for each in world.agents.values() for why in each.refusals.values())
    assert "the external host 'a'" in refusal
    assert rows(world) == before


def test_a_zone_and_a_rack_may_be_set_and_outlast_novas_changes(cloud, world):
    cloud.claim("vm", "a")
    world.client.host_set(["a", "b"], zone="z1", rack="r1")
    cloud.put("a", "traits", ["HW_CPU_X86_AVX2"])
    assert [each.name for each in world.client.host_list(zone="z1", rack="r1")] == ["a", "b"]
    assert world.client.capacity(vcpu(), by="zone", external=True).domains == {"": 4, "z1": 7}
    assert cloud.findings() == []


def test_releasing_a_leaked_migration_frees_its_room_its_link_and_its_group_slot(cloud, world):
    cloud.claim("vm", "a", stamp("g"))
    cloud.hand_over("vm", "migration")
    cloud.claim("vm", "b", stamp("g"))
    assert cloud.claim("other", "a", stamp("g")).status == 409
    for _ in range(2):
        released = world.client.instance_release(uuid_of("migration"))
        assert (released.state, released.host) == ("released", "a")
        assert "an operator freed" in released.reason
    assert world.client.instance_show(VM).consumer.migrations == ()
    assert cloud.usages("a") == {"VCPU": 0}
    assert cloud.claim("other", "a", stamp("g")).status == 204
    assert (cloud.findings(), world.sent) == ([], [])

    cloud.claim("migration", "c")
    assert world.client.instance_show(released.id).reason is None


def test_a_projects_member_may_not_free_its_servers_room_or_survey_the_hosts(cloud, world):
    cloud.claim("vm", "a")
    member = Client(world.workers[0], {"project_id": "p", "roles": ["member"]})
    assert member.instance_show(VM).host == "a"
    with pytest.raises(Forbidden, match="openstack server delete"):
        member.instance_release(VM)
    with pytest.raises(Forbidden, match="only an operator"):
        member.capacity(vcpu(), external=True)


def test_a_quota_never_touches_a_consumer_and_says_so(cloud, world):
    cloud.claim("vm", "a")
    quota = world.client.quota_set("p", {"VCPU": 0, "INSTANCES": 0})
    assert "does not count Nova's servers" in quota.warnings[0]
    assert cloud.claim("second", "a").status == 204
    assert world.client.explain(vcpu(project="p"), external=True).fits
    assert (set(world.client.quota_show("p").used.values()), cloud.findings()) == ({0}, [])


def test_listeners_and_metrics_tell_a_migration_from_a_deletion(cloud, world):
    cloud.claim("vm", "a", stamp("g"))
    world.ledger.notifies, sent, registry = True, [], metrics.Registry()
    cloud.hand_over("vm", "migration")
    notifications.send_some(world.ledger, sent.append, 15_000)
    payloads = (each.payload["reserver_object.data"] for each in sent)
    (server,) = (each for each in payloads if each["id"] == VM)
    assert (server["state"], server["consumer"]["migrations"]) == (
        "released",
        [uuid_of("migration")],
    )
    cloud.claim("vm", "b", stamp("g"))
    cloud.claim("other", "b")
    registry.register(metrics.LedgerGauges(world.admin.overview))
    kinds = ({"kind": each} for each in ("server", "migration"))
    assert [registry.get_sample_value("reserver_consumers", each) for each in kinds] == [2, 1]


def test_a_restore_puts_no_consumer_in_quarantine(cloud, world):
    cloud.claim("vm", "a")
    result = world.restore(world.back_up())
    assert (result.claims, result.external) == (0, 3)
    assert (cloud.claim("second", "a").status, cloud.findings()) == (204, [])


def test_explain_and_capacity_on_external_hosts_follow_placements_rules(cloud, world):
    world.add_hosts([HOST | {"inventory": {"VCPU": 64}}])
    cloud.provider("ceph", traits=[SHARES], DISK_GB=50)
    cloud.provider("n")
    for node in ("n0", "n1"):
        cloud.provider(node, parent="n", VCPU=4)
    for each in ("ceph", "a", "b"):
        cloud.put(each, "aggregates", [uuid_of("x")])
    cloud.put("c", "traits", [NOVA_DISABLED])
    cloud.claim("vm", "a", stamp("g"))

    def count(request):
        return world.client.capacity(request, external=True).count

    assert count(vcpu()) == 15
    assert count({"resources": {"VCPU": 1, "DISK_GB": 20}}) == 2
    assert count(vcpu(group={"name": uuid_of("g"), "policy": "anti-affinity"})) == 2
    found = world.client.explain(vcpu(6), external=True)
    assert (found.fits, found.would_fit) == (False, vcpu(4))

    cloud.request_id = "req-1"
    assert cloud.candidates(f"resources=VCPU:6&root_required=!{NOVA_DISABLED}") == []
    assert cloud.api.failures.flush(20)
    assert world.client.show("req-1").reason == found.reason
