"""libvirt's XML: a guest's definition, and the metadata that it carries."""

import json
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec
from msgspec.structs import replace

from reserver.compute.capacity import as_found
from reserver.compute.libvirt import numa
from reserver.importers.sources import capabilities
from reserver.model.messages.orders import Order
from reserver.model.specs.host import Allocations, Host, Provider, renamed_allocations

PREFIX = "reserver-"
NAMESPACE = "urn:reserver:guest:1"
DISK = "vda"
ElementTree.register_namespace("reserver", NAMESPACE)


class GuestMetadata(msgspec.Struct, frozen=True):
    """Reserver's record in a domain. It names the host, since agents may share one libvirt."""

    host: str
    claim: str
    instance: str
    allocations: Allocations
    disk: str


def definition(order: Order, disk: Path, host_xml: str, network: str | None) -> str:
    """Write the guest's domain XML. `host_xml` is libvirt's capabilities XML for the host."""
    kvm = capabilities.has_kvm(host_xml)
    domain = Element("domain", type="kvm" if kvm else "qemu")
    SubElement(domain, "name").text = PREFIX + order.claim
    SubElement(domain, "title").text = _printable(order.name)
    metadata = GuestMetadata(order.host, order.claim, order.instance, order.allocations, order.disk)
    # It is stored as ASCII JSON, because XML cannot hold a control character.
    text = json.dumps(msgspec.to_builtins(metadata))
    SubElement(SubElement(domain, "metadata"), f"{{{NAMESPACE}}}guest").text = text
    SubElement(SubElement(domain, "os"), "type").text = "hvm"
    SubElement(SubElement(domain, "features"), "acpi")
    cpu = SubElement(domain, "cpu", {"mode": "host-model"} if kvm else {})
    nodes = capabilities.nodes(host_xml)
    host = capabilities.host(order.host, host_xml) if nodes else Host(order.host, Provider())
    numa.bind(domain, cpu, as_found(host, order), nodes)
    devices = SubElement(domain, "devices")
    drive = SubElement(devices, "disk", type="file", device="disk")
    SubElement(drive, "driver", name="qemu", type="qcow2")
    SubElement(drive, "source", file=str(disk))
    SubElement(drive, "target", dev=DISK, bus="virtio")
    if network:
        interface = SubElement(devices, "interface", type="network")
        SubElement(interface, "source", network=network)
        SubElement(interface, "model", type="virtio")
    SubElement(devices, "console", type="pty")
    return ElementTree.tostring(domain, encoding="unicode")


def read_metadata(xml: str) -> GuestMetadata:
    return msgspec.json.decode(ElementTree.fromstring(xml).text or "", type=GuestMetadata)


def renamed(metadata: GuestMetadata, host: str) -> str:
    """The metadata's element, for a guest whose host now has this name."""
    allocations = renamed_allocations(metadata.allocations, host)
    element = Element("guest")
    element.text = json.dumps(
        msgspec.to_builtins(replace(metadata, host=host, allocations=allocations))
    )
    return ElementTree.tostring(element, encoding="unicode")


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
