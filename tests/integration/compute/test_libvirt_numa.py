"""Guests' XML for a host with several nodes, as libvirt's own schema and parser take it."""

import contextlib
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import libvirt
import pytest

from reserver.compute.driver import Refusal
from reserver.compute.libvirt import domain as xml
from reserver.compute.libvirt.numa import HostCpus
from reserver.model.messages.ceilings import ceilings_of
from reserver.model.specs.host import Inventory, Provider
from tests import services
from tests.unit.compute import rig
from tests.unit.importers.sources.test_capabilities import SAMPLE

STRICT = {"mode": "strict"}


def written(allocations, dedicated=(), taken=(), host_xml=SAMPLE, **fields):
    order = rig.Ledger().order("a", "prepared", allocations=allocations, **fields)
    files = xml.Files(*(Path(f"/disks/a.{each}") for each in ("qcow2", "seed", "log")))
    cpus = HostCpus(frozenset([0, 1, 2, 3, 5]), frozenset(dedicated), frozenset(taken))
    return xml.text(xml.placed(xml.new(order, files, host_xml, "default"), order, host_xml, cpus))


def parsed(allocations, **fields):
    """The definition, as libvirt gives it back."""
    if not shutil.which("virt-xml-validate"):
        services.missing("needs libvirt's schemas")
    text = written(allocations, **fields).replace('type="qemu"', 'type="test"')
    with contextlib.closing(libvirt.open("test:///default")) as connection:
        domain = connection.defineXMLFlags(text, libvirt.VIR_DOMAIN_DEFINE_VALIDATE)
        text = domain.XMLDesc()
        domain.undefine()
    return ElementTree.fromstring(text)


def attributes(domain, path):
    return [each.attrib for each in domain.iterfind(path)]


def test_a_guest_is_bound_to_its_node():
    domain = parsed({"h/numa2": {"VCPU": 2, "MEMORY_MB": 64}, "h/numa0/gpu0": {"VGPU": 1}})
    assert (domain.findtext("vcpu"), domain.find("vcpu").get("cpuset")) == ("2", "1,3,5")
    assert attributes(domain, "numatune/*") == [STRICT | {"nodeset": "2"}]
    assert (domain.findtext("memory"), domain.find("memoryBacking")) == ("65536", None)


def test_cpus_and_huge_pages_each_come_from_their_own_node():
    domain = parsed({"h/numa2": {"VCPU": 1}, "h/numa0": {"CUSTOM_HUGEPAGES_1G": 2}})
    assert domain.find("vcpu").get("cpuset") == "1,3,5"
    assert attributes(domain, "numatune/*") == [STRICT | {"nodeset": "0"}]
    assert attributes(domain, "memoryBacking/hugepages/*") == [{"size": "1048576", "unit": "KiB"}]
    assert domain.findtext("memory") == str(2 * 2**20)


def test_a_guest_has_a_cell_for_each_node_and_page_size():
    domain = parsed(
        {
            "h/numa0": {"VCPU": 1, "CUSTOM_HUGEPAGES_2M": 16, "MEMORY_MB": 16},
            "h/numa2": {"VCPU": 2, "MEMORY_MB": 64},
        }
    )
    cells = [(each.get("cpus"), each["memory"]) for each in attributes(domain, "cpu/numa/cell")]
    assert cells == [("0", "32768"), (None, "16384"), ("1-2", "65536")]
    assert attributes(domain, "numatune/memnode") == [
        STRICT | {"cellid": str(cell), "nodeset": node} for cell, node in enumerate("002")
    ]
    pins = [each["cpuset"] for each in attributes(domain, "cputune/vcpupin")]
    assert pins == ["0,2", "1,3,5", "1,3,5"]
    pages = attributes(domain, "memoryBacking/hugepages/page")
    assert pages == [{"size": "2048", "unit": "KiB", "nodeset": "0"}]


