"""What the audit makes of each thing that a healthy Nova can say."""

import pytest

from tests.placement.inprocess import stamp, uuid_of

DAY = 24 * 3600 * 1000


def write(cloud, name, held, **fields):
    """As an import or another service does: no stamp, and no hand-over."""
    allocations = {uuid_of(host): {"resources": each} for host, each in held.items()}
    body = cloud.consumer(name) | {"allocations": allocations} | fields
    cloud.must("PUT", f"/allocations/{uuid_of(name)}", body, version=38 if fields else 37)


def kinds(world):
    return [each.kind for each in world.admin.audit().findings]


@pytest.fixture(params=["linked", "imported"])
def moved(request, cloud):
    """The migration "move" holds a, and the server "vm" holds b."""
    if request.param == "linked":
        cloud.claim("vm", "a")
        cloud.hand_over("vm", "move")
    else:
        write(cloud, "move", {"a": {"VCPU": 1}})
    cloud.claim("vm", "b")


@pytest.mark.parametrize("archived", [False, True])
def test_a_leak_is_reported_and_then_freed_with_its_reason(cloud, nova, world, archived):
    for name in ("vm", "gone"):
        cloud.claim(name, "a", stamp(name))
        nova.groups.add(name)
    nova.server("vm", "a")
    if not archived:
        nova.server("gone", "a", "deleted")
    (found,) = world.admin.audit().findings
    assert (found.kind, found.subject) == ("leaked-allocation", uuid_of("gone"))
    assert (found.fixed, found.help, cloud.usages("a")) == (
        False,
        "reserver audit --fix",
        {"VCPU": 2},
    )
    assert [each.fixed for each in world.admin.audit(fix=True).findings] == [True]
    assert (cloud.usages("a"), kinds(world)) == ({"VCPU": 1}, [])
    why = "Nova has no such server or migration" if archived else "Nova has deleted its server"
    event = world.admin.list()[-1].history[-1]
    assert (event.by, event.detail) == ("audit", f"the audit freed it, because {why}")
    assert world.admin.instance_show(uuid_of("gone")).reason == event.detail
    assert cloud.claim("next", "a", stamp("gone")).status == 204


def test_freeing_a_leak_can_end_another_finding(cloud, nova, world, audit):
    cloud.claim("gone", {"a": {"VCPU": 8}})
    cloud.put("a", "inventories", {"VCPU": {"total": 4}})
    assert kinds(world) == ["over-ceiling", "leaked-allocation"]
    assert audit("gone") == {"gone": "leaked"}


@pytest.mark.parametrize(
    ("node", "state", "task", "holding", "empty"),
    [
        ("a", "active", None, None, "missing"),
        ("a", "stopped", None, None, "missing"),
        ("a", "soft-delete", None, None, "missing"),
        ("a", "shelved", None, None, "missing"),
        ("a", "error", None, None, "missing"),
        ("a", "active", "deleting", None, None),
        ("a", "building", "spawning", None, None),
        (None, "building", "scheduling", None, None),
        (None, "building", None, None, None),
        (None, "shelved_offloaded", "unshelving", None, None),
        (None, "shelved_offloaded", None, "misplaced", None),
        (None, "error", None, "misplaced", None),
        ("b", "active", None, "misplaced", "missing"),
        ("b", "active", "rebuilding", None, None),
    ],
)
def test_a_server_that_exists_is_never_freed(cloud, nova, audit, node, state, task, holding, empty):
    cloud.claim("holding", "a")
    cloud.claim("emptied", "a")
    cloud.delete("emptied")
    expected = {"holding": holding, "emptied": empty, "never": empty}
    for name in expected:
        nova.server(name, node, state, task)
    assert audit(*expected) == {name: kind for name, kind in expected.items() if kind}


