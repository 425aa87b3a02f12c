"""Changing several hosts at once, filtering the list, and calls that fail or are sent twice."""

import pytest

from reserver.client import Client
from reserver.errors import BadInput, NotFound, Unavailable
from reserver.worker.api import receipts
from reserver.worker.planning import plans
from tests.world import flat, vcpu

GPU = {"name": "gpu", "inventory": {"PGPU": 1}, "traits": ["CUSTOM_FAST", "CUSTOM_OLD"]}
HOSTS = [
    {"name": name, "inventory": {"VCPU": {"total": 4, "allocation_ratio": 2.0}}, **fields}
    for name, fields in {
        "a": {"cell": "c1", "zone": "z1", "rack": "r1", "traits": ["CUSTOM_KEPT", "CUSTOM_OLD"]},
        "b": {"cell": "c1", "zone": "z2", "rack": "r1", "aggregates": ["g"], "children": [GPU]},
        "c": {"cell": "c2", "zone": "z2", "rack": "r2"},
    }.items()
]


def statuses(world):
    return [host.status for host in world.admin.host_list()]


def test_host_set_changes_only_what_it_names(make_world):
    world = make_world(HOSTS)
    changes = {"add_traits": ["CUSTOM_NEW"], "remove_traits": ["CUSTOM_OLD"]}
    done = world.admin.host_set(["a", "b"], **changes, rack="r9", add_aggregates=["ssd"])
    assert [(host.name, host.rack) for host in done] == [("a", "r9"), ("b", "r9")]
    assert world.admin.fleet_export()["hosts"] == [
        HOSTS[0] | {"rack": "r9", "aggregates": ["ssd"], "traits": ["CUSTOM_KEPT", "CUSTOM_NEW"]},
        HOSTS[1]
        | {"rack": "r9", "aggregates": ["g", "ssd"], "traits": ["CUSTOM_NEW"]}
        | {"children": [GPU | {"traits": ["CUSTOM_FAST"]}]},
        HOSTS[2],
    ]
    assert world.admin.host_set("c", zone="z3").zone == "z3"
    assert world.client.boot(vcpu(zone="z3")).instances[0].host == "c"


def test_host_set_counts_a_groups_members_in_their_new_rack(make_world):
    world = make_world(HOSTS)
    group = {"name": "g", "policy": "anti-affinity", "domain": "rack"}
    world.client.boot(vcpu(host="a", group=group))
    world.admin.host_set("a", rack="r2")
    assert world.client.boot(vcpu(group=group)).instances[0].host == "b"
    assert world.settled()


def test_host_set_keeps_a_change_that_came_in_between(make_world):
    world = make_world(flat(4))

    def come_between(_):
        world.workers[0].before_write = None
        world.admin.host_set("a", add_traits=["CUSTOM_FIRST"])

    world.workers[0].before_write = come_between
    done = world.client.host_set("a", add_traits=["CUSTOM_SECOND"])
    assert done.providers[0].traits == ("CUSTOM_FIRST", "CUSTOM_SECOND")


def test_removing_a_trait_that_no_named_host_has_is_pointed_out(make_world):
    done = make_world(HOSTS).admin.host_set("a", remove_traits=["CUSTOM_ODL"])
    assert done.warnings == ("none of these hosts has the trait CUSTOM_ODL",)


@pytest.mark.parametrize(
    ("name", "changes", "error", "words"),
    [
        (["a", "absent"], {"zone": "z"}, NotFound, "no host is named 'absent'"),
        (["a"], {"zone": "z", "add_traits": ["FAST"]}, BadInput, "add_traits: unknown trait"),
        (["a"], {"zone": " "}, BadInput, "zone: must not be empty"),
        (["a"], {"rack": "r" * 201}, BadInput, "rack: is 201 characters long"),
        (["a"], {"add_traits": "CUSTOM_X", "remove_traits": "CUSTOM_X"}, BadInput, "both added"),
        (["a"], {}, BadInput, "name something to change"),
        ([], {"zone": "z"}, BadInput, "name a host"),
    ],
)
def test_a_faulty_host_set_changes_nothing(make_world, name, changes, error, words):
    world = make_world(HOSTS)
    with pytest.raises(error, match=words):
        world.admin.host_set(name, **changes)
    assert world.admin.fleet_export()["hosts"] == HOSTS


