"""libvirt's XML: a guest's definition, the label that it carries, and the host's CPU."""

import json
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec

from reserver.compute.driver import Refusal
from reserver.model.host import Allocations, totals
from reserver.model.orders import Order

PREFIX = "reserver-"
NAMESPACE = "urn:reserver:guest:1"
ElementTree.register_namespace("reserver", NAMESPACE)

# Where libvirt's name for a CPU feature differs from os-traits'.
_FEATURES = {
    "aes": "AESNI",
    "fma": "FMA3",
    "pclmuldq": "CLMUL",
    "pni": "SSE3",
    "sha-ni": "SHA",
}


class Label(msgspec.Struct, frozen=True):
    """What a guest says of itself. It names its host, since agents may share one libvirt."""

    host: str
    claim: str
    instance: str
    allocations: Allocations
    disk: str


def definition(order: Order, disk: Path, *, kvm: bool, network: str | None) -> str:
    resources = totals(order.allocations)
    for needed in ("VCPU", "MEMORY_MB"):
        if not resources.get(needed):
            raise Refusal(f"a real guest needs {needed} in its request", blameless=True)
    domain = Element("domain", type="kvm" if kvm else "qemu")
    SubElement(domain, "name").text = PREFIX + order.claim
    SubElement(domain, "title").text = _printable(order.name)
    label = Label(order.host, order.claim, order.instance, order.allocations, order.disk)
    # ASCII JSON, because XML has no way to hold a control character.
    text = json.dumps(msgspec.to_builtins(label))
    SubElement(SubElement(domain, "metadata"), f"{{{NAMESPACE}}}guest").text = text
    SubElement(domain, "memory", unit="MiB").text = str(resources["MEMORY_MB"])
    SubElement(domain, "vcpu").text = str(resources["VCPU"])
    SubElement(SubElement(domain, "os"), "type").text = "hvm"
    SubElement(SubElement(domain, "features"), "acpi")
    if kvm:
        SubElement(domain, "cpu", mode="host-model")
    devices = SubElement(domain, "devices")
    drive = SubElement(devices, "disk", type="file", device="disk")
    SubElement(drive, "driver", name="qemu", type="qcow2")
    SubElement(drive, "source", file=str(disk))
    SubElement(drive, "target", dev="vda", bus="virtio")
    if network:
        interface = SubElement(devices, "interface", type="network")
        SubElement(interface, "source", network=network)
        SubElement(interface, "model", type="virtio")
    SubElement(devices, "console", type="pty")
    return ElementTree.tostring(domain, encoding="unicode")


def read_label(xml: str) -> Label:
    return msgspec.json.decode(ElementTree.fromstring(xml).text or "", type=Label)


def has_kvm(capabilities: str) -> bool:
    root = ElementTree.fromstring(capabilities)
    native = root.findtext("host/cpu/arch")
    return root.find(f"guest/arch[@name='{native}']/domain[@type='kvm']") is not None


def host_cpu(capabilities: str) -> str:
    cpu = ElementTree.fromstring(capabilities).find("host/cpu")
    return "<cpu/>" if cpu is None else ElementTree.tostring(cpu, encoding="unicode")


def cpu_traits(*descriptions: str) -> tuple[str, ...]:
    """The traits that os-traits has for the architecture and features in these <cpu> elements."""
    import os_traits

    cpus = [ElementTree.fromstring(each) for each in descriptions]
    arch = (cpus[0].findtext("arch") or "").upper()
    family = "X86" if arch in ("X86_64", "I686") else arch
    names = {f"HW_ARCH_{arch}"}
    for feature in (each for cpu in cpus for each in cpu.iter("feature")):
        if feature.get("policy", "require") == "require":
            name = feature.get("name", "")
            name = _FEATURES.get(name, name.upper().replace(".", "").replace("-", "_"))
            names |= {f"HW_CPU_{family}_{name}", f"HW_CPU_{family}_{name.replace('_', '')}"}
    return tuple(sorted(names.intersection(os_traits.get_traits())))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
