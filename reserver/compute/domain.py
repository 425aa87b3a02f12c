"""libvirt's XML: a guest's definition, and the label that it carries."""

import json
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec

from reserver.compute import binding
from reserver.importers.sources import capabilities
from reserver.model.messages.orders import Order
from reserver.model.specs.host import Allocations

PREFIX = "reserver-"
NAMESPACE = "urn:reserver:guest:1"
DISK = "vda"
ElementTree.register_namespace("reserver", NAMESPACE)


class Label(msgspec.Struct, frozen=True):
    """What a guest says of itself. It names its host, since agents may share one libvirt."""

    host: str
    claim: str
    instance: str
    allocations: Allocations
    disk: str


def definition(order: Order, disk: Path, host_xml: str, network: str | None) -> str:
    """`host_xml` is the host's capabilities."""
    kvm = capabilities.has_kvm(host_xml)
    domain = Element("domain", type="kvm" if kvm else "qemu")
    SubElement(domain, "name").text = PREFIX + order.claim
    SubElement(domain, "title").text = _printable(order.name)
    label = Label(order.host, order.claim, order.instance, order.allocations, order.disk)
    # ASCII JSON, because XML has no way to hold a control character.
    text = json.dumps(msgspec.to_builtins(label))
    SubElement(SubElement(domain, "metadata"), f"{{{NAMESPACE}}}guest").text = text
    SubElement(SubElement(domain, "os"), "type").text = "hvm"
    SubElement(SubElement(domain, "features"), "acpi")
    cpu = SubElement(domain, "cpu", {"mode": "host-model"} if kvm else {})
    binding.bind(domain, cpu, order.allocations, capabilities.nodes(host_xml))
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


def read_label(xml: str) -> Label:
    return msgspec.json.decode(ElementTree.fromstring(xml).text or "", type=Label)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
