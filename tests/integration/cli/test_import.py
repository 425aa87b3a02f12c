import http.server
import json
import threading

import pytest

from tests.integration.cli.conftest import ETC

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
    assert "hw:cpu_policy" in empty("flavor import", SAMPLES / "flavors.csv").err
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


def test_options_go_with_their_formats(empty, tmp_path):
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


def test_placement_brings_instances_and_keeps_what_it_lacks(empty, placement_url, tmp_path):
    empty("fleet import", SAMPLES / "hosts.csv")
    run = empty("fleet import --save", tmp_path / "saved.json", placement_url)
    assert "1 imported instance." in run.out
    assert "disabled in Nova, and so here too" in run.err
    host = empty.json("host show node-1")
    assert (host["rack"], host["aggregates"]) == ("r1", [GROUP, "general"])
    assert (host["capacity"], host["used"]) == ({"VCPU": 8}, {"VCPU": 2})
    again = empty.json("fleet import", tmp_path / "saved.json")
    assert (again["unchanged"], again["instances"]) == (1, 0)
    empty("fleet import", SAMPLES / "hosts.csv")
    assert empty.json("host show node-1")["used"]["VCPU"] == 2
