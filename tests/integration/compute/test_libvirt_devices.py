"""GPUs and network cards on libvirt's test driver, whose capabilities are those of a file."""

import re
from xml.etree import ElementTree

import libvirt
import pytest

from reserver.client import Client
from reserver.compute.libvirt import devices
from reserver.compute.libvirt import domain as xml
from reserver.errors import BadInput
from tests.unit.importers.sources.test_capabilities import SAMPLE

MDEV = "4b20d080-1b54-4048-85b3-a6a62d165c01"
GPUS = {"pci-0000:3b:00.0": 0, "pci-0000:86:00.0": 2, "pci-0000:87:00.0": 2}
SETTING = "10de:20b5=PGPU, nvidia-35=VGPU"
NEAR = {
    "parts": {
        "cpu": {"resources": {"PCPU": 2, "MEMORY_MB": 64}},
        "gpu": {"resources": {"PGPU": 1}, "count": 2},
    },
    "same_subtree": [["cpu", "gpu"]],
}


def pci(bus, node, group, product="20b5", function=0):
    return f"""<device><name>pci_0000_{bus:02x}_00_{function}</name><capability type='pci'>
    <domain>0</domain><bus>{bus}</bus><slot>0</slot><function>{function}</function>
    <product id='0x{product}'/><vendor id='0x10de'/><numa node='{node}'/>
    <iommuGroup number='{group}'><address domain='0' bus='{bus}' slot='0' function='{function}'/>
    </iommuGroup></capability></device>"""


NODE = f"""<node>{pci(0x3B, 0, 1)}{pci(0x86, 2, 2)}{pci(0x87, 2, 3)}{pci(0x87, 2, 3, function=1)}
    {pci(0x5E, 0, 4)}{pci(0xAF, 2, 5, product="1eb8")}
    <device><name>mdev_{MDEV.replace("-", "_")}</name><parent>pci_0000_5e_00_0</parent>
    <capability type='mdev'><type id='nvidia-35'/><uuid>{MDEV}</uuid>
    <iommuGroup number='9'/></capability></device>
    <network><name>lan</name><bridge name='br9'/><ip address='192.0.2.1' netmask='255.255.255.0'>
    <dhcp><range start='192.0.2.10' end='192.0.2.99'/></dhcp></ip></network></node>"""


def create(domain, paused):
    """The test driver takes no flags."""
    domain.create()
    if paused:
        domain.suspend()


class Machine:
    def __init__(self, folder, monkeypatch):
        (folder / "node.xml").write_text(NODE)
        self.folder, self.connection = folder, libvirt.open(f"test://{folder}/node.xml")
        define, validate = libvirt.virConnect.defineXMLFlags, libvirt.VIR_DOMAIN_DEFINE_VALIDATE
        # Each connection to a file is a hypervisor of its own, which runs only domains of its type.
        monkeypatch.setattr(libvirt, "open", lambda uri: self.connection)
        monkeypatch.setattr(libvirt.virConnect, "close", lambda connection: None)
        monkeypatch.setattr(libvirt.virConnect, "getCapabilities", lambda connection: SAMPLE)
        monkeypatch.setattr(
            libvirt.virConnect,
            "defineXML",
            lambda c, text: define(
                c, re.sub('type="(kvm|qemu)"', 'type="test"', text, count=1), validate
            ),
        )
        monkeypatch.setattr(libvirt.virDomain, "undefineFlags", lambda domain, _: domain.undefine())
        monkeypatch.setattr(libvirt.virDomain, "createWithFlags", create)
        monkeypatch.setattr(libvirt.virDomain, "blockInfo", lambda *_: [2**30] * 3)

    def client(self, devices=SETTING, **options):
        lines = {"driver": "libvirt", "libvirt_network": "lan", "reserved_memory_mb": 0}
        lines |= {"devices": devices, "dedicated_cpus": "2,3,5"} | options
        text = "".join(f"{name} = {value}\n" for name, value in lines.items())
        (file := self.folder / "reserver.conf").write_text(
            f"[DEFAULT]\nhost = h\n[compute]\n{text}"
        )
        return Client.from_config(file)

    def domain(self, id):
        return ElementTree.fromstring(self.connection.lookupByUUIDString(id).XMLDesc())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def boot(client, request):
    reservation = client.boot(request)
    assert reservation.state == "committed", reservation.reason
    return reservation.instances[0]


def offered(client):
    paths = (each.path for each in client.host_show("h").providers)
    return sorted(path.removeprefix("h/") for path in paths if "-" in path)


def test_each_allowed_device_is_reported_once_under_its_node(machine):
    with machine.client() as client:
        gpus = [f"numa{node}/{name}" for name, node in GPUS.items()]
        assert offered(client) == [f"numa0/mdev-{MDEV}", *gpus]
        host = client.host_show("h")
        assert [host.capacity[each] for each in ("PGPU", "VGPU", "PCPU", "VCPU")] == [3, 1, 3, 2]
        assert host.providers[-1].counted_only == ()


