"""The PCI and mediated devices that `[compute] devices` allows, and their place in a domain."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import libvirt

from reserver.errors import BadInput
from reserver.model import validation
from reserver.model.specs import devices
from reserver.model.specs.host import Inventory, Provider

LOG = logging.getLogger(__name__)

_SETTING = "[compute] devices"
_ADDRESS = ("domain", "bus", "slot", "function")
_PCI = libvirt.VIR_CONNECT_LIST_NODE_DEVICES_CAP_PCI_DEV
_MDEV = libvirt.VIR_CONNECT_LIST_NODE_DEVICES_CAP_MDEV


class Device(NamedTuple):
    name: str  # its provider's
    model: str  # a PCI device's vendor and product, or a mediated one's type
    node: int | None
    iommu_group: str | None
    parent: str | None = None  # the PCI device that a mediated one is a part of
    resource: str = ""

    def provider(self) -> Provider:
        trait = re.sub(
            "[^A-Z0-9]+", "_", f"CUSTOM_{self.name.partition('-')[0]}_{self.model}".upper()
        )
        return Provider(self.name, {self.resource: Inventory(1)}, (trait,))


def allowed(connection: Any, entries: Sequence[str]) -> dict[str, Device]:
    """By name. Of devices that cannot be in two guests at once, only the first is taken."""
    if not (classes := dict(map(_entry, entries))):
        return {}
    every, matched = _listed(connection), []
    unmatched = classes.keys() - {key for each in every for key in _keys(each)}
    for key in sorted(unmatched):
        if devices.is_device(f"pci-{key}"):
            raise BadInput(f"{_SETTING}: this host has no PCI device at {key}")
        LOG.warning("%s: this host has no device %s", _SETTING, key)
    for device in every:
        if resource := next((classes[key] for key in _keys(device) if key in classes), None):
            matched.append(device._replace(resource=resource))
    divided, found = {each.parent for each in matched}, dict[object, Device]()
    for device in matched:
        first = found.setdefault(device.iommu_group or device.name, device)
        if device.name in divided:
            LOG.warning("%s is not offered whole, because its mediated devices are", device.name)
        elif first is not device:
            LOG.warning("%s is not offered: %s is in its IOMMU group", device.name, first.name)
    return {each.name: each for each in found.values() if each.name not in divided}


def in_tree(tree: Provider, found: dict[str, Device]) -> Provider:
    """The tree with each device under its NUMA node."""
    nodes = (Provider(f"numa{each.node}", children=(each.provider(),)) for each in found.values())
    return devices.added(tree, Provider(children=tuple(nodes)))


def attach(parent: Element, name: str) -> None:
    kind, _, id = name.partition("-")
    options = {"managed": "yes"} if kind == "pci" else {"model": "vfio-pci"}
    hostdev = SubElement(parent, "hostdev", options, mode="subsystem", type=kind)
    numbers = zip(_ADDRESS, re.split("[:.]", id), strict=False)
    address = {field: f"0x{each}" for field, each in numbers} if kind == "pci" else {"uuid": id}
    SubElement(SubElement(hostdev, "source"), "address", address)


def attached(domain: Element) -> Iterator[str]:
    """The names of the host's devices that a domain has, as a device or as a network card."""
    for address in domain.iterfind("devices/*/source/address"):
        if uuid := address.get("uuid"):
            yield f"mdev-{uuid}"
        elif "slot" in address.attrib:
            yield _pci_name([address.get(field, "0") for field in _ADDRESS])


def _entry(text: str) -> tuple[str, str]:
    key, _, resource = (each.strip() for each in text.rpartition("="))
    if not key:
        example = "such as 10de:20b5=PGPU"
        raise BadInput(
            f"{_SETTING}: expected DEVICE=CLASS, {example}, got {validation.quoted(text)}"
        )
    return key.lower(), validation.resource_class(resource, _SETTING)


def _keys(device: Device) -> tuple[str, str]:
    """What an entry may call it, the more exact name first."""
    return device.name.partition("-")[2], device.model.lower()


def _listed(connection: Any) -> list[Device]:
    """PCI devices by address, and then the mediated devices that exist now."""
    listed = connection.listAllDevices(_PCI | _MDEV)
    described = {each.name(): ElementTree.fromstring(each.XMLDesc()) for each in listed}
    inactive = set()  # defined, but not started
    with contextlib.suppress(libvirt.libvirtError):  # Not every driver has such devices.
        inactive = {each.name() for each in connection.listAllDevices(_MDEV) if not each.isActive()}
    pci, mediated = {}, []
    for name, root in described.items():
        if (found := root.find("capability[@type='pci']")) is not None:
            ids = (_attribute(found, each, "id") or "" for each in ("vendor", "product"))
            node = _attribute(found, "numa", "node")
            pci[name] = Device(
                _pci_name([found.findtext(field, "0") for field in _ADDRESS]),
                ":".join(each.removeprefix("0x") for each in ids),
                int(node) if node else None,
                _attribute(found, "iommuGroup", "number"),
            )
    for name, root in described.items():
        found, parent = root.find("capability[@type='mdev']"), pci.get(root.findtext("parent"))
        if found is not None and parent and name not in inactive:
            uuid = name.removeprefix("mdev_")[:36].replace("_", "-")
            model = _attribute(found, "type", "id") or ""
            mediated.append(Device(f"mdev-{uuid}", model, parent.node, None, parent.name))
    return [*sorted(pci.values()), *sorted(mediated)]


def _attribute(parent: Element, tag: str, name: str) -> str | None:
    child = parent.find(tag)
    return None if child is None else child.get(name)


def _pci_name(numbers: Sequence[str]) -> str:
    domain, bus, slot, function = (int(each, 16 if "x" in each else 10) for each in numbers)
    return f"pci-{domain:04x}:{bus:02x}:{slot:02x}.{function}"
