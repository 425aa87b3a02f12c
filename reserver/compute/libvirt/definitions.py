"""Defines the domain for a claim, with CPUs and devices that no other guest on the host has."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import libvirt
import msgspec

from reserver.compute.driver import Refusal
from reserver.compute.libvirt import devices, disks, guests, numa
from reserver.compute.libvirt import domain as xml
from reserver.conf import Settings
from reserver.importers.sources import capabilities
from reserver.model.messages.orders import Order
from reserver.model.specs import devices as device_providers
from reserver.model.specs.host import totals


class Definitions:
    def __init__(self, settings: Settings, files: disks.Disks) -> None:
        self._settings, self._disks = settings, files
        # A guest that is to migrate here has no domain yet, so a file holds its CPUs.
        self._incoming = settings.state_path / "incoming"

    def cpus(self, connection: Any) -> numa.HostCpus:
        nodes = capabilities.nodes(connection.getCapabilities())
        every = frozenset(
            [cpu for each in nodes for cpu in each.cpus] or range(connection.getInfo()[2])
        )
        return numa.HostCpus(every, numa.dedicated_cpus(self._settings.dedicated_cpus, every))

    def define(self, connection: Any, order: Order) -> Any:
        self._make_way(connection, order)
        if (domain := self.adopted(order.disk)) is None:
            seed, console = (self._disks.path(order.disk, s) for s in (disks.SEED, disks.CONSOLE))
            if not console.exists():  # or libvirt would make it, for root alone to read
                self._disks.write(order.disk, disks.CONSOLE, b"")
            files = xml.Files(
                self._disks.path(order.disk), seed if seed.exists() else None, console
            )
            host_xml, network = connection.getCapabilities(), self._settings.libvirt_network
            domain = xml.new(order, files, host_xml, network)
        return connection.defineXML(xml.text(self._placed(connection, domain, order)))

    def expect(self, connection: Any, order: Order) -> Element:
        """The parts of the definition that a guest must change when it migrates here."""
        self._make_way(connection, order)
        domain = self._placed(connection, Element("domain"), order)
        own = xml.read_metadata(xml.text(domain.findall("metadata/*")[0]))
        if own.pinned:
            self._incoming.mkdir(parents=True, exist_ok=True)
            (part := self._file(order).with_suffix(".part")).write_text(own.text())
            part.rename(self._file(order))
        return domain

    def stop_expecting(self, order: Order) -> None:
        self._file(order).unlink(missing_ok=True)

    def adopted(self, disk: str) -> Element | None:
        """The definition of the adopted guest whose disk this is."""
        path = self._disks.path(disk, disks.DEFINITION)
        return ElementTree.fromstring(path.read_bytes()) if path.exists() else None

    def keep_adopted(self, disk: str, domain: Any) -> None:
        flags = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE
        root = guests.definition(domain, flags)
        # Without our metadata, so that it is a foreign guest again if someone defines it by hand.
        xml.remove(xml.child(root, "metadata"), xml.METADATA)
        self._disks.write(disk, disks.DEFINITION, xml.text(root).encode())

    def check_devices(self, connection: Any, order: Order) -> None:
        """Refuse unless the host offers the claim's devices, and no other guest has one."""
        if not (wanted := set(device_providers.among(order.allocations))):
            return
        if absent := wanted - devices.allowed(connection, self._settings.devices).keys():
            raise Refusal(f"[compute] devices allows no device {min(absent)} on this host")
        for path, resources in order.allocations.items():
            if path.rpartition("/")[2] in wanted and sum(resources.values()) > 1:
                raise Refusal(f"{path} is one device, but the claim has more of it")
        for other in connection.listAllDomains():
            with guests.unless_gone():
                taken = wanted.intersection(devices.attached(guests.definition(other)))
                if taken and other.UUIDString() != (order.uuid or order.instance):
                    raise Refusal(f"the domain {other.name()} has the device {min(taken)}")

    def _placed(self, connection: Any, domain: Element, order: Order) -> Element:
        cpus = self.cpus(connection)
        if "PCPU" in totals(order.allocations):
            expected = (each.read_bytes() for each in self._incoming.glob("*.json"))
            others = [msgspec.json.decode(each, type=xml.GuestMetadata) for each in expected]
            others += filter(None, map(guests.metadata, connection.listAllDomains()))
            taken = (cpu for each in others if each.claim != order.claim for cpu in each.pinned)
            cpus = cpus._replace(taken=frozenset(taken))
        return xml.placed(domain, order, connection.getCapabilities(), cpus)

    def _make_way(self, connection: Any, order: Order) -> None:
        """libvirt has one domain for each UUID, so that of the instance's last claim must go.

        If the move is turned back, the order to start that claim defines it again.
        """
        other = guests.with_uuid(connection, order.uuid or order.instance)
        own = other and guests.metadata(other)
        if own and own.instance == order.instance and not other.isActive():
            guests.undefine(other, keep_firmware_variables=self.adopted(own.disk) is not None)

    def _file(self, order: Order) -> Path:
        return self._incoming / f"{order.claim}.json"