def test_same_subtree_gives_a_domain_the_chosen_devices_and_the_cpus_of_their_node(machine):
    with machine.client() as client:
        instance = boot(client, NEAR)
        domain = machine.domain(instance.id)
        assert sorted(devices.attached(domain)) == ["pci-0000:86:00.0", "pci-0000:87:00.0"]
        assert [each.get("cpuset") for each in domain.iterfind("cputune/vcpupin")] == ["3", "5"]
        assert domain.find("numatune/memory").get("nodeset") == "2"

        small = {"VCPU": 1, "MEMORY_MB": 16}
        other = boot(client, {"resources": small | {"PGPU": 1, "VGPU": 1}})
        assert sorted(devices.attached(machine.domain(other.id))) == [
            f"mdev-{MDEV}",
            "pci-0000:3b:00.0",
        ]
        assert client.boot({"resources": small | {"PGPU": 1}}).cause == "no-capacity"
        assert "cannot move live" in client.instance_move(other.id, live=True).failed[0].reason


def test_a_guest_keeps_its_mac_address_through_a_resize_and_shows_its_address(machine):
    with machine.client(shutdown_timeout=0) as client:
        instance = boot(client, {"resources": {"VCPU": 1, "MEMORY_MB": 16}})
        before = machine.domain(instance.id)
        assert instance.addresses[0].startswith("192.0.2.")
        assert client.instance_resize(instance.id, {"MEMORY_MB": 32}).state == "committed"
        after = machine.domain(instance.id)
    assert before.findtext("name") != after.findtext("name")
    macs = [each.find("devices/interface/mac").get("address") for each in (before, after)]
    assert macs == [xml.mac_address(instance.id)] * 2


def test_a_guest_of_release_0_1_0_keeps_the_uuid_and_mac_address_that_libvirt_gave_it(machine):
    with machine.client(shutdown_timeout=0) as client:
        id = boot(client, {"resources": {"VCPU": 1, "MEMORY_MB": 16}}).id
        root, domain = machine.domain(id), machine.connection.lookupByUUIDString(id)
        domain.destroy()
        domain.undefine()
        xml.remove(root, "uuid")
        xml.remove(root.find("devices/interface"), "mac")
        (old := machine.connection.defineXML(xml.text(root))).create()
        uuid, mac = old.UUIDString(), ElementTree.fromstring(old.XMLDesc()).find(".//mac").attrib
        assert client.instance_resize(id, {"MEMORY_MB": 32}).state == "committed"
    root = machine.domain(uuid)
    assert (uuid != id, root.find(".//mac").attrib, root.findtext("memory")) == (True, mac, "32768")


def test_a_device_that_a_foreign_domain_has_is_given_to_no_guest(machine):
    root = ElementTree.fromstring(
        "<domain type='test'><name>theirs</name><memory>1024</memory><os><type>hvm</type></os>"
        "<devices/></domain>"
    )
    devices.attach(root.find("devices"), f"mdev-{MDEV}")
    request = {"resources": {"VCPU": 1, "MEMORY_MB": 16, "VGPU": 1}}
    with machine.client() as client:
        hold = client.reserve(request)
        machine.connection.defineXML(xml.text(root))
        assert "0 of 1 VGPU free" in client.commit(hold.id).reason
    with machine.client() as client:
        assert client.boot(request).cause == "no-capacity"


def test_a_known_host_follows_its_settings_and_an_import_leaves_its_devices(machine):
    with machine.client("0000:3b:00.0=PGPU") as client:
        assert offered(client) == ["numa0/pci-0000:3b:00.0"]
        fleet = {"hosts": [{"name": "h", "inventory": {"VCPU": 9, "MEMORY_MB": 99, "CUSTOM_X": 1}}]}
        client.fleet_import(fleet)
        assert offered(client) == ["pci-0000:3b:00.0"]
        assert client.host_show("h").providers[0].counted_only == ("CUSTOM_X",)
    with machine.client("10de:1eb8=PGPU") as client:
        assert offered(client) == ["pci-0000:af:00.0"]
        id = boot(client, {"resources": {"VCPU": 1, "MEMORY_MB": 16, "PGPU": 1, "CUSTOM_X": 1}}).id
        assert list(devices.attached(machine.domain(id))) == ["pci-0000:af:00.0"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devices": "0000:99:00.0=PGPU"}, "devices: this host has no PCI device at 0000:99:00.0"),
        ({"devices": "10de:20b5"}, "devices: expected DEVICE=CLASS"),
        ({"devices": "10de:20b5=GPU"}, "devices: unknown resource class 'GPU'"),
        ({"dedicated_cpus": "3-4"}, "dedicated_cpus: this host has no CPU 4"),
        ({"dedicated_cpus": "5-3"}, "dedicated_cpus: expected CPUs and ranges"),
        ({"migration_uri": "qemu+ssh://h/system?command=sh"}, "migration_uri must begin with"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(machine, options, words):
    with machine.client(**options) as client, pytest.raises(BadInput, match=words):
        client.host_list()
