"""What is imported from Placement and Nova can then be used."""

import json

import pytest

from tests.unit.importers import openstack

NEW_TRAIT, NEW_CLASS = "COMPUTE_SOUND_MODEL_FROM_A_LATER_RELEASE", "LATER_DEVICE"
SIZE = {"MEMORY_MB": 65536, "DISK_GB": 400}


def uuid(number):
    return f"00000000-0000-4000-8000-{number:012}"


def provider(number, name, parent=None, traits=(), **totals):
    return {
        "uuid": uuid(number),
        "name": name,
        "parent_provider_uuid": parent and uuid(parent),
        "inventories": {resource: {"total": total} for resource, total in totals.items()},
        "traits": list(traits),
    }


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "saved").write_text(
            content if isinstance(content, str) else json.dumps(content)
        )
        return path

    return save


@pytest.fixture
def placement(saved):
    return lambda *providers: saved({"resource_providers": providers, "consumers": {}})


@pytest.fixture
def flavors(saved):
    def listing(**properties):
        rows = [[n, n, 8192, 20, 0, 4, True, 0, 1.0, each] for n, each in properties.items()]
        return saved(openstack.printed([openstack.FLAVORS[0], *rows], "csv"))

    return listing


def booted(cli, flags):
    return cli.json(f"boot {flags}")["instances"][0]["allocations"]


def test_flavors_land_where_nova_would_put_them(empty, placement, flavors):
    hosts = provider(1, "shared", VCPU=64, **SIZE), provider(2, "pinned", PCPU=64, **SIZE)
    empty("fleet import", placement(*hosts))
    listing = flavors(
        plain={},
        two={"hw:numa_nodes": "2"},
        huge={"hw:mem_page_size": "large"},
        dedicated={"hw:cpu_policy": "dedicated"},
        pcpu={"resources:PCPU": "4"},
    )
    assert empty.json("flavor import", listing)["warnings"] == []
    rest = {"MEMORY_MB": 8192, "DISK_GB": 20}
    for name in ("plain", "two", "huge"):
        assert booted(empty, f"--flavor {name}") == {"shared": {"VCPU": 4, **rest}}
    for name in ("dedicated", "pcpu"):
        assert booted(empty, f"--flavor {name}") == {"pinned": {"PCPU": 4, **rest}}
    assert empty.json("audit")["findings"] == []


def test_an_import_names_each_flavor_that_fits_no_host(empty, placement, flavors):
    listing = flavors(
        plain={},
        pinned={"hw:cpu_policy": "dedicated"},
        wide={"resources:VCPU": "5"},
        odd={"trait:NO_SUCH_TRAIT": "required"},
    )
    assert empty.json("flavor import --dry-run", listing)["warnings"] == []
    text = listing.read_text()
    empty("fleet import", placement(provider(1, "a", VCPU=4, **SIZE)))
    empty("boot --resource VCPU=4")
    empty("host disable a")
    listing.write_text(text)
    lead = "the flavor {!r} fits no host, even an empty one: ".format
    assert empty.json("flavor import", listing)["warnings"] == [
        lead("pinned") + "no host has any PCPU",
        lead("wide") + "on the nearest host, a, it has 4 VCPU free, not 5",
        lead("odd") + "no host has the trait NO_SUCH_TRAIT",
    ]
    assert len(empty.json("flavor list")) == 4


@pytest.fixture
def newer(empty, placement):
    hosts = provider(1, "a", VCPU=8), provider(2, "b", traits=[NEW_TRAIT], VCPU=4)
    run = empty("fleet import", placement(*hosts, provider(3, "b_dev", 2, **{NEW_CLASS: 4})))
    assert f"{NEW_TRAIT}, {NEW_CLASS}." in " ".join(run.err.split())
    return empty


