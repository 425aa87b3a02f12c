import pytest

from tests.ganeti.answers import ask, failed, moved, refusal, result, steps
from tests.ganeti.checker import SHARED
from tests.ganeti.clusters import Cluster, new

UNCHECKED = "--no-capacity-checks"


@pytest.mark.parametrize("template", ["plain", "file", *SHARED])
def test_an_instance_goes_to_the_emptiest_node(template):
    cluster = Cluster("a", "b", "c").instance("x", "a").instance("y", "c")
    assert result(cluster.allocate(template)) == ["b"]


def test_drbd_gets_two_nodes_of_one_group():
    cluster = Cluster("a", "b").group("other").node("large", "other", memory=2**20)
    assert sorted(result(cluster.allocate())) == ["a", "b"]


def test_a_primary_with_no_secondary_is_refused():
    cluster = Cluster("a").node("b", disk=100)
    assert "beside a: b (too little free disk)" in refusal(cluster.allocate(), UNCHECKED)


def test_a_cluster_without_nodes_refuses():
    assert "none to choose from" in refusal(Cluster().allocate())


@pytest.mark.parametrize(("template", "count"), [("plain", 2), ("drbd", 3), ("rbd", 0)])
def test_an_impossible_number_of_nodes_is_refused(template, count):
    message = Cluster("a", "b", "c").allocate(template)
    message["request"]["required_nodes"] = count
    assert f"cannot be on {count} nodes" in refusal(message)


def test_a_batch_is_spread():
    message = Cluster(*"abcd").ask("multi-allocate", instances=[new(n, "rbd") for n in "wxyz"])
    placed, left = result(message)
    assert [name for name, _ in placed] == list("wxyz")
    assert (sorted(node for _, (node,) in placed), left) == (list("abcd"), [])


def test_a_batch_is_placed_in_part_with_the_reasons_in_info():
    batch = [new("huge", memory=2**20), new("small")]
    answer = ask(Cluster("a", "b").ask("multi-allocate", instances=batch))
    assert ([name for name, _ in answer["result"][0]], answer["result"][1]) == (["small"], ["huge"])
    assert "huge: no node can be its primary: a, b (too little free memory)" in answer["info"]


def test_each_instance_of_a_batch_may_name_its_group():
    cluster = Cluster("a", "b").group("other").node("c", "other").node("d", "other")
    batch = [new("x", "rbd", group_name="other"), new("y", "rbd", group_name="other")]
    placed, _ = result(cluster.ask("multi-allocate", instances=batch))
    assert sorted(node for _, (node,) in placed) == ["c", "d"]


# Largest first onto the emptiest node leaves one out, but 3 + 3 and 2 + 2 + 2 fit.
AWKWARD = dict(zip("vwxyz", (3000, 3000, 2000, 2000, 2000), strict=True))


def test_the_search_places_a_batch_that_greed_would_not():
    batch = [new(name, "rbd", memory=memory) for name, memory in AWKWARD.items()]
    message = Cluster("a", "b", memory=6001).ask("multi-allocate", instances=batch)
    assert result(message, UNCHECKED)[1] == []


def test_the_search_evacuates_what_greed_would_not():
    cluster = Cluster("a", "b", memory=6001).node("old")
    for name, memory in AWKWARD.items():
        cluster.instance(name, "old", memory=memory)
    assert moved(cluster.evacuate("primary-only", *AWKWARD)).keys() == AWKWARD.keys()


def test_the_search_counts_n_plus_1_for_each_peer():
    cluster = Cluster("a", "b", memory=6001).node("p").node("old")
    for name, memory in AWKWARD.items():
        cluster.instance(name, "p", "old", memory=memory)
    assert moved(cluster.evacuate("secondary-only", *AWKWARD)).keys() == AWKWARD.keys()


def test_two_small_instances_move_rather_than_one_large_and_that_is_proved_best():
    cluster = Cluster("old").node("a", memory=4001).instance("large", "old", memory=3000)
    cluster.instance("x", "old", memory=2000).instance("y", "old", memory=2000)
    answer = ask(cluster.evacuate("primary-only", "large", "x", "y"))
    assert answer["info"] == "moved 2 of 3 instances, and no plan has room for more"
    assert answer["result"][1] == [
        ["large", "no node can be its primary: a (too little free memory)"]
    ]


def test_a_batch_of_pairs_in_a_large_group_is_not_called_best():
    cluster = Cluster(*(f"n{n}" for n in range(17)), disk=1500)
    answer = ask(cluster.ask("multi-allocate", instances=[new(f"x{n}") for n in range(9)]))
    assert answer["info"].startswith("placed 8 of 9 instances, and a better plan may exist")


def test_a_plain_instance_gets_a_secondary_in_its_group():
    cluster = Cluster("a", "b").node("drained", drained=True, memory=2**20)
    cluster.group("other").node("c", "other", memory=2**20).instance("x", "a", template="plain")
    assert result(cluster.ask("allocate-secondary", name="x")) == "b"


def test_a_secondary_needs_plain_disks_and_a_policy_that_allows_drbd():
    cluster = Cluster("a", "b", "c").instance("x", "a", "b").instance("y", "a", template="plain")
    assert "only plain disks" in refusal(cluster.ask("allocate-secondary", name="x"))
    cluster.group("default", disk_templates=["plain"])
    assert "does not allow drbd" in refusal(cluster.ask("allocate-secondary", name="y"))


def test_relocation_gives_a_new_secondary_or_a_new_primary():
    cluster = Cluster("a", "b", "c").instance("x", "a", "b").instance("y", "b", memory=4096)
    assert result(cluster.relocate("x")) == ["c"]
    assert result(cluster.relocate("y")) == ["c"]


