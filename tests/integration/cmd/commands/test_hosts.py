import http.server
import json
import threading

import pytest

from tests.integration.cmd.conftest import ETC

SAMPLES = ETC / "samples"
HOST, GUEST, GROUP = (f"00000000-0000-4000-8000-00000000000{n}" for n in (1, 2, 3))


def test_each_sample_imports_once_and_the_export_reads_back(empty, tmp_path):
    for name, kind in [
        ("hosts.csv", "a table of hosts"),
        ("hypervisors.txt", "hypervisor list"),
        ("aggregates.json", "aggregate list"),
        ("capabilities.xml", "as the host capabilities"),
        ("rvtools-vhost.csv", "vHost"),
    ]:
        assert kind in empty("fleet import", SAMPLES / name).err.splitlines()[0]
        again = empty.json("fleet import", SAMPLES / name)
        assert (again["added"], again["changed"]) == ([], [])
    (file := tmp_path / "fleet.yaml").write_text(empty("fleet export").out)
    assert empty.json("fleet import", file)["unchanged"] == 8
    assert "Ignored columns: ID, Is Public" in empty("flavor import", SAMPLES / "flavors.csv").err
    assert empty.json("boot --flavor m1.small")["state"] == "committed"


def test_a_dry_run_shows_each_field_and_changes_nothing(empty, tmp_path):
    empty("fleet import", SAMPLES / "hosts.csv")
    before = empty.json("fleet export")
    (file := tmp_path / "new.csv").write_text("Host,vCPUs,Rack,Owner\nnode-1,96,r9,me\nnew,8,,me\n")
    run = empty("fleet import --dry-run", file)
    assert [line.split() for line in run.out.partition("WOULD BE\n")[2].splitlines()] == [
        ["node-1", "rack", "r1", "r9"],
        ["node-1", "VCPU", "64", "96"],
        ["new", "VCPU", "-", "8"],
    ]
    assert "Ignored columns: Owner." in run.err
    assert empty.json("fleet export") == before


def test_an_option_for_another_format_is_an_error(empty, tmp_path):
    assert empty.json("fleet import --name kvm-1", SAMPLES / "capabilities.xml")["added"] == [
        "kvm-1"
    ]
    assert "--name" in empty.error("fleet import --name a", SAMPLES / "hosts.csv")
    assert "--save" in empty.error("fleet import --save", tmp_path / "x", SAMPLES / "hosts.csv")
    assert "fleet import" in empty.error("flavor import", SAMPLES / "hosts.csv")


@pytest.fixture
def placement_url():
    listed = {"uuid": HOST, "name": "node-1", "generation": 1, "parent_provider_uuid": None}
    share = {"resources": {"VCPU": 2}}
    answers = {
        "resource_providers": {"resource_providers": [listed]},
        "inventories": {"inventories": {"VCPU": {"total": 8}}},
        "traits": {"traits": ["COMPUTE_STATUS_DISABLED"]},
        "aggregates": {"aggregates": [GROUP]},
        "allocations": {"allocations": {GUEST: share}},
        GUEST: {"allocations": {HOST: share}, "project_id": "p"},
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answers[self.path.rpartition("/")[2]]).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_placement_import_adds_instances_and_keeps_the_other_host_fields(
    empty, placement_url, tmp_path
):
    empty("fleet import", SAMPLES / "hosts.csv")
    run = empty("fleet import --save", tmp_path / "saved.json", placement_url)
    assert "1 external instance." in run.out
    assert "disabled in Nova, and so here too" in run.err
    host = empty.json("host show node-1")
    assert (host["rack"], host["aggregates"]) == ("r1", [GROUP, "general"])
    assert (host["capacity"], host["used"]) == ({"VCPU": 8}, {"VCPU": 2})
    again = empty.json("fleet import", tmp_path / "saved.json")
    assert (again["unchanged"], again["instances"]) == (1, 0)
    empty("fleet import", SAMPLES / "hosts.csv")
    assert empty.json("host show node-1")["used"]["VCPU"] == 2


def test_host_show_tells_status_use_and_instances(cli):
    cli("boot --resource VCPU=3 --host node-01 --name web")
    assert cli.json("host disable node-01 --reason", "bad fan")["status"] == "disabled"
    out = cli("host show node-01").out
    for text in ("disabled", "bad fan", "3/120", "web"):
        assert text in out
    assert "VCPU=3/120" in cli("host list").out
    assert cli.json("host enable node-01")["status"] == "up"
    assert "absent" in cli.error("host show absent", status=1)


def test_a_dry_run_imports_nothing(empty):
    assert "Would add 4 hosts" in empty("fleet import --dry-run", ETC / "fleet.yaml").out
    assert empty.json("host list") == []


@pytest.mark.parametrize("format", ["yaml", "json"])
def test_export_then_import_round_trips(cli, tmp_path, monkeypatch, format):
    names = ["010", "09", "no", "null", "~", "1e3", "<<", "a: b", "!x", "in:x", "é\n\x85😀", " x "]
    inventory = {"VCPU": {"total": 8, "allocation_ratio": 0.00001}}
    hosts = [{"name": n, "rack": n, "aggregates": [n], "inventory": inventory} for n in names]
    file = tmp_path / "fleet"
    file.write_text(json.dumps({"hosts": hosts}))
    cli("fleet import", file)
    before = cli.json("fleet export")
    file.write_text(cli(f"fleet export -f {format}").out)
    assert cli.json("fleet import", file)["unchanged"] == len(names) + 4
    monkeypatch.setenv("OS_DEFAULT__STATE_PATH", str(tmp_path / "other"))
    assert len(cli.json("fleet import", file)["added"]) == len(names) + 4
    assert cli.json("fleet export") == before
