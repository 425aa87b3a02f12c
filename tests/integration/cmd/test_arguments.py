import argparse
import json

import pytest

from reserver.cmd import arguments


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("bot", "did you mean boot?"),
        ("canc x", "unknown command 'canc'"),
        ("host", "list, show, set, enable, disable"),
        ("host lst", "'lst'"),
        ("--colour list", "--colour"),
        ("list --stuc", "--stuc"),
        ("list --config-file", "--config-file"),
        ("list --config-file absent.conf", "absent.conf"),
        ("list -f xml", "xml"),
        ("list --state done", "done"),
        ("show", "ID"),
        ("extend x", "--ttl"),
        ("extend x --ttl 2w", "2w"),
        ("boot", "resource"),
        ("boot --resource VCPU", "VCPU=2"),
        ("boot --resource VCPU=1.5", "1.5"),
        ("boot --resource VCPU=-1", "VCPU"),
        ("boot --resource VCPU=99999999999999999999", "VCPU"),
        ("boot --resource vcpu=1", "did you mean VCPU?"),
        ("boot --resource VCPU=1 --resource VCPU=2", "twice"),
        ("boot --resource VCPU=1 --count 0", "count"),
        ("boot --resource VCPU=1 --ttl nan", "--ttl"),
        ("boot --resource VCPU=1 --ttl 0", "ttl"),
        ("boot --resource VCPU=1 --affinity a --anti-affinity b", "--affinity"),
        ("boot --resource VCPU=1 -c colour", "colour"),
        ("boot --file absent.json", "absent.json"),
        ("fleet import absent.yaml", "absent.yaml"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(empty, words, named):
    assert named in empty.error(words)
    assert empty.json("list") == []


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("2m", 120), ("1.5h", 5400), ("1d", 86400), (".5", 0.5)],
)
def test_durations(text, seconds):
    assert arguments.duration(text) == seconds


def test_flags_override_the_file(tmp_path):
    file = tmp_path / "request"
    file.write_text(
        json.dumps({"key": "old", "isolate": True, "resources": {"VCPU": 1, "VGPU": 1}})
    )
    parser = argparse.ArgumentParser()
    arguments.add_request(parser)
    flags = """--resource VCPU=4 --trait CUSTOM_A --trait !CUSTOM_B --count 3 --min-count 2
        --project p --key k --name n --image i --ttl 2m --host h --cell c --zone z --aggregate a
        --affinity g --queue-for 1h --flavor f"""
    request = arguments.request_from(parser.parse_args([f"--file={file}", *flags.split()]))
    assert request == {
        "resources": {"VCPU": 4, "VGPU": 1},
        "traits": ["CUSTOM_A", "!CUSTOM_B"],
        "group": {"name": "g", "policy": "affinity"},
        "isolate": True,
        "count": 3,
        "min_count": 2,
        "ttl": 120,
        "queue_for": 3600,
        **{field: field[0] for field in ("project", "key", "name", "image", "flavor")},
        **{field: field[0] for field in ("host", "cell", "zone", "aggregate")},
    }
