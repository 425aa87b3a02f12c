import functools
import json
import operator
import subprocess
import sys
from pathlib import Path

import pytest

from reserver.ganeti import main
from tests.ganeti import programs
from tests.ganeti.clusters import Cluster, new

GONE = object()


def _cluster():
    return Cluster("a", "b", "c").instance("x", "a", "b")


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, *options, before=()):
        path = tmp_path / "in.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return main.run([*before, str(path), *options]), *capsys.readouterr()

    return run


def _one_line(outcome):
    code, out, err = outcome
    assert (code, out, err.count("\n")) == (2, "", 1)
    return err


def test_the_program_runs_with_no_environment_and_imports_nothing_heavy():
    message = json.dumps(_cluster().evacuate("secondary-only", "x"))
    command = [sys.executable, "-X", "importtime", programs.OURS, "-", "--ignore-soft-errors"]
    done = subprocess.run(
        command, input=message, capture_output=True, text=True, env={}, check=True
    )
    assert json.loads(done.stdout)["result"][0] == [["x", "default", ["a", "c"]]]
    imported = {line.split()[-1].partition(".")[0] for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"sqlalchemy", "cliff", "oslo_config", "oslo_log", "highspy", "yaml"}


def test_a_refusal_is_an_answer(run):
    code, out, err = run(_cluster().allocate(memory=2**20))
    assert (code, err) == (0, "")
    assert json.loads(out) | {"info": ""} == {"success": False, "info": "", "result": []}


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("nodes", GONE, "the top level: object missing required field `nodes`"),
        ("nodes/b/free_memory", "much", "nodes['b'].free_memory: expected `float | null`"),
        ("nodes/b/free_memory", GONE, "nodes['b'].free_memory: a node that is online"),
        ("nodes/b/total_disk", 1e300, "nodes['b'].total_disk"),
        ("nodes/b/group", "nowhere", "nodes['b'].group: the file has no node group 'nowhere'"),
        ("nodes/b/ndparams/spindle_count", GONE, "nodes['b'].ndparams: object missing"),
        ("nodegroups/uuid-default/ipolicy/vcpu-ratio", None, "].ipolicy.vcpu-ratio: expected"),
        ("instances/x/memory", -1, "instances['x'].memory: expected `int` >= 0"),
        (
            "instances/x/disks",
            [{}],
            "instances['x'].disks[0]: object missing required field `size`",
        ),
        ("instances/x/nodes", ["a", "z"], "instances['x'].nodes: the file has no node 'z'"),
        ("instances/x/nodes", ["a", "a"], "instances['x'].nodes: expected two different nodes"),
        ("instances/x/disk_template", "tape", "instances['x'].disk_template: invalid enum value"),
        ("request/type", "reboot", "request.type: invalid value 'reboot'"),
        ("request/evac_mode", "some\nof", "request.evac_mode: invalid enum value"),
        ("request/instances", ["y"], "request.instances: the file has no instance 'y'"),
    ],
)
def test_a_broken_field_is_named_in_one_line(run, path, value, expected):
    message = _cluster().evacuate("all", "x")
    *parents, last = path.split("/")
    parent = functools.reduce(operator.getitem, parents, message)
    if value is GONE:
        del parent[last]
    else:
        parent[last] = value
    assert expected in _one_line(run(message))


def test_a_request_that_names_the_unknown_or_one_instance_twice(run):
    cluster = _cluster()
    assert "request.target_groups" in _one_line(run(cluster.change_group("x", to=["typo"])))
    assert "request.name" in _one_line(run(cluster.ask("allocate-secondary", name="y")))
    twice = cluster.ask("multi-allocate", instances=[new(), new()])
    assert "request.instances[1].name" in _one_line(run(twice))


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe{", b'{"a":' + b"[" * 100_000])
def test_a_file_that_is_not_json(run, content):
    assert "in.json: expected JSON in UTF-8" in _one_line(run(content))


def test_a_file_that_is_not_there(tmp_path, capsys):
    assert "No such file" in _one_line((main.run([f"{tmp_path}/none"]), *capsys.readouterr()))


def test_a_byte_order_mark_and_unknown_fields_are_passed_over(run):
    message = _cluster().relocate("x") | {"added_later": 1}
    assert json.loads(run(json.dumps(message).encode("utf-8-sig"))[1])["result"] == ["c"]


@pytest.mark.parametrize(
    "option",
    [
        *("--ignore-dynu", "--mond", "--mond=no", "--mond-xen", "--mond-data=f", "--save=f"),
        *("-v", "-vv", "-p", "-pname,fmem", "--print-nodes", "--print-nodes=name"),
    ],
)
def test_options_that_do_not_change_the_answer_may_come_before_or_after_the_file(run, option):
    message = _cluster().relocate("x")
    assert run(message, option)[:2] == run(message, before=[option])[:2] == run(message)[:2]


@pytest.mark.parametrize(
    "option",
    ["--text-data=f", "--simulate=p,2,1,1,1", "--typo", "--static-kvm-node-memory=x", "other.json"],
)
def test_options_that_are_refused(run, option):
    assert option.partition("=")[0] in _one_line(run(_cluster().relocate("x"), option))


def test_what_goes_to_standard_error(run):
    message = _cluster().relocate("x")
    assert "no effect" in run(message, "--mond")[2]
    assert "read 3 nodes and 1 instances; chose c" in run(message, "-v")[2]
    rows = [line.split() for line in run(message, "-p")[2].splitlines() if line.startswith("c ")]
    assert [row[-2:] for row in rows] == [["0", "102400"], ["1024", "101376"]]


@pytest.mark.parametrize("option", ["--version", "--help"])
def test_version_and_help_need_no_file(capsys, option):
    with pytest.raises(SystemExit) as stopped:
        main.run([option])
    assert stopped.value.code == 0
    assert "reserver-iallocator" in capsys.readouterr().out


def test_the_example_gets_a_primary_and_a_secondary(run):
    _, out, _ = run((Path(__file__).parents[2] / "etc/ganeti-request.json").read_bytes())
    assert len(set(json.loads(out)["result"])) == 2
