import pytest

from reserver.errors import BadInput
from reserver.importers import detect
from tests.unit.importers import openstack
from tests.unit.importers.openstack import printed


@pytest.fixture
def read(tmp_path):
    def flavors(listing, form="table", encoding="utf-8"):
        (path := tmp_path / "flavors").write_text(printed(listing, form), encoding, newline="\r\n")
        content, notes = detect.read_flavors(path)
        return {each.pop("name"): each for each in content["flavors"]}, notes

    return flavors


def having(properties):
    return [openstack.FLAVORS[0], ["1", "f", 4096, 0, 0, 4, True, 0, 1.0, properties]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", openstack.FORMATTERS)
def test_each_form_gives_the_same_flavors(read, form, encoding):
    flavors, notes = read(openstack.FLAVORS, form, encoding)
    node = {"resources": {"VCPU": 4, "CUSTOM_HUGEPAGES_1G": 8}, "count": 2}
    assert flavors == {
        "m1.small": {"resources": {"VCPU": 1, "MEMORY_MB": 2048, "DISK_GB": 31}},
        "gpu": {"resources": {"VCPU": 8, "MEMORY_MB": 32768, "VGPU": 1}, "traits": ["CUSTOM_A100"]},
        "nfv": {"resources": {"DISK_GB": 40}, "parts": {"numa": node}},
    }
    assert "Ignored the property hw:cpu_policy, in gpu." in notes


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        (
            {"resources:VCPU": "0", "resources:MEMORY_MB": "0", "resources:CUSTOM_METAL": "1"},
            {"resources": {"CUSTOM_METAL": 1}},
        ),
        (
            {"resources:PCPU": "4", "trait:CUSTOM_X": "forbidden"},
            {"resources": {"PCPU": 4, "MEMORY_MB": 4096}, "traits": ["!CUSTOM_X"]},
        ),
        (
            {"hw:mem_page_size": "2048"},
            {
                "parts": {
                    "numa": {"resources": {"VCPU": 4, "CUSTOM_HUGEPAGES_2M": 2048}, "count": 1}
                }
            },
        ),
        (
            {"hw:numa_nodes": "3"},
            {"parts": {"numa": {"resources": {"VCPU": 2, "MEMORY_MB": 1366}, "count": 3}}},
        ),
        (
            {"resources1:VCPU": "2", "trait_b:CUSTOM_X": "required", "group_policy": "isolate"},
            {
                "resources": {"MEMORY_MB": 4096},
                "isolate": True,
                "parts": {
                    "group1": {"resources": {"VCPU": 2}, "traits": []},
                    "group_b": {"resources": {}, "traits": ["CUSTOM_X"]},
                },
            },
        ),
    ],
)
def test_properties(read, properties, expected):
    assert read(having(properties))[0]["f"] == expected


@pytest.mark.parametrize("form", openstack.FORMATTERS)
def test_awkward_values_hide_no_property(read, form):
    properties = {"a": "it's | x, y", "pci_passthrough:alias": "a:1,b:2", "resources:VGPU": "1"}
    flavors, notes = read(having(properties), form)
    assert flavors["f"]["resources"]["VGPU"] == 1
    assert notes[2:] == [f"Ignored the property {each}, in f." for each in list(properties)[:2]]


@pytest.mark.parametrize(
    "name",
    ["resources:VGPU", "resources:NONE", "trait:CUSTOM_X", "hw:numa_nodes", "hw:mem_page_size"],
)
def test_a_bad_property_is_named(read, name):
    with pytest.raises(BadInput, match=f"row 4, column 'Properties': {name}: "):
        read(having({name: "many"}))
