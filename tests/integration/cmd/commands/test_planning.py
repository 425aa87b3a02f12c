import json
import shlex

import pytest

from tests.world import flat


@pytest.fixture
def small(empty, tmp_path):
    """Three hosts of 4 VCPU, with a guest of 3 on a and one of 2 on each of the others."""
    (tmp_path / "fleet.json").write_text(json.dumps({"hosts": flat(4, 4, 4)}))
    empty("fleet import", tmp_path / "fleet.json")
    for host, size in zip("abc", (3, 2, 2), strict=True):
        empty(f"boot --name on-{host} --host {host} --resource VCPU={size}")
    return empty


def used(cli):
    return sorted(each["used"].get("VCPU", 0) for each in cli.json("host list"))


def test_resilience_names_what_would_be_stranded(small):
    rows = small.json("resilience", status=3)
    assert [(each["name"], each["survivable"]) for each in rows] == [
        *[("a", False), ("b", True), ("c", True)]
    ]
    assert rows[0]["stranded"] == [small.json("instance show on-a")["id"]]
    out = small("resilience", status=3).out
    assert out.startswith("For 1 of 3 hosts, the loss would strand instances.")
    assert "on-a" in out
    assert "(no rack)" in small("resilience --by rack", status=3).out
    small("instance release on-c")
    assert "survives the loss of any" in small("resilience").out


def test_a_held_shuffle_is_committed_by_the_line_that_it_prints(small):
    assert "--shuffle" in small("evacuate a --plan", status=3).out
    out = small("evacuate a --shuffle --hold").out
    assert "Holding room for 1 of 1 instance, and 1 other to make room." in out
    assert "No room is held for 1 of these moves" in out
    ids = shlex.split(out.partition("reserver commit")[2].splitlines()[0])
    assert ids[0] in small.json("show", ids[1])["waiting"]["next"]
    small("commit", *ids)
    assert used(small) == [0, 3, 4]


def test_consolidation_says_which_hosts_it_empties(small):
    assert "That empties 1 host" in small("rebalance --consolidate --plan").out
    assert len(small.json("rebalance --consolidate")["moved"]) == 1
    assert used(small) == [0, 3, 4]
    assert "Nothing to move" in small("rebalance --consolidate").out


def test_the_request_to_make_room_for_comes_from_flags_or_a_file(small, tmp_path):
    (tmp_path / "request.yaml").write_text("resources: {VCPU: 4}")
    assert "fits already" in small("rebalance --make-room --resource VCPU=2").out
    assert "No room was made" in small("rebalance --make-room --resource VCPU=5", status=3).out
    assert small.json("rebalance --plan --make-room --file", tmp_path / "request.yaml")["moved"]
    small("rebalance --make-room", tmp_path / "request.yaml")
    small("boot --resource VCPU=4")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rebalance", "--consolidate --spread --make-room is required"),
        ("rebalance --spread --zone x", "--zone describes a request"),
        ("rebalance --spread --ttl 5", "--ttl can be used only with --hold"),
        ("rebalance --make-room", "resource"),
        ("resilience --by row", "invalid choice"),
    ],
)
def test_bad_flags_are_named(empty, words, message):
    assert message in empty.error(words)