def test_old_work_is_reported_and_never_freed(cloud, nova, audit, world, moved):
    cloud.claim("stuck", "c")
    nova.server("stuck", None, "building", "scheduling")
    nova.server("vm", "a", task="migrating")
    nova.migration("move", "vm", "a", "running", "live-migration")
    assert audit("stuck", "vm", "move") == {}
    world.ms += 400 * DAY
    nova.server("vm", "a", task="migrating")  # Nova has touched this one just now.
    assert audit("stuck", "vm", "move") == {"stuck": "unsettled", "move": "unsettled"}


def test_a_resize_may_wait_to_be_confirmed_for_any_time(nova, audit, world, moved):
    nova.server("vm", "b", "resized")
    nova.migration("move", "vm", "a", "finished", "resize")
    world.ms += 400 * DAY
    assert audit("vm", "move") == {}


@pytest.mark.parametrize(
    ("status", "state", "task", "kind"),
    [
        ("queued", "active", None, None),
        ("post-migrating", "active", None, None),
        ("confirming", "active", None, None),
        ("a-newer-status", "active", None, None),
        ("reverted", "resized", "resize_reverting", None),
        ("confirmed", "resized", None, None),
        ("completed", "active", "migrating", None),
        ("confirmed", "active", None, "leaked"),
        ("completed", "active", None, "leaked"),
        ("error", "active", None, "leaked"),
        ("error", "error", None, "unsettled"),
    ],
)
def test_a_migration_is_freed_only_once_it_is_over(nova, audit, moved, status, state, task, kind):
    nova.server("vm", "b", state, task)
    nova.migration("move", "vm", "a", status)
    for number in range(4):  # These fill the first pages.
        nova.migration(f"later{number}", "vm", "a", "error")
    assert audit("vm", "move") == ({"move": kind} if kind else {})


@pytest.mark.parametrize("status", ["error", "failed", "cancelled", "reverted", "completed"])
def test_a_migration_that_alone_counts_its_guest_is_kept(cloud, nova, audit, moved, status):
    nova.server("vm", "a")
    nova.migration("move", "vm", "a", status)
    assert audit("vm", "move") == {"vm": "misplaced", "move": "unsettled"}
    cloud.delete("vm")
    assert audit("vm", "move") == {"vm": "missing", "move": "unsettled"}


def test_a_failed_resize_in_place_keeps_the_old_size_counted(cloud, nova, audit, moved):
    cloud.claim("vm", "a")
    nova.server("vm", "a")
    nova.migration("move", "vm", "a", "error", "resize")
    assert audit("vm", "move") == {"move": "unsettled"}


@pytest.mark.parametrize("archived", [False, True])
def test_a_deleted_server_and_its_migration_are_both_freed(nova, audit, moved, archived):
    if not archived:
        nova.server("vm", "b", "deleted")
        nova.migration("move", "vm", "a", "finished")
    assert audit("vm", "move") == {"vm": "leaked", "move": "leaked"}


def test_a_hidden_migration_is_kept(nova, audit, moved):
    nova.server("vm", "b", "resized")
    nova.migration("move", "vm", "a", "finished", hidden=True)
    assert audit("vm", "move") == {"move": "unsettled"}


def test_a_resize_between_cells_has_two_records_and_is_no_finding(cloud, nova, audit, moved):
    cloud.claim("vm", "c")
    cloud.claim("gone", "a")
    nova.server("vm", "c", "resized")
    for cell in ("cell1", "cell2"):
        nova.migration("move", "vm", "a", "finished", "resize", cell=cell, number=0)
    assert audit("vm", "move", "gone") == {"gone": "leaked"}


def test_a_server_that_got_its_allocation_back_is_not_taken_for_a_migration(cloud, nova, audit):
    write(cloud, "move", {"a": {"VCPU": 1}})
    cloud.hand_over("move", "vm")
    nova.server("vm", "b", mapped=False)
    assert audit("vm", "move") == {"vm": "unsettled"}


