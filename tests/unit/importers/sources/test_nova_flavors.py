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


def on_nodes(count=1, **resources):
    return {"parts": {"numa": {"resources": resources, "count": count}}, "allow_flat": True}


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
        "nfv": {"resources": {"DISK_GB": 40}, "parts": {"numa": node}, "allow_flat": True},
    }
    assert not [each for each in notes if "property" in each]


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        (
            {"resources:VCPU": "0", "resources:MEMORY_MB": "0", "resources:CUSTOM_METAL": "1"},
            {"resources": {"CUSTOM_METAL": 1}},
        ),
        (
            {"resources:PCPU": "4", "trait:CUSTOM_X": "forbidden"},
            on_nodes(PCPU=4, MEMORY_MB=4096) | {"traits": ["!CUSTOM_X"]},
        ),
        ({"hw:cpu_policy": "dedicated"}, on_nodes(PCPU=4, MEMORY_MB=4096)),
        (
            {"hw:cpu_policy": "dedicated", "hw:emulator_threads_policy": "isolate"},
            on_nodes(PCPU=5, MEMORY_MB=4096),
        ),
        (
            {
                "hw:cpu_policy": "dedicated",
                "hw:cpu_thread_policy": "isolate",
                "hw:emulator_threads_policy": "isolate",
                "hw:numa_nodes": "2",
            },
            on_nodes(2, PCPU=2, MEMORY_MB=2048)
            | {"resources": {"PCPU": 1}, "traits": ["!HW_CPU_HYPERTHREADING"]},
        ),
        (
            {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "^0"},
            on_nodes(VCPU=1, PCPU=3, MEMORY_MB=4096),
        ),
        (
            {"hw:cpu_policy": "mixed", "hw:cpu_realtime_mask": "1-3,^2"},
            on_nodes(VCPU=2, PCPU=2, MEMORY_MB=4096),
        ),
        (
            {"hw:pmem": "4gb, 4gb"},
            on_nodes(VCPU=4, MEMORY_MB=4096) | {"resources": {"CUSTOM_PMEM_NAMESPACE_4GB": 2}},
        ),
        (
            {"hw:mem_encryption": "True", "hw:tpm_version": "2.0", "os:secure_boot": "required"},
            {
                "resources": {"VCPU": 4, "MEMORY_MB": 4096, "MEM_ENCRYPTION_CONTEXT": 1},
                "traits": [
                    "COMPUTE_SECURITY_TPM_TIS",
                    "COMPUTE_SECURITY_TPM_2_0",
                    "COMPUTE_SECURITY_UEFI_SECURE_BOOT",
                    "HW_CPU_X86_AMD_SEV",
                ],
            },
        ),
        (
            {"hw:mem_page_size": "2048"},
            on_nodes(VCPU=4, CUSTOM_HUGEPAGES_2M=2048),
        ),
        (
            {"hw:numa_nodes": "3"},
            on_nodes(3, VCPU=2, MEMORY_MB=1366),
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
    ("name", "value"),
    [("trait:CUSTOM_X", "preferred"), ("trait:ssd", "required"), ("resources:VGPU", "many")],
)
def test_an_odd_trait_or_amount_is_skipped_with_a_warning(read, name, value):
    flavors, notes = read(having({name: value, "trait:CUSTOM_Y": "required"}))
    assert flavors["f"] == {"resources": {"VCPU": 4, "MEMORY_MB": 4096}, "traits": ["CUSTOM_Y"]}
    assert notes[-1].startswith(f"Warning: skipped the property {name}: ")
    assert notes[-1].endswith(", in f.")


@pytest.mark.parametrize("title", ["Name", "RAM", "VCPUs"])
def test_a_missing_column_is_named(read, title):
    at = openstack.FLAVORS[0].index(title)
    with pytest.raises(BadInput, match=f"has no column '{title}'"):
        read([row[:at] + row[at + 1 :] for row in openstack.FLAVORS], "csv")


@pytest.mark.parametrize("name", ["hw:numa_nodes", "hw:mem_page_size", "hw:cpu_policy"])
def test_a_bad_property_is_named(read, name):
    with pytest.raises(BadInput, match=f"row 4, column 'Properties': {name}: "):
        read(having({name: "many"}))
