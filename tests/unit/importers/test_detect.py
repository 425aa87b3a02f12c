import csv
import io
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest

from reserver.errors import BadInput
from reserver.importers import detect
from reserver.importers.formats import workbook
from reserver.model.specs.host import parse_fleet
from tests.unit.importers import openstack
from tests.unit.importers.openstack import printed

SAMPLES = Path(__file__).parents[3] / "etc/samples"
FORMS = list(openstack.FORMATTERS)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "kvm-1.dat").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return path

    return save


@pytest.fixture
def read(saved):
    def hosts(content, *known):
        ledger = {host.name: host for host in parse_fleet({"hosts": list(known)})}
        fleet = detect.read_hosts(saved(content)).fleet(ledger)
        return {entry.pop("name"): entry for entry in fleet["hosts"]}

    return hosts


def sample(name):
    return (SAMPLES / name).read_text(encoding="utf-8")


def rows(name):
    return list(csv.reader(io.StringIO(sample(name))))


def joined(table, delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(table)
    return out.getvalue()


def xlsx(**sheets):
    book = openpyxl.Workbook()
    for name, table in sheets.items():
        sheet = book.create_sheet(name)
        for row in table:
            sheet.append([int(c) if str(c).isdigit() else c for c in row])
    book.save(out := io.BytesIO())
    return out.getvalue()


def test_a_plain_table(read):
    hosts = read(sample("hosts.csv"))
    assert hosts["node-2"] == {
        "cell": "cell1",
        "zone": "east",
        "rack": "r2",
        "aggregates": ["general", "ssd"],
        "traits": ["HW_CPU_X86_AVX2", "STORAGE_DISK_SSD"],
        "inventory": {
            "VCPU": {"total": 64, "allocation_ratio": 1.5},
            "MEMORY_MB": 261632,
            "DISK_GB": 1800,
        },
    }
    assert hosts["node-3"]["inventory"]["VGPU"] == 4


def test_rvtools_gives_what_the_host_has_and_not_what_its_guests_have(read):
    guests = [["Name", "Host", "CPUs", "Memory"], ["vm", "esx-1.example.org", 4, 8192]]
    known = {"name": "esx-2.example.org", "cell": "c", "aggregates": ["ssd"]}
    hosts = read(xlsx(vInfo=guests, vHost=rows("rvtools-vhost.csv")), known)
    assert list(hosts.values()) == [
        {"zone": "east", "aggregates": ["prod"], "inventory": {"VCPU": 64, "MEMORY_MB": 523911}},
        {
            "cell": "c",
            "zone": "east",
            "aggregates": ["prod", "ssd"],
            "inventory": {"VCPU": 24, "MEMORY_MB": 261767},
        },
    ]


TABLE_FORMS = {
    "semicolons": lambda t: "sep=;\n" + joined(t, ";").replace(".5", ",5"),
    "tabs": lambda t: joined(t, "\t").encode("utf-16"),
    "upper": lambda t: joined([[c.upper() for c in t[0]], *t[1:]]),
    "lower": lambda t: joined([[c.lower() for c in t[0]], *t[1:]]),
    "padded": lambda t: joined([[f" {c}\xa0" for c in row] for row in t]),
    "title": lambda t: joined([["Hosts: all, by rack"], [], *t]),
    "blank rows": lambda t: joined([t[0], [], [""] * len(t[0]), *t[1:], []]),
    "totals": lambda t: joined([*t, ["Total", "", "", "", "256"]]),
    "header again": lambda t: joined([*t[:2], t[0], *t[2:]]),
    "reversed": lambda t: joined([row[::-1] for row in t]),
    "workbook": lambda t: xlsx(Hosts=[["Our hosts"], [], *([None, *row] for row in t)]),
}
TEXT_FORMS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n\n{text}\n\n",
}


@pytest.mark.parametrize("form", TABLE_FORMS)
@pytest.mark.parametrize("name", ["hosts.csv", "rvtools-vhost.csv"])
def test_saved_forms_of_a_table(read, name, form):
    assert read(TABLE_FORMS[form](rows(name))) == read(sample(name))