def test_a_name_that_placement_reports_is_usable_everywhere(newer, saved):
    assert booted(newer, f"--resource VCPU=1 --trait {NEW_TRAIT} --name x") == {"b": {"VCPU": 1}}
    assert newer(f"quota set default {NEW_CLASS}=3").err == ""
    newer(f"instance resize x --resource {NEW_CLASS}=2")
    flavor = {"name": "f", "resources": {NEW_CLASS: 1}, "traits": [NEW_TRAIT]}
    assert newer.json("flavor import", saved({"flavors": [flavor]}))["warnings"] == []
    assert booted(newer, "--flavor f") == {"b/dev": {NEW_CLASS: 1}}
    assert newer.json("boot --flavor f", status=3)["cause"] == "quota"


def test_it_survives_another_import_and_an_export(newer, saved, monkeypatch, tmp_path):
    newer("fleet import", saved("Host,Rack\nb,r1\n"))
    exported = newer("fleet export").out
    monkeypatch.setenv("OS_DEFAULT__STATE_PATH", str(tmp_path / "other"))
    newer("fleet import", saved(exported))
    assert newer("fleet export").out == exported
    assert booted(newer, f"--resource VCPU=1 --trait {NEW_TRAIT}") == {"b": {"VCPU": 1}}


def test_a_table_may_give_it_to_another_host(newer, saved):
    newer("fleet import", saved(f"Host,Traits\na,{NEW_TRAIT}\n"))
    assert newer.json("host show a")["providers"][0]["traits"] == [NEW_TRAIT]
    error = newer.error("fleet import", saved(f"Host,Traits\na,{NEW_TRAIT}X\n"))
    assert "row 2, column 'Traits': unknown trait" in error


def test_a_dry_run_shows_a_new_uuid_but_not_one_that_is_kept(empty, placement, saved):
    fleet = {"hosts": [{"name": "a", "inventory": {"VCPU": 1}}]}
    empty("fleet import", saved(fleet))
    assert uuid(1) in empty("fleet import --dry-run", placement(provider(1, "a", VCPU=1))).out
    empty("fleet import", placement(provider(1, "a", VCPU=1)))
    assert "uuid" not in empty("fleet import --dry-run", saved(fleet)).out


def test_a_typing_mistake_is_still_caught(newer, saved):
    newer("boot --resource VCPU=1 --name x")
    for command, words in [
        ("boot --resource VCPU=1 --trait HW_CPU_X86_AVX3", "did you mean HW_CPU_X86_AVX"),
        (f"explain --resource VCPU=1 --trait {NEW_TRAIT}X", f"unknown trait '{NEW_TRAIT}X'"),
        ("boot --resource VCPUS=1", "did you mean VCPU?"),
        ("instance resize x --resource VCPUS=2", "did you mean VCPU?"),
        ("quota set default VCPUS=2", "did you mean VCPU?"),
    ]:
        assert words in newer.error(command)
    flavor = {"name": "f", "parts": {"p": {"resources": {"VCPU": 1}, "traits": ["!SSD"]}}}
    assert "unknown trait 'SSD'" in newer.error("flavor import", saved({"flavors": [flavor]}))
    fleet = newer.json("fleet export")
    fleet["hosts"][1]["traits"].append("HW_CPU_X86_AVX3")
    assert "unknown trait 'HW_CPU_X86_AVX3'" in newer.error("fleet import", saved(fleet))
    assert len(newer.json("list")) == 1


def test_what_an_import_from_placement_leaves_out_is_named(empty, placement, saved):
    empty("fleet import", placement(provider(1, "a", VCPU=1), provider(2, "gone", VCPU=1)))
    child = provider(3, "a_nic", 1, SRIOV_NET_VF=1) | {"aggregates": [uuid(9)]}
    run = empty("fleet import", saved({"resource_providers": [provider(1, "a", VCPU=1), child]}))
    notes = " ".join(run.err.split())
    assert "Ignored the aggregates of these child providers: a_nic." in notes
    assert "This file has no consumers" in notes
    assert "were left as they are: gone." in notes