def test_relocation_refuses_what_it_cannot_do():
    cluster = Cluster("a", "b", "c").instance("x", "a", "b").instance("y", "a", template="plain")
    assert "plain disks cannot be moved" in refusal(cluster.relocate("y"))
    message = cluster.ask("relocate", name="x", required_nodes=1, relocate_from=["a"])
    assert "only from its secondary, b" in refusal(message)
    message = cluster.ask("relocate", name="x", required_nodes=2, relocate_from=["b"])
    assert "one node, not 2" in refusal(message)


def _drbd():
    return Cluster("p", "s", "second").node("first", memory=2**16).instance("x", "p", "s")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("primary-only", ["migrate"]),
        ("secondary-only", ["replace first"]),
        ("all", ["replace first", "migrate", "replace second"]),
    ],
)
def test_the_jobs_for_drbd(mode, expected):
    assert steps(_drbd().evacuate(mode, "x")) == expected


@pytest.mark.parametrize("flag", ["drained", "offline"])
def test_drbd_first_leaves_a_primary_that_is_out_of_use(flag):
    cluster = _drbd()
    cluster.nodes["p"][flag] = True
    expected = ["migrate", "replace first", "migrate", "replace second"]
    assert steps(cluster.evacuate("all", "x")) == expected


def test_a_drained_secondary_is_never_migrated_to():
    cluster = _drbd()
    cluster.nodes["s"]["drained"] = cluster.nodes["p"]["drained"] = True
    reason = "it cannot migrate to its secondary s: drained"
    assert failed(cluster.evacuate("primary-only", "x")) == {"x": reason}
    assert steps(cluster.evacuate("all", "x")) == ["replace first", "migrate", "replace second"]
    cluster.nodes["p"]["offline"] = True
    assert failed(cluster.evacuate("all", "x")) == {"x": reason}


def test_disks_are_not_copied_from_an_offline_primary():
    cluster = _drbd()
    cluster.nodes["p"]["offline"] = True
    assert "primary p is offline" in failed(cluster.evacuate("secondary-only", "x"))["x"]


@pytest.mark.parametrize("template", SHARED)
def test_the_jobs_for_shared_storage(template):
    cluster = Cluster("a", "b").instance("x", "a", template=template)
    for mode in "primary-only", "all":
        assert steps(cluster.evacuate(mode, "x")) == ["migrate b"]
    assert "has no secondary" in failed(cluster.evacuate("secondary-only", "x"))["x"]


@pytest.mark.parametrize("template", ["plain", "file", "mixed"])
def test_local_disks_fail_and_the_others_still_move(template):
    cluster = Cluster("a", "b").instance("x", "a", template=template).instance("y", "a")
    rows, left, _ = result(cluster.evacuate("primary-only", "x", "y"))
    assert rows == [["y", "default", ["b"]]]
    assert left == [["x", f"an instance with {template} disks cannot be moved by an allocator"]]


def test_evacuation_keeps_to_the_group_and_off_the_nodes_that_are_left():
    cluster = Cluster("a", "b").group("other").node("c", "other")
    message = cluster.instance("x", "a").instance("y", "b").evacuate("primary-only", "x", "y")
    assert "b (being evacuated)" in failed(message)["x"]


def test_an_empty_request_and_a_repeated_name():
    cluster = Cluster("a", "b").instance("x", "a")
    assert result(cluster.evacuate("all")) == [[], [], []]
    assert steps(cluster.evacuate("all", "x", "x")) == ["migrate b"]


def test_jobs_that_pass_through_one_secondary_wait_for_each_other():
    cluster = Cluster("a", "b").node("p", offline=True).node("s", memory=5000)
    cluster.instance("x", "p", "s", memory=4000).instance("y", "p", "s", memory=4000)
    first, second = result(cluster.evacuate("all", "x", "y"))[2]
    assert ("depends" in first[0], second[0]["depends"]) == (False, [[-1, ["success"]]])


def test_a_job_waits_for_the_one_that_makes_its_room():
    cluster = Cluster("a", "b", "c", memory=6000)
    cluster.instance("x", "a", "b", memory=4000).instance("y", "b", "c", memory=3000)
    jobs = result(cluster.evacuate("primary-only", "x", "y"))[2]
    found = [(job[0]["instance_name"], job[0].get("depends")) for job in jobs]
    assert found == [("y", None), ("x", [[-1, ["success"]]])]


def test_independent_jobs_do_not_wait():
    cluster = Cluster("a", "b").instance("x", "a").instance("y", "a")
    assert not any("depends" in job[0] for job in result(cluster.evacuate("all", "x", "y"))[2])


def _groups(**policies):
    cluster = Cluster("a", "b").instance("x", "a", "b").instance("y", "a")
    for name, policy in policies.items():
        cluster.group(name, policy).node(f"{name}1", name).node(f"{name}2", name)
    return cluster


def test_a_change_of_group_moves_all_nodes_to_a_preferred_group():
    message = _groups(last="last_resort", best="preferred").change_group("x", "y")
    assert {group for _, group, _ in result(message)[0]} == {"best"}
    assert sorted(moved(message)["x"]) == ["best1", "best2"]


def test_a_change_of_group_keeps_to_its_targets():
    cluster = _groups(last="last_resort", best="preferred", closed="unallocable")
    assert moved(cluster.change_group("y", to=["last"])) == {"y": ["last1"]}
    assert "(unallocable)" in failed(cluster.change_group("y", to=["closed"]))["y"]
    assert "no target group" in failed(cluster.change_group("y", to=["default"]))["y"]