def test_a_guest_that_spans_nodes_has_each_vcpu_on_the_node_that_gave_it():
    domain = parsed({"h/numa2": {"VCPU": 3, "MEMORY_MB": 64}, "h/numa0": {"VCPU": 1}})
    assert (domain.findtext("vcpu"), domain.find("vcpu").get("cpuset")) == ("4", "0-3,5")
    pins = [each["cpuset"] for each in attributes(domain, "cputune/vcpupin")]
    assert pins == ["0,2", "1,3,5", "1,3,5", "1,3,5"]
    assert attributes(domain, "numatune/*") == [STRICT | {"nodeset": "2"}]

    domain = parsed({"h/numa2": {"VCPU": 2, "MEMORY_MB": 64}, "h/numa0": {"MEMORY_MB": 17}})
    cells = [(each.get("cpus"), each["memory"]) for each in attributes(domain, "cpu/numa/cell")]
    assert (domain.findtext("memory"), cells) == ("82944", [(None, "17408"), ("0-1", "65536")])
    assert [each["nodeset"] for each in attributes(domain, "numatune/memnode")] == ["0", "2"]


def test_what_the_host_itself_gives_is_not_bound():
    domain = parsed({"h": {"VCPU": 1, "MEMORY_MB": 64}})
    assert (domain.find("vcpu").get("cpuset"), domain.find("numatune")) == (None, None)


@pytest.mark.parametrize(
    ("node", "cpus", "bound_to"), [("numa0", 2, "0,2"), ("numa0", 5, None), ("numa9", 2, None)]
)
def test_a_guest_is_bound_only_where_the_ledgers_node_is_the_machines(node, cpus, bound_to):
    """The machine has 2 CPUs on numa0 and 3 on numa2, so a node of 5 stands for both."""
    child = Provider(node, {"VCPU": Inventory(cpus)})
    tree = Provider("", {"MEMORY_MB": Inventory(64)}, children=(child,))
    allocations = {f"h/{node}": {"VCPU": 2}, "h": {"MEMORY_MB": 64}}
    domain = parsed(allocations, ceilings=ceilings_of("h", tree, allocations))
    assert (domain.findtext("vcpu"), domain.find("vcpu").get("cpuset")) == ("2", bound_to)


@pytest.mark.parametrize(
    ("allocations", "words"),
    [
        ({"h/numa3": {"VCPU": 1, "MEMORY_MB": 64}}, "no CPU on NUMA node 3"),
        ({"h/numa0": {"VCPU": 1}, "h/numa1": {"MEMORY_MB": 64}}, "no NUMA node 1"),
    ],
)
def test_a_node_that_the_machine_lacks_is_the_hosts_fault(allocations, words):
    with pytest.raises(Refusal, match=words) as refusal:
        written(allocations)
    assert not refusal.value.blameless


def test_each_dedicated_vcpu_has_a_cpu_that_no_other_guest_or_vcpu_may_use():
    allocations = {"h/numa2": {"PCPU": 1, "VCPU": 1, "MEMORY_MB": 64}}
    domain = parsed(allocations, dedicated=[3, 5], taken=[3])
    assert [each["cpuset"] for each in attributes(domain, "cputune/vcpupin")] == ["5", "1"]
    floating = parsed({"h": {"VCPU": 2, "MEMORY_MB": 64}}, dedicated=[3, 5])
    assert floating.find("vcpu").get("cpuset") == "0-2"
    with pytest.raises(Refusal, match="NUMA node 2 has no CPU left"):
        written(allocations, dedicated=[3, 5], taken=[3, 5])


@pytest.mark.parametrize("kvm", [False, True])
def test_a_domain_for_aarch64_has_uefi_and_nothing_of_a_pc(kvm, tmp_path):
    guest = "<guest><arch name='aarch64'><domain type='kvm'/></arch></guest>" * kvm
    host_xml = SAMPLE.replace("x86_64", "aarch64", 1).replace(
        "</capabilities>", f"{guest}</capabilities>"
    )
    (tmp_path / "domain.xml").write_text(
        text := written({"h": {"VCPU": 1, "MEMORY_MB": 64}}, host_xml=host_xml)
    )
    subprocess.run(["virt-xml-validate", tmp_path / "domain.xml", "domain"], check=True)
    domain = ElementTree.fromstring(text)
    assert attributes(domain, "os/type") == [{"arch": "aarch64", "machine": "virt"}]
    assert (domain.find("os").get("firmware"), domain.find("devices/panic")) == ("efi", None)
    assert domain.find("cpu").get("mode") == ("host-passthrough" if kvm else "maximum")
