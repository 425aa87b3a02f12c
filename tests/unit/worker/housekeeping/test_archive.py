"""The live tables follow the live load."""

import pytest

from reserver.errors import NotFound
from reserver.model import limits
from reserver.worker.housekeeping import archive
from tests.world import flat, vcpu

DAY = 24 * 3600 * 1000


def rows(world):
    with world.sql() as ledger:
        tables = ("reservations", "instances", "claims", "archive WHERE project != ''")
        return [ledger.execute(f"SELECT count(*) FROM {each}").fetchone()[0] for each in tables]


def archive_after(world, days):
    world.ms += days * DAY
    world.run()
    while archive.archive_some(world.ledger, world.timeouts):
        pass


def test_the_live_tables_follow_the_live_load_and_keys_go_with_their_reservations(make_world):
    world = make_world(flat(8, 8))
    world.client.boot(vcpu(name="stays"))
    world.client.boot(vcpu(key="gone"))
    world.client.instance_move("gone")
    gone = world.client.show("gone")
    world.client.instance_release("gone")
    world.client.boot(vcpu(99))
    archive_after(world, 6)
    assert rows(world) == [4, 2, 3, 0]

    archive_after(world, 2)
    assert rows(world) == [1, 1, 1, 3]
    *history, last = world.admin.show(gone.id).history
    assert (tuple(history), last.detail) == (gone.history, "archived")
    with pytest.raises(NotFound, match="archived"):
        world.client.cancel(gone.id)
    with pytest.raises(NotFound):
        world.admin.show("gone")
    assert world.client.boot(vcpu(key="gone")).id != gone.id
    assert world.settled()


def test_nothing_is_archived_before_its_host_has_heard_of_the_drop(make_world):
    world = make_world(flat(8))
    world.client.boot(vcpu(name="vm"))
    world.power_off("a")
    world.client.host_fence("a")
    world.client.instance_release("vm")
    archive_after(world, 30)
    assert rows(world) == [1, 1, 1, 0]
    world.admin.host_unfence("a")
    world.restart_agent("a")
    world.run(2)
    archive_after(world, 8)
    assert rows(world) == [0, 0, 0, 1]


def test_the_archive_goes_in_bounded_batches(make_world, monkeypatch):
    monkeypatch.setattr(archive, "BATCH", 4)
    world = make_world()
    world.client.boot_many([vcpu()] * 6)
    world.ms += 8 * DAY
    assert archive.archive_some(world.ledger, world.timeouts)
    assert rows(world) == [2, 0, 0, 4]


def groups(world):
    with world.sql() as ledger:
        queries = ("instance_groups", "counters WHERE scope LIKE 'group:%'")
        return [ledger.execute(f"SELECT count(*) FROM {each}").fetchone()[0] for each in queries]


def member(name, policy="anti-affinity", **fields):
    return vcpu(group={"name": name, "policy": policy}, **fields)


def test_a_group_with_no_member_leaves_the_ledger_and_one_with_a_member_stays(make_world):
    world = make_world(flat(8, 8))
    world.client.boot(member("stays"))
    for each in world.client.boot(member("goes", count=2)).instances:
        world.client.instance_release(each.id)
    archive_after(world, 6)
    assert groups(world) == [2, 3]

    archive_after(world, 2)
    assert groups(world) == [1, 1]
    assert world.client.boot(member("stays", count=2)).cause == "no-capacity"
    assert world.client.boot(member("goes", "affinity", count=2)).state == "committed"
    assert world.settled()


def test_a_groups_counts_by_host_leave_with_it(make_world):
    world = make_world(flat(8, 8))
    group = {"name": "g", "policy": "soft-anti-affinity", "domain": "zone"}
    for each in world.client.boot(vcpu(count=2, group=group)).instances:
        world.client.instance_release(each.id)
    by_host = "SELECT count(*) FROM counters WHERE scope LIKE 'apart:%'"
    assert world.store.sql.execute(by_host).fetchone()[0] == 2
    archive_after(world, 8)
    assert world.store.sql.execute(by_host).fetchone()[0] == 0


def test_a_group_that_is_joined_just_before_its_removal_stays(make_world, monkeypatch):
    world = make_world(flat(8))
    world.client.instance_release(world.client.boot(member("g")).instances[0].id)
    world.ms += 8 * DAY
    world.run()
    write = world.ledger.write

    def join_first(changes):
        monkeypatch.undo()
        assert world.client.boot(member("g")).state == "committed"
        return write(changes)

    monkeypatch.setattr(world.ledger, "write", join_first)
    archive.archive_some(world.ledger, world.timeouts)
    assert groups(world) == [1, 1]
    assert world.settled()


def test_a_token_that_is_used_again_after_its_archiving_is_archived_again(make_world):
    world = make_world()
    for amount in (1, 2):
        id = world.workers[0].call({}, "boot", {"request": vcpu(amount), "token": "same"})["id"]
        created = world.admin.show(id).created_at
        archive_after(world, 8)
        assert rows(world) == [0, 0, 0, 1]
        assert world.admin.show(id).created_at == created


@pytest.mark.parametrize("method", ["list", "instance_list"])
def test_a_list_gives_each_row_once_though_a_page_s_last_row_is_archived(
    make_world, monkeypatch, method
):
    world = make_world(flat(8))
    for name in ("first", "second", "third"):
        world.client.boot(vcpu(key=name))
    listed = getattr(world.client, method)()
    call = world.workers[0].call

    def archive_between_pages(context, name, arguments):
        if arguments.get("after"):
            monkeypatch.setattr(world.workers[0], "call", call)
            world.client.instance_release("second")
            archive_after(world, 8)
        return call(context, name, arguments)

    monkeypatch.setattr(limits, "BATCH", 2)
    monkeypatch.setattr(world.workers[0], "call", archive_between_pages)
    assert getattr(world.client, method)() == listed
    with pytest.raises(NotFound, match="after"):
        call({}, method, {"after": listed[1].id})
