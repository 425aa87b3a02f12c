"""libvirt's XML: a guest's definition, and the metadata that it carries."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec

from reserver.compute.capacity import as_found
from reserver.compute.libvirt import devices, numa
from reserver.importers.sources import capabilities
from reserver.model.messages.orders import Order
from reserver.model.specs import devices as device_providers
from reserver.model.specs.host import Allocations, Host, Provider

PREFIX = "reserver-"
NAMESPACE = "urn:reserver:guest:1"
METADATA = f"{{{NAMESPACE}}}guest"
DISK, _SEED = "vda", "vdb"
ElementTree.register_namespace("reserver", NAMESPACE)


class GuestMetadata(msgspec.Struct, frozen=True, omit_defaults=True):
    """Reserver's record in a domain. It names the host, since agents may share one libvirt."""

    host: str
    claim: str
    instance: str
    allocations: Allocations
    disk: str
    pinned: tuple[int, ...] = ()  # the CPUs that it has to itself
    adopted: str | None = None  # its UUID, if it was adopted and so has a name of its own

    @classmethod
    def of(
        cls, order: Order, pinned: Iterable[int] = (), adopted: str | None = None
    ) -> "GuestMetadata":
        identity = order.host, order.claim, order.instance
        return cls(*identity, order.allocations, order.disk, tuple(pinned), adopted)

    def text(self) -> str:
        """It is stored as ASCII JSON, because XML cannot hold a control character."""
        return json.dumps(msgspec.to_builtins(self))

    def element(self) -> str:
        element = Element("guest")
        element.text = self.text()
        return text(element)


class Files(NamedTuple):
    disk: Path
    seed: Path | None  # a guest of release 0.1.0 has none
    console: Path


def new(order: Order, files: Files, host_xml: str, network: str | None) -> Element:
    """What a guest's domain has on any host. `host_xml` is libvirt's capabilities XML."""
    kvm, is_arm = capabilities.has_kvm(host_xml), capabilities.architecture(host_xml) == "aarch64"
    domain = Element("domain", type="kvm" if kvm else "qemu")
    SubElement(domain, "uuid").text = order.uuid or order.instance
    SubElement(domain, "title").text = _printable(order.name)
    SubElement(features := SubElement(domain, "features"), "acpi")
    if is_arm:
        # There, ACPI and booting from a disk both need UEFI, and QEMU has no default CPU.
        system = SubElement(domain, "os", firmware="efi")
        SubElement(system, "type", arch="aarch64", machine="virt").text = "hvm"
        SubElement(features, "gic", version="host" if kvm else "3")
        SubElement(domain, "cpu", mode="host-passthrough" if kvm else "maximum")
    else:
        SubElement(SubElement(domain, "os"), "type").text = "hvm"
        SubElement(domain, "cpu", {"mode": "host-model"} if kvm else {})
    parts = SubElement(domain, "devices")
    _disk(parts, files.disk, "qcow2", DISK)
    if files.seed:
        SubElement(_disk(parts, files.seed, "raw", _SEED), "readonly")
    if network:
        interface = SubElement(parts, "interface", type="network")
        SubElement(interface, "mac", address=order.mac or mac_address(order.instance))
        SubElement(interface, "source", network=network)
        SubElement(interface, "model", type="virtio")
    SubElement(SubElement(parts, "serial", type="pty"), "log", file=str(files.console), append="on")
    if capabilities.architecture(host_xml) == "x86_64":
        SubElement(parts, "panic", model="isa")  # without it, a guest that has panicked looks well
    return domain


def placed(domain: Element, order: Order, host_xml: str, cpus: numa.HostCpus) -> Element:
    """Give the domain the claim's name, metadata, CPUs, memory and devices, in place of its own."""
    cpu, parts, metadata = (child(domain, tag) for tag in ("cpu", "devices", "metadata"))
    remove(domain, "name", "vcpus", *numa.ELEMENTS)
    remove(cpu, "numa", "topology")
    remove(metadata, METADATA)
    SubElement(domain, "name").text = PREFIX + order.claim
    nodes = capabilities.nodes(host_xml)
    tree = capabilities.host(order.host, host_xml).tree if nodes else Provider()
    host = Host(order.host, numa.with_pcpus(tree, nodes, cpus.dedicated) if nodes else tree)
    pinned = numa.bind(domain, cpu, as_found(host, order), nodes, cpus)
    SubElement(metadata, METADATA).text = GuestMetadata.of(order, pinned).text()
    remove(parts, "hostdev[@type='pci']", "hostdev[@type='mdev']")
    for name in device_providers.among(order.allocations):
        devices.attach(parts, name)
    return domain


def mac_address(instance: str) -> str:
    """A local, unicast address with 40 bits of the instance's, so that none is likely to repeat."""
    return (b"\x52" + hashlib.blake2b(instance.encode(), digest_size=5).digest()).hex(":")


def read_metadata(xml: str) -> GuestMetadata:
    return msgspec.json.decode(ElementTree.fromstring(xml).text or "", type=GuestMetadata)


def text(element: Element) -> str:
    return ElementTree.tostring(element, encoding="unicode")


def remove(parent: Element, *paths: str) -> None:
    for found in [each for path in paths for each in parent.findall(path)]:
        parent.remove(found)


def child(parent: Element, tag: str) -> Element:
    found = parent.find(tag)
    return SubElement(parent, tag) if found is None else found


def _disk(parent: Element, path: Path, kind: str, target: str) -> Element:
    drive = SubElement(parent, "disk", type="file", device="disk")
    SubElement(drive, "driver", name="qemu", type=kind)
    SubElement(drive, "source", file=str(path))
    SubElement(drive, "target", dev=target, bus="virtio")
    return drive


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