@pytest.mark.parametrize(
    ("status", "deleted_service", "found"),
    [
        ("done", False, {}),
        ("completed", False, {"vm": "misplaced"}),
        ("done", True, {"vm": "misplaced"}),
    ],
)
def test_an_evacuated_server_holds_its_source_until_that_returns(
    cloud, nova, audit, status, deleted_service, found
):
    cloud.claim("vm", "a")
    cloud.evacuate("vm", "b")
    nova.hypervisor("a", deleted_service=deleted_service)
    nova.server("vm", "b")
    nova.migration("tombstone", "vm", "a", status, "evacuation")
    assert audit("vm") == found


def test_children_pools_and_bare_metal_nodes_are_no_finding(cloud, nova, audit):
    cloud.provider("a_gpu", "a", VGPU=1)
    cloud.provider("pool", traits=["MISC_SHARES_VIA_AGGREGATE"], DISK_GB=10)
    cloud.claim("vm", {"a": {"VCPU": 1}, "a_gpu": {"VGPU": 1}, "pool": {"DISK_GB": 1}})
    nova.server("vm", "a")
    for node in "bc":
        nova.hypervisor(node, service="ironic")
        cloud.claim(f"on-{node}", node)
        nova.server(f"on-{node}", node)
    assert audit("vm", "on-b", "on-c") == {}
    assert sum("with_servers" in query for _, query in nova.calls) == 2


def test_consumers_that_may_not_be_novas_are_kept(cloud, nova, audit):
    cloud.provider("other", VCPU=4)
    cloud.provider("a_fpga", "a", FPGA=1)
    write(cloud, "typed", {"a": {"VCPU": 1}}, consumer_type="RESERVATION")
    write(cloud, "elsewhere", {"other": {"VCPU": 1}})
    write(cloud, "device", {"a_fpga": {"FPGA": 1}})
    write(cloud, "deleted", {"other": {"VCPU": 1}})
    nova.server("deleted", None, "deleted")
    found = audit("typed", "elsewhere", "device", "deleted")
    assert found == {"elsewhere": "unsettled", "device": "unsettled", "deleted": "leaked"}


def test_beside_zun_only_what_is_known_to_be_novas_is_freed(cloud, nova, audit):
    nova.catalog.append("container")
    write(cloud, "container", {"a": {"VCPU": 1}})
    write(cloud, "typed", {"a": {"VCPU": 1}}, consumer_type="INSTANCE")
    cloud.claim("stamped", "a", stamp("group"))
    found = audit("container", "typed", "stamped")
    assert found == {"container": "unsettled", "typed": "leaked", "stamped": "leaked"}


def test_a_server_without_a_mapping_is_kept_although_nova_says_404(cloud, nova, audit):
    cloud.claim("vm", "a")
    nova.server("vm", "b", mapped=False)
    assert audit("vm") == {"vm": "unsettled"}


def test_a_deleted_group_is_forgotten_and_no_longer_binds_an_evacuation(cloud, nova, world):
    for name, host, group in (("one", "a", "old"), ("two", "b", "old"), ("kept", "a", "live")):
        cloud.claim(name, host, stamp(group))
        nova.server(name, host)
    nova.groups.add("live")
    assert (kinds(world), cloud.evacuate("one", "b").status) == (["deleted-group"], 409)
    (found,) = world.admin.audit(fix=True).findings
    assert (found.subject, found.fixed) == (f"group {uuid_of('old')} of Nova", True)
    assert (kinds(world), cloud.evacuate("one", "b").status) == ([], 204)
    assert cloud.claim("new", "a", stamp("live")).status == 409


def test_servers_that_agree_cost_no_call_of_their_own(cloud, nova, audit):
    nova.hypervisor("without-service", deleted_service=True)  # This thins a page.
    nova.nodes["c"] = nova.nodes.pop("c")
    nova.nodes["b"] = nova.nodes.pop("b")
    assert audit() == {}
    calls = len(nova.calls)
    for number in range(12):
        cloud.claim(f"vm{number}", "abc"[number % 3])
        nova.server(f"vm{number}", "abc"[number % 3])
    assert (audit(), len(nova.calls)) == ({}, 2 * calls)
