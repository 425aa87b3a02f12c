"""Domains that Reserver did not make: what each takes of its host, and their disks."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import libvirt
from msgspec.structs import replace

from reserver.compute.driver import Refusal
from reserver.compute.libvirt import devices, guests
from reserver.compute.libvirt.disks import GIB
from reserver.importers.sources import capabilities
from reserver.model import validation
from reserver.model.messages.guests import ForeignGuest


def guest(
    domain: Any, host: str, disk_path: Path, allowed: Mapping[str, devices.Device]
) -> ForeignGuest:
    root = guests.definition(domain)  # in which libvirt gives every size in KiB
    kib, pages = int(root.findtext("memory", "0")), root.findall("memoryBacking/hugepages/page")
    size = {"VCPU": int(root.findtext("vcpu", "1")), "MEMORY_MB": -(-kib // 1024)}
    if len(pages) == 1 and not pages[0].get("nodeset"):
        page_kib = int(pages[0].attrib["size"])
        size = {"VCPU": size["VCPU"], capabilities.page_class(page_kib): -(-kib // page_kib)}
    stored = 0
    for path in (each for each in _own_files(root) if each.is_relative_to(disk_path)):
        with contextlib.suppress(libvirt.libvirtError):  # A missing disk takes no room.
            stored += domain.blockInfo(str(path))[0]
    allocations = {host: size | ({"DISK_GB": -(-stored // GIB)} if stored else {})}
    for name in filter(allowed.__contains__, devices.attached(root)):
        allocations[f"{host}/{name}"] = {allowed[name].resource: 1}
    details = replace(guests.details(domain, None), size=allocations)
    return ForeignGuest(validation.storable(domain.name(), 200), details)


def check_disks(root: Element, shared: Path) -> None:
    """Only a file in the `shared` folder is known to be the same file on another host."""
    for source in root.iterfind("devices/disk/source"):
        name = source.get("file") or source.get("dev") or source.get("volume")
        if name and not Path(name).is_relative_to(shared):
            raise Refusal(f"the adopted guest's disk {name} is not in {shared}", blameless=True)
        if name and not Path(name).exists():
            raise Refusal(f"the two hosts share no storage: {name} is missing here", blameless=True)


def erase_disks(connection: Any, root: Element) -> None:
    """A file that another domain has is left, and so is any disk that is not a file."""
    others = (guests.definition(each) for each in connection.listAllDomains())
    in_use = {
        each.get("file") for other in others for each in other.iterfind("devices/disk//source")
    }
    for path in (each for each in _own_files(root) if str(each) not in in_use):
        try:
            path.unlink(missing_ok=True)
        except PermissionError:  # as in libvirt's own folder for images
            connection.storageVolLookupByPath(str(path)).delete()


def _own_files(root: Element) -> Iterator[Path]:
    for disk in root.iterfind("devices/disk[@type='file'][@device='disk']"):
        if disk.find("readonly") is None and disk.find("shareable") is None:
            yield from (Path(each.attrib["file"]) for each in disk.iterfind("source[@file]"))