def test_hosts_are_disabled_and_enabled_by_name_and_by_rack(make_world):
    world = make_world(HOSTS)
    done = world.admin.host_disable(rack="r1", reason="power")
    assert [(host.name, host.reason) for host in done] == [("a", "power"), ("b", "power")]
    assert statuses(world) == ["disabled", "disabled", "up"]
    assert [host.name for host in world.admin.host_disable("c", rack="r2")] == ["c"]
    assert [host.name for host in world.admin.host_enable(["c", "a", "c"])] == ["c", "a"]
    assert statuses(world) == ["up", "disabled", "up"]
    assert world.admin.host_enable("b").status == "up"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"name": ["a", "absent"]}, NotFound, "no host is named 'absent'"),
        ({"name": "a", "rack": ["r2", "R1"]}, NotFound, "rack 'R1'; did you mean r1"),
        ({}, BadInput, "name a host or a rack"),
    ],
)
def test_no_host_is_disabled_unless_all_are(make_world, arguments, error, words):
    world = make_world(HOSTS)
    with pytest.raises(error, match=words):
        world.admin.host_disable(**arguments)
    assert statuses(world) == ["up"] * 3


def test_the_list_of_hosts_is_filtered_across_pages(make_world):
    world = make_world(HOSTS)
    world.admin.host_disable("c")

    def listed(**filters):
        return "".join(host.name for host in world.admin.host_list(**filters))

    assert (listed(cell="c1"), listed(zone="z2"), listed(rack="r2")) == ("ab", "bc", "c")
    assert (listed(status="up"), listed(status="up", zone="z2"), listed(rack="x")) == (
        "ab",
        "b",
        "",
    )
    page = world.workers[0].call({}, "host_list", {"status": "disabled", "limit": 1})
    assert [host["name"] for host in page] == ["c"]
    with pytest.raises(BadInput, match="'down' is none of up, silent, disabled, fenced"):
        listed(status="down")


class LosesFirstReplies:
    """A channel that sends each call again, as the bus does when a reply is lost."""

    def __init__(self, world, meanwhile=lambda: None):
        self.world, self.meanwhile = world, meanwhile

    def call(self, *call):
        self.world.workers[0].call(*call)
        self.meanwhile()
        return self.world.workers[0].call(*call)


def test_a_repeated_delete_gives_the_first_answer(make_world):
    world = make_world(flat(4, 4))
    assert Client(LosesFirstReplies(world)).host_delete("a").capacity == {"VCPU": 4}
    with pytest.raises(NotFound):
        world.client.host_delete("a")


def test_a_repeated_delete_spares_a_new_host_of_that_name(make_world):
    world = make_world(flat(4))
    Client(LosesFirstReplies(world, lambda: world.add_hosts(flat(8)))).host_delete("a")
    assert world.admin.host_show("a").capacity == {"VCPU": 8}


def test_a_delete_whose_commit_was_not_acknowledged_succeeds(make_world):
    world = make_world(flat(4))
    world.workers[0].writes_twice = True
    assert world.workers[0].call({}, "host_delete", {"name": "a"})["name"] == "a"


def test_repeated_changes_still_say_what_they_did(make_world):
    client = Client(LosesFirstReplies(make_world(HOSTS)))
    done = client.fleet_import({"hosts": flat(4)})
    assert done.changed == ("a",)
    assert "CUSTOM_KEPT" in " ".join(done.warnings)
    assert client.flavor_import({"flavors": [vcpu(name="small")]}).added == ("small",)
    (warning,) = client.host_set("b", remove_traits=["CUSTOM_FAST"]).warnings
    assert warning == "b loses the trait CUSTOM_FAST"


def test_a_result_too_large_for_one_row_is_not_kept(make_world, monkeypatch):
    monkeypatch.setattr(receipts, "_MOST_BYTES", 50)
    world = make_world()
    assert Client(LosesFirstReplies(world)).fleet_import({"hosts": flat(4, 4)}).unchanged == 2
    with world.sql() as ledger:
        assert ledger.execute("SELECT * FROM archive").fetchall() == []


def test_an_evacuation_that_cannot_be_planned_leaves_the_hosts_as_they_were(
    make_world, monkeypatch
):
    def fail(*_):
        raise BadInput("the plug-in is broken")

    world = make_world(flat(4, 4, 4))
    world.client.boot(vcpu(host="a"))
    world.admin.host_disable("b", reason="fans")
    monkeypatch.setattr(plans, "for_instances", fail)
    with pytest.raises(BadInput, match=r"^the plug-in is broken$"):
        world.client.evacuate(["a", "b"])
    assert [host.reason for host in world.admin.host_list()] == [None, "fans", None]


@pytest.mark.parametrize("writes", [1, 2])
def test_an_evacuation_that_is_cut_short_says_what_is_left(make_world, writes):
    world = make_world(flat(4, 4))
    world.client.boot(vcpu(host="a"))
    worker, done = world.workers[0], []

    def cut_off(_):
        done.append(None)
        worker.cut_off = len(done) >= writes

    worker.after_write = cut_off
    with pytest.raises(Unavailable, match=r"the hosts stay disabled.*run the command again"):
        world.client.evacuate("a")
    worker.after_write, worker.cut_off = None, False
    assert statuses(world) == ["disabled", "up"]
    world.run(60)
    world.client.evacuate("a")
    assert world.used() == {"a": 0, "b": 1}