@pytest.mark.parametrize("form", TEXT_FORMS)
@pytest.mark.parametrize(
    "name", ["hosts.csv", "hypervisors.txt", "aggregates.json", "capabilities.xml"]
)
def test_saved_forms_of_text(read, name, form):
    known = {"name": "cmp-1"}
    assert read(TEXT_FORMS[form](sample(name)), known) == read(sample(name), known) != {}


@pytest.mark.parametrize(
    ("title", "cells", "mib"),
    [
        ("RAM", ["64 GiB", "64G", "1,5 TB", "512mb"], [65536, 65536, 1572864, 512]),
        ("Memory (MB)", ["131,072", "128,000", "64 GiB"], [131072, 128000, 65536]),
        ("MEMORY_MB", ["131.072", "131\u202f072", "131'072", "131072,0"], [131072] * 4),
        ("RAM in GB", ["1.024", "0,5"], [1048576, 512]),
        ("RAM in GB", ["1.500", "0.5"], [1536, 512]),
    ],
)
def test_sizes(read, title, cells, mib):
    hosts = read(joined([["Host", title], *enumerate(cells)], ";"))
    assert [each["inventory"]["MEMORY_MB"] for each in hosts.values()] == mib


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Host,Memory\na,64", "row 2, column 'Memory': '64' has no unit"),
        ("Host;RAM GB\na;1,024", "row 2, column 'RAM GB': '1,024' may mean 1.024 or 1024"),
        ("Title\nHost,CPUs\na,2.5", "row 3, column 'CPUs': expected a whole number"),
        ("Host,CPUs\na,-2", "row 2, column 'CPUs': expected a number"),
        ("Host,CPUs\na,2 GB", "row 2, column 'CPUs': expected a number"),
        ("Host,CPUs\na,", "row 2, column 'CPUs': is empty"),
        ("Host,CPUs\n,2", "row 2, column 'Host': is empty"),
        ("Host,CPUs\n#REF!,2", "spreadsheet error"),
        ("Host,CPUs\na,2\na,4", "row 3, column 'Host': 'a' is also in row 2"),
        ("Host,RAM MB\na,131,072", "row 2: has 3 cells"),
        ("Host,RAM MB,Rack\na,131,072,\nb,512,", "row 2: has 4 cells"),
        ('Host,CPUs,Note\na,2,"x\nb,2,y', "row 2: a double quote"),
        ("Host,RAM MB,RAM GB\na,1024,1", "give the same thing"),
        ("Host,CPUs,Traits\na,2,FAST", "row 2, column 'Traits': unknown trait"),
        ("Host,Rack\na,r1", "row 2: 'a' is a new host"),
        ("Host,CPUs\na,2\nA,2", "row 3, column 'Host': 'A' differs only in case from 'a'"),
        ("Host,CPUs,Zone\na,2,east\nb,2,East", "row 3, column 'Zone': 'East' differs only"),
        ("Host,CPUs,Zone\na,2,east\nTotal,2,all", "row 3, column 'Host': 'Total' looks like"),
        ("Host,CPUs\n#a,2", "row 2, column 'Host': '#a' looks like"),
        ("Host,Disk GB,CPU ratio\na,1.800,1.5", "column 'Disk GB': '1.800' may mean 1.8 or 1800"),
        ("Host,CPUs\n", "has no rows"),
        ("a,2,64\nb,2,64\n", "found no header row"),
        ("Host,Sockets\na,2\n", "or for memory, such as 'Memory GiB'; its header has 'Host', 'Soc"),
        (xlsx(Hosts=[["Host", "Sockets"], ["a", 2]]), "or for memory, such as 'Memory GiB'"),
        ("Machine,CPUs\na,2\n", "has no column 'Hostname'"),
        (printed([row[:-1] for row in openstack.HYPERVISORS], "csv"), "no column 'Memory MB'"),
        ("Host,CPUs\na,2.5E+00", "row 2, column 'CPUs': expected a whole number"),
        ("Host,CPUs\na,1E+999", "row 2, column 'CPUs': '1E+999' is too large"),
        (printed([row[:5] for row in openstack.HYPERVISORS], "json"), "import from Placement"),
        (printed(openstack.HYPERVISORS, "table", max_width=90), "cells are wrapped"),
        (printed(openstack.AGGREGATES, "table", max_width=60), "cells are wrapped"),
        (printed(openstack.HYPERVISORS, "table").rsplit("\n", 2)[0], "cut short"),
        (printed([row[:3] for row in openstack.AGGREGATES], "csv"), "needs --long"),
        (printed(openstack.AGGREGATES, "csv"), "import the hosts first"),
        (printed(openstack.FLAVORS, "csv"), "use reserver flavor import"),
        ('<!DOCTYPE c [<!ENTITY a "b">]><capabilities>&a;</capabilities>', "no DOCTYPE"),
        (b"PK\x03\x04 broken", "not a readable .xlsx"),
        (b"\xd0\xcf\x11\xe0", "save it as a plain .xlsx"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else None,
)
def test_an_error_names_the_row_column_and_cause(read, content, message):
    with pytest.raises(BadInput, match=r"kvm-1\.dat: ") as error:
        read(content)
    assert message in str(error.value)


