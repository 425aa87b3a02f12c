"""What a project's member cannot do to, or learn of, the operator's work and other projects'."""

import pytest

from reserver.client import Client
from reserver.errors import Forbidden, NotFound
from reserver.worker.api import policy
from tests.world import flat, vcpu

CHANGES = {
    "confirm": Client.confirm,
    "commit": Client.commit,
    "cancel": Client.cancel,
    "retry": Client.retry,
    "extend": lambda client, id: client.extend(id, 1),
}


@pytest.fixture
def world(make_world):
    return make_world(flat(8, 8))


@pytest.fixture
def members_may_move(monkeypatch):
    monkeypatch.setattr(policy, "_FOR_MEMBERS", policy._FOR_MEMBERS | {"instance_move"})


def context(project):
    return {"project_id": project, "roles": ["member"]}


def member(world, project="p"):
    return Client(world.workers[0], context(project))


@pytest.mark.parametrize("project", ["p", "default"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_member_sees_an_operators_move_but_cannot_change_it(world, change, project):
    member(world, project).boot(vcpu(host="a"))
    (id,) = world.client.evacuate("a", hold=True).reservations
    before = member(world, project).show(id)
    with pytest.raises(Forbidden, match="an operator made"):
        CHANGES[change](member(world, project), id)
    assert world.admin.show(id) == before
    admin = Client(world.workers[0], {"project_id": "ops", "roles": ["admin"]})
    assert admin.commit(id).instances[0].host == "b"


def test_a_member_cancels_its_own_resize_but_not_an_operators(world):
    member(world).boot(vcpu(name="one", host="a"))
    member(world).boot(vcpu(name="two", host="a"))
    world.deaf.add("a")
    own = member(world).instance_resize("one", {"VCPU": 2}, wait=False)
    operators = world.client.instance_resize("two", {"VCPU": 2}, wait=False)
    assert member(world).cancel(own.id).cause == "cancelled"
    with pytest.raises(Forbidden):
        member(world).cancel(operators.id)


def test_a_member_who_may_move_cancels_only_its_own_moves(world, members_may_move):
    member(world).boot(vcpu(name="web", count=2, host="a"))
    world.deaf.add("b")
    (own,) = member(world).instance_move("web-1", wait=False).reservations
    (operators,) = world.client.instance_move("web-2", wait=False).reservations
    assert member(world).cancel(own).cause == "cancelled"
    with pytest.raises(Forbidden):
        member(world).cancel(operators)


def test_a_member_commits_a_hold_that_an_operator_made_for_its_project(world):
    world.client.reserve(vcpu(key="k", project="p"))
    assert member(world).commit("k").state == "committed"


def test_a_token_does_not_find_another_projects_move(world, members_may_move):
    for project in "pq":
        id = member(world, project).boot(vcpu(host="a")).instances[0].id
        arguments = {"ids": [id], "token": "1"}
        moves = world.workers[0].call(context(project), "instance_move", arguments)
        assert [each["instance"] for each in moves["moved"]] == [id]


def test_no_projects_name_makes_its_tokens_the_operators(world):
    world.client.boot(vcpu(host="a"))
    moves = world.workers[0].call({}, "evacuate", {"hosts": ["a"], "hold": True, "token": "1"})
    (id,) = world.workers[0].call(context("move"), "submit", {"requests": [vcpu()], "token": "1"})
    assert id not in moves["reservations"]


@pytest.mark.parametrize("method", ["list", "instance_list"])
def test_a_page_marker_does_not_tell_whether_another_project_has_an_id(world, method):
    booted = member(world, "q").boot(vcpu())
    id = booted.id if method == "list" else booted.instances[0].id
    with pytest.raises(NotFound):
        world.workers[0].call(context("p"), method, {"after": id})


def test_a_member_cannot_free_the_room_of_an_external_instance(world):
    id = "5a3c1e00-0000-4000-8000-000000000201"
    external = {"id": id, "project": "p", "allocations": {"a": {"VCPU": 4}}}
    world.client.fleet_import({"hosts": flat(8), "instances": [external]})
    with pytest.raises(Forbidden, match="imported"):
        member(world).instance_release(id)
    assert world.used()["a"] == 4
    assert world.client.instance_release(id).state == "released"


def test_a_member_cannot_overrule_a_hosts_report_after_a_restore(world):
    member(world).boot(vcpu(key="k"))
    backup = world.back_up()
    member(world).instance_release("k")
    world.restore(backup)
    world.run(30)
    before = world.admin.show("k")
    with pytest.raises(Forbidden, match="operator"):
        member(world).retry("k")
    assert world.admin.show("k") == before


@pytest.mark.parametrize("commit", [lambda c: c.commit("k"), lambda c: c.boot(vcpu(key="k"))])
def test_committing_a_hold_on_a_host_disabled_since_warns(world, commit):
    hold = member(world).reserve(vcpu(key="k"))
    host = hold.instances[0].host
    assert hold.warnings == ()
    world.client.host_disable(host, reason="a private note")
    result = commit(member(world))
    assert result.state == "committed"
    assert result.warnings == (f"host {host} has been disabled since this was placed there",)
