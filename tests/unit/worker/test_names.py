"""What an id, a key or a name stands for, and that no call reaches anything else."""

import pytest

from reserver.client import Client
from reserver.errors import BadInput, NotFound
from reserver.model import ids
from tests.world import flat, vcpu

CHANGES = {
    "confirm": Client.confirm,
    "commit": Client.commit,
    "cancel": Client.cancel,
    "retry": Client.retry,
    "extend": lambda client, id: client.extend(id, 1),
    "release": Client.instance_release,
    "move": Client.instance_move,
    "resize": lambda client, id: client.instance_resize(id, {"VCPU": 2}),
}


@pytest.fixture
def world(make_world):
    return make_world(flat(32, 32))


def live(world):
    return sorted((each.project, each.name) for each in world.admin.instance_list())


@pytest.mark.parametrize("length", [2, 6])
def test_a_gangs_name_wins_over_a_prefix_and_its_members_are_listed(world, length):
    name = world.client.boot(vcpu(project="other")).instances[0].id[:length]
    gang = world.client.boot(vcpu(name=name, count=2, project="web"))
    with pytest.raises(BadInput) as raised:
        world.client.instance_release(name)
    for each in gang.instances:
        assert f"{each.name!r} ({each.id})" in str(raised.value)
    assert len(live(world)) == 3
    assert world.client.show(name).id == gang.id


def test_a_gang_is_found_by_name_after_its_first_member_has_gone(world):
    gang = world.client.boot(vcpu(name="web", count=2))
    world.client.instance_release("web-1")
    assert world.client.show("web").id == gang.id
    with pytest.raises(BadInput, match="web-2"):
        world.client.instance_release("web")


def test_a_numbered_name_alone_makes_no_gang(world):
    world.client.boot(vcpu(name="web-1"))
    with pytest.raises(NotFound):
        world.client.instance_release("web")


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_made_through_a_short_prefix(world, change):
    make = world.client.boot if change in ("move", "resize") else world.client.reserve
    made = make(vcpu())
    for id in (made.id, made.instances[0].id):
        with pytest.raises(NotFound, match="at least 6 characters"):
            CHANGES[change](world.client, id[:5])
        assert world.client.show(id[:5]) == made
    assert len(world.admin.list()) == 1
    CHANGES[change](world.client, made.id[:6])
    assert world.admin.list() != [made]


def test_a_prefix_of_a_reservation_and_of_anothers_instance_is_ambiguous(world, monkeypatch):
    hold, new = world.client.reserve(vcpu()), ids.new
    monkeypatch.setattr(ids, "new", lambda: hold.id[:8] + new()[8:])
    world.client.reserve(vcpu())
    for change in ("cancel", "release"):
        with pytest.raises(BadInput, match="could mean"):
            CHANGES[change](world.client, hold.id[:8])


@pytest.mark.parametrize(
    "own",
    [
        vcpu(key="web", name="front"),
        vcpu(name="web", count=2),
        vcpu(99, name="web"),
        vcpu(99, name="web", queue_for=60),
    ],
    ids=["key", "gang", "refused", "queued"],
)
def test_another_projects_name_never_wins_over_ones_own(world, own):
    world.client.boot(vcpu(name="web", project="other"))
    made = world.client.boot(own, wait=False)
    world.run(1)
    assert world.client.show("web").id == made.id
    if "key" in own:
        assert world.client.instance_release("web").name == "front"
    else:
        with pytest.raises((BadInput, NotFound)):
            world.client.instance_release("web")
    assert ("other", "web") in live(world)


def test_many_namesakes_do_not_hide_ones_own(world):
    world.client.boot(vcpu(name="web"))
    world.client.instance_release("web")
    world.client.boot(vcpu(name="web", project="live"))
    for _ in range(20):
        gone = world.client.boot(vcpu(name="web", project="busy"))
        world.client.instance_release(gone.instances[0].id)
    assert world.client.instance_release("web").project == "default"


def test_an_administrators_own_project_comes_before_the_default_one(world):
    admin = Client(world.workers[0], {"project_id": "ops", "roles": ["admin"]})
    world.client.boot(vcpu(name="web"))
    admin.boot(vcpu(name="web"))
    admin.instance_release("web")
    assert live(world) == [("default", "web")]


@pytest.mark.parametrize("change", ["cancel", "release"])
def test_a_key_in_one_project_and_a_name_in_another_are_ambiguous(world, change):
    world.client.reserve(vcpu(key="web", name="front", project="p"))
    world.client.reserve(vcpu(name="web", project="q"))
    with pytest.raises(BadInput, match=r"could mean .*'p'.*'q'"):
        CHANGES[change](world.client, "web")
    assert len(live(world)) == 2


def test_a_whole_id_is_never_taken_for_a_name(world):
    id = world.client.boot(vcpu(project="p")).instances[0].id
    world.client.boot(vcpu(name=id, key=id))
    assert world.client.instance_release(id).project == "p"


@pytest.mark.parametrize("change", ["confirm", "commit", "cancel", "retry", "extend"])
def test_a_call_given_one_member_says_that_it_acts_on_the_gang(world, change):
    world.client.reserve(vcpu(name="web", count=2))
    (warning,) = CHANGES[change](world.client, "web-2").warnings
    assert "'web-2'" in warning
    assert "acts on the whole gang: web-1, web-2" in warning
    assert CHANGES[change](world.client, "web").warnings == ()


def test_the_warning_outlasts_a_long_wait(world):
    world.client.reserve(vcpu(name="web", count=2, host="a"))
    world.deaf.add("a")
    assert "whole gang" in world.client.commit("web-1").warnings[0]


def test_an_instances_name_points_out_the_move_that_it_does_not_stand_for(world):
    world.client.boot(vcpu(name="web", host="a"))
    (move,) = world.client.evacuate("a", hold=True).reservations
    result = world.client.cancel("web")
    assert (result.kind, world.admin.show(move).state) == ("boot", "reserved")
    assert move in result.warnings[0]