@pytest.mark.parametrize("cell", ["2.56E+02", "2,56E+02", "2.5600e2", "256E0", "2.5E-01 TiB"])
def test_a_number_may_be_in_scientific_notation(read, saved, cell):
    table = f"Host;CPUs;Memory GiB\na;6.40E+01;{cell}"
    assert read(table)["a"]["inventory"] == {"VCPU": 64, "MEMORY_MB": 256 * 1024}
    assert detect.read_hosts(saved(table)).notes == ["Read a table of hosts."]


def test_scientific_notation_that_may_hide_digits_is_pointed_out(saved):
    notes = detect.read_hosts(saved("Host,CPUs,Memory MB\na,4,1.31E+05")).notes
    assert notes[-1].endswith("may have rounded them: row 2, column 'Memory MB'.")


def test_a_table_without_memory_is_read_and_the_column_is_named(saved):
    notes = detect.read_hosts(saved("Host,CPUs\na,4")).notes
    assert notes[-1] == "The table has no column for memory, such as 'Memory GiB'."


def test_workbooks_that_are_refused(read, monkeypatch):
    table = rows("hosts.csv")
    with pytest.raises(BadInput, match="'Old' and 'New' could both be read"):
        read(xlsx(Old=table, New=table))
    with zipfile.ZipFile(
        book := io.BytesIO(xlsx(Hosts=table)), "a", zipfile.ZIP_DEFLATED
    ) as zipped:
        zipped.writestr("padding", bytes(2**21))
    monkeypatch.setattr(workbook, "_MAX_UNZIPPED_BYTES", 2**20)
    with pytest.raises(BadInput, match="unzips to more than"):
        read(book.getvalue())
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(BadInput, match=r"reserver\[excel\]"):
        read(book.getvalue())


def test_a_fleet_file_with_a_comment_like_a_header_is_a_fleet_file(read):
    assert read("# host, cell, rack\nhosts:\n- name: a\n") == {"a": {}}


@pytest.mark.parametrize("form", FORMS)
def test_hypervisors_change_only_the_totals(read, form):
    places = {"cell": "c", "zone": "z", "rack": "r", "aggregates": ["a"], "traits": ["CUSTOM_X"]}
    inventory = {"VCPU": {"total": 8, "allocation_ratio": 4}, "DISK_GB": 100}
    known = {"name": "cmp-1.example.org", "inventory": inventory, **places}
    inventory = inventory | {"VCPU": {"total": 64, "allocation_ratio": 4}, "MEMORY_MB": 257578}
    assert read(printed(openstack.HYPERVISORS, form), known) == {
        "cmp-1.example.org": places | {"inventory": inventory},
        "cmp-2.example.org": {"inventory": {"VCPU": 48, "MEMORY_MB": 128789}},
    }


def test_a_total_is_not_added_to_what_the_nodes_have(read):
    children = [{"name": "numa0", "inventory": {"VCPU": 8}}]
    hosts = read("Host,CPUs,Disk GB\na,8,10", {"name": "a", "children": children})
    assert hosts["a"] == {"inventory": {"DISK_GB": 10}, "children": children}


