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
    assert "To serve Nova from this ledger, import with --external." in run.err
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


def test_one_host_gives_an_object_and_several_give_an_array(cli):
    assert cli.json("host set node-01 --rack r9")["rack"] == "r9"
    assert [host["name"] for host in cli.json("host disable --rack r9")] == ["node-01"]
    assert cli("host list --status disabled --rack r9 -f value -c name").out == "node-01\n"
    assert [host["status"] for host in cli.json("host enable node-01 node-02")] == ["up", "up"]
    assert cli("host list --status disabled").err == "No host matches.\n"
    run = cli("host set node-01 node-02 --add-trait CUSTOM_X --add-aggregate g --zone z9")
    assert [line.split()[0] for line in run.out.splitlines()] == ["NAME", "node-01", "node-02"]
    run = cli("host set node-01 --remove-trait CUSTOM_X")
    assert run.err == "Warning: node-01 loses the trait CUSTOM_X.\n"
    assert cli.json("boot --resource VCPU=1 --trait CUSTOM_X --zone z9 --aggregate g")["claims"]
    assert "name a host or a rack" in cli.error("host enable")


@pytest.mark.parametrize(
    "content",
    [
        "hosts: [{name: NODE-01}]",
        "Host,vCPUs\nnode-01.example.org,8\n",
        '{"resource_providers": [{"uuid": "u", "name": "Node-01", "inventories": {}, '
        '"parent_provider_uuid": null}]}'.replace('"u"', f'"{HOST}"'),
        (SAMPLES / "capabilities.xml").read_text(),
    ],
    ids=["fleet file", "table", "placement", "capabilities"],
)
def test_no_kind_of_file_adds_a_second_name_for_a_host(cli, tmp_path, content):
    (file := tmp_path / "NODE-01.txt").write_text(content)
    assert "reserver host rename node-01 " in cli.error("fleet import", file, status=3)
    assert len(cli.json("host list")) == 4


def test_a_filter_or_a_row_with_a_mistyped_host_gets_a_suggestion(cli, tmp_path):
    hint = "did you mean 'node-01'?"
    for command in ("list", "instance list", "cancel", "retry"):
        assert hint in cli(command, "--host", "NODE-01").err
    (file := tmp_path / "racks.csv").write_text("Host,Rack\nNODE-01,r9\n")
    assert hint in cli.error("fleet import", file)


def test_a_traits_cell_for_many_hosts_names_the_traits_that_it_replaces(empty, tmp_path):
    def table(trait):
        rows = "".join(f"n{number:03},8,{trait}\n" for number in range(200))
        (file := tmp_path / "hosts.csv").write_text(f"Host,vCPUs,Traits\n{rows}")
        return file

    empty("fleet import", table("CUSTOM_OLD"))
    for flags in ("--dry-run", ""):
        out = empty(f"fleet import {flags}", table("CUSTOM_NEW")).out
        assert "n004 and 195 more lose the trait CUSTOM_OLD." in out
        assert len(out.splitlines()) < 10


def test_saved_placement_data_with_no_traits_or_aggregates_keeps_the_hosts_own(empty, tmp_path):
    provider = {"uuid": HOST, "name": "a", "parent_provider_uuid": None}
    provider["inventories"] = {"VCPU": {"total": 8}}

    def imported(**stated):
        (file := tmp_path / "saved.json").write_text(
            json.dumps({"resource_providers": [provider | stated]})
        )
        warnings = empty.json("fleet import", file)["warnings"]
        host = empty.json("host show a")
        return host["providers"][0]["traits"], host["aggregates"], len(warnings)

    assert imported(traits=["CUSTOM_X"], aggregates=[GROUP]) == (["CUSTOM_X"], [GROUP], 0)
    assert imported() == (["CUSTOM_X"], [GROUP], 0)
    assert imported(traits=[], aggregates=[]) == ([], [], 2)


def test_a_renamed_host_keeps_its_instance_and_its_old_name_can_be_used_again(cli, tmp_path):
    cli("boot --resource VCPU=1 --name vm --host node-01")
    assert cli.json("host rename node-01 alder")["name"] == "alder"
    assert "already named 'alder'" in cli.error("host rename node-02 alder", status=3)
    assert "counted twice" in cli.error("fleet import", ETC / "fleet.yaml", status=3)
    hosts = cli.json("fleet export")["hosts"]
    hosts.append(next(each for each in hosts if each["name"] == "alder") | {"name": "node-01"})
    (both := tmp_path / "both.json").write_text(json.dumps({"hosts": hosts}))
    cli("fleet import", both)
    cli("instance move vm --host node-01")
    assert (cli.json("instance show vm")["host"], cli.json("audit")["findings"]) == ("node-01", [])


def test_a_url_without_its_scheme_is_not_taken_for_a_missing_file(empty):
    assert "must begin with http://" in empty.error("fleet import cloud.example:8778")
