import pytest

from reserver.errors import BadInput
from reserver.importers.sources import capabilities
from reserver.model.specs.host import host_entry, parse_host

# Node 0 has 16 GiB, of which 1 + 3 are huge pages. Node 2 has 4 GiB. Node 3 has no CPU.
SAMPLE = """<capabilities><host>
<cpu><arch>x86_64</arch><feature name='avx2'/></cpu>
<topology><cells num='3'>
  <cell id='0'><memory unit='KiB'>16777216</memory>
    <pages unit='KiB' size='4'>3145728</pages>
    <pages unit='KiB' size='2048'>512</pages>
    <pages unit='KiB' size='1048576'>3</pages>
    <cpus num='2'><cpu id='0'/><cpu id='2'/></cpus></cell>
  <cell id='2'><memory unit='KiB'>4194304</memory>
    <pages unit='KiB' size='4'>1048576</pages>
    <pages unit='KiB' size='2048'>0</pages>
    <cpus num='3'><cpu id='1'/><cpu id='3'/><cpu id='5'/></cpus></cell>
  <cell id='3'><memory unit='KiB'>4194304</memory>
    <pages unit='KiB' size='64'>65536</pages><cpus num='0'/></cell>
</cells></topology></host></capabilities>"""


def test_each_node_is_a_child_and_huge_pages_are_not_also_memory():
    host = capabilities.host("h", SAMPLE, reserved_memory_mb=1001)
    pages = {"CUSTOM_HUGEPAGES_2M": 512, "CUSTOM_HUGEPAGES_1G": 3}
    assert host.capacity() == {
        "h/numa0": {"VCPU": 2, "MEMORY_MB": 12288 - 600, **pages},
        "h/numa2": {"VCPU": 3, "MEMORY_MB": 4096 - 200},
        "h/numa3": {"MEMORY_MB": 4096 - 201},
    }
    assert host.tree.traits == ("HW_ARCH_X86_64", "HW_CPU_X86_AVX2")
    assert parse_host(host_entry(host), "host") == host


def test_no_more_is_reserved_than_there_is():
    capacity = capabilities.host("h", SAMPLE, reserved_memory_mb=10**6).capacity()
    assert [each["MEMORY_MB"] for each in capacity.values()] == [0, 0, 0]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("</host>", "", "is not XML"),
        ("capabilities>", "domain>", "got 'domain'"),
        ("<capabilities>", "<!DOCTYPE a><capabilities>", "DOCTYPE"),
        ("topology>", "other>", "lists no NUMA cell"),
        ("cell id='2'", "cell id='0'", "cell 0: is listed twice"),
        ("16777216", "lots", "cell 0: memory: expected a whole number"),
        ("16777216", "1024", "cell 0: its huge pages are more"),
        ("KiB", "MB", "expected the unit KiB"),
    ],
)
def test_bad_xml_is_refused_with_the_cause(old, new, words):
    with pytest.raises(BadInput, match=words):
        capabilities.host("h", SAMPLE.replace(old, new))