def test_capabilities_move_a_flat_hosts_settings_to_its_nodes(read):
    inventory = {
        "VCPU": {"total": 4, "allocation_ratio": 4},
        "MEMORY_MB": {"total": 32768, "reserved": 1024},
        "DISK_GB": 100,
    }
    known = {"name": "kvm-1", "rack": "r", "traits": ["CUSTOM_X"], "inventory": inventory}
    node = {
        "VCPU": {"total": 2, "allocation_ratio": 4},
        "MEMORY_MB": {"total": 12288, "reserved": 512},
        "CUSTOM_HUGEPAGES_2M": 2048,
    }
    host = read(sample("capabilities.xml"), known)["kvm-1"]
    assert {"CUSTOM_X", "HW_CPU_X86_AVX2"} <= set(host["traits"])
    assert (host["rack"], host["inventory"]) == ("r", {"DISK_GB": 100})
    assert host["children"] == [{"name": f"numa{n}", "inventory": node} for n in (0, 1)]


@pytest.mark.parametrize("form", FORMS)
def test_aggregates_get_exactly_their_members(read, form):
    known = [
        {"name": "cmp-1.example.org", "aggregates": ["mine", "ssd"]},
        {"name": "cmp-2", "rack": "r"},
        {"name": "left", "zone": "east", "aggregates": ["east-hosts"]},
        {"name": "other", "zone": "east"},
    ]
    assert read(printed(openstack.AGGREGATES, form), *known) == {
        "cmp-1.example.org": {"zone": "east", "aggregates": ["east-hosts", "mine"]},
        "cmp-2": {"zone": "east", "rack": "r", "aggregates": ["east-hosts", "ssd"]},
        "left": {},
    }


@pytest.mark.parametrize(
    ("members", "known", "message"),
    [
        ([["a"]], ["a.x", "a.y"], "'a' may be 'a.x' or 'a.y'"),
        ([["a.x", "a.y"]], ["a"], "'a' may be 'a.x' or 'a.y'"),
        ([["a.x"]], ["a.y"], "none of its hosts"),
        ([["a"], ["a"]], ["a"], "in two zones"),
    ],
)
def test_members_are_not_guessed(read, members, known, message):
    listed = [[n, f"g{n}", f"z{n}", {}, hosts] for n, hosts in enumerate(members)]
    with pytest.raises(BadInput, match=message):
        read(printed([openstack.AGGREGATES[0], *listed], "json"), *({"name": n} for n in known))


def test_accents_are_one_name_however_they_were_typed(read):
    hosts = read("Host,CPUs,Zone\na,1,Cr\u00e9teil\nb,1,Cre\u0301teil")
    assert hosts["a"]["zone"] == hosts["b"]["zone"]


@pytest.mark.parametrize("label", ["Grand Total", "r1 Total", "Total hosts", "Average"])
def test_rows_of_totals_are_not_hosts(read, label):
    assert list(read(f"Host,CPUs\ntotal-1,2\n{label},2\n")) == ["total-1"]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Host,CPUs\na,2\nb,4\nTotaal,6", "'Totaal' has as much as all the rows above"),
        ("Host,CPUs,Memory (bytes)\na,2,1024", "New hosts with no MEMORY_MB: a."),
        ("Host,CPUs,Rack\na,2,r1\nb,2,", "No rack is given for: b."),
    ],
)
def test_what_may_be_a_mistake_gets_a_note(saved, content, note):
    found = detect.read_hosts(saved(content))
    found.fleet({"known": parse_fleet({"hosts": [{"name": "known"}]})[0]})
    assert note in "\n".join(found.notes)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("Host,,CPUs,RAM MB,\na,64,2,8,\n", "Ignored columns: column 2 (no title)."),
        ("Host,# Cores,# Memory,ESX Version\na,2,8,7\n", "no column 'HT Active'"),
        (printed(openstack.AGGREGATES, "csv"), "have no hosts, so are not kept: spare."),
    ],
    ids=["column", "threads", "aggregate"],
)
def test_what_a_table_cannot_give_is_named(saved, content, note):
    assert [each for each in detect.read_hosts(saved(content)).notes if note in each]
