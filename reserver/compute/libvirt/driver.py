"""The driver for real guests: QEMU, with KVM where there is one, through libvirt."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import libvirt
from msgspec.structs import replace

from reserver.compute.driver import GuestInfo, Refusal, missing_disk
from reserver.compute.libvirt import (
    devices,
    files,
    foreign,
    guests,
    migration,
    numa,
    seed,
    shutdown,
)
from reserver.compute.libvirt import domain as xml
from reserver.compute.libvirt.definitions import Definitions
from reserver.compute.libvirt.disks import GIB, Disks
from reserver.conf import Settings
from reserver.errors import BadInput
from reserver.importers.sources import capabilities
from reserver.model import limits
from reserver.model.messages.guests import (
    MIGRATION,
    MISSING,
    Description,
    ForeignGuest,
    GuestDetails,
)
from reserver.model.messages.orders import Order
from reserver.model.specs.host import Host, Inventory, Provider, renamed_allocations, totals

_P = ParamSpec("_P")
_T = TypeVar("_T")
_NOT_RUNNING = (
    libvirt.VIR_CONNECT_LIST_DOMAINS_SHUTOFF,
    libvirt.VIR_CONNECT_LIST_DOMAINS_PAUSED | libvirt.VIR_CONNECT_LIST_DOMAINS_OTHER,
)


def _connected(
    method: Callable[Concatenate["LibvirtDriver", _P], _T],
) -> Callable[Concatenate["LibvirtDriver", _P], _T]:
    """Run with a connection, and turn every failure into a Refusal."""

    @functools.wraps(method)
    def call(driver: "LibvirtDriver", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            # A restart of libvirtd shows only when a call fails. Every method may be repeated.
            if driver._connection is not None:
                try:
                    return method(driver, *args, **kwargs)
                except libvirt.libvirtError:
                    if driver._connection.isAlive():
                        raise
                driver.close()
            driver._connection = libvirt.open(driver._settings.libvirt_uri)
            return method(driver, *args, **kwargs)
        except libvirt.libvirtError as error:
            raise Refusal(f"libvirt: {' '.join(str(error).split())}") from error
        except OSError as error:
            raise Refusal(str(error)) from error

    return call


class LibvirtDriver:
    """Guests are persistent domains that never start by themselves, so a reboot stops them."""

    def __init__(self, settings: Settings) -> None:
        # Otherwise libvirt also prints each error, even an expected "no such domain".
        libvirt.registerErrorHandler(lambda context, error: None, None)
        self._settings = settings
        self._disks = Disks(settings.disk_path, settings.image_path, lambda: self._connection)
        self._definitions = Definitions(settings, self._disks)
        self._migrations = migration.Migrations(settings)
        self._devices: dict[str, devices.Device] = {}  # as they were discovered
        self._not_running: list[set[str]] = []
        self._connection: Any = None

    @_connected
    def discover(self, name: str) -> Host:
        text, reserved = self._connection.getCapabilities(), self._settings.reserved_memory_mb
        cpu = [capabilities.host_cpu(text)]
        # Capabilities leave out what the CPU's model implies. Not every model can be expanded.
        with contextlib.suppress(libvirt.libvirtError):
            expand = libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
            cpu.append(self._connection.baselineCPU(cpu, expand))
        if nodes := capabilities.nodes(text):
            tree = capabilities.host(name, text, reserved, cpu).tree
        else:
            _, memory_mb, cpus, *_ = self._connection.getInfo()
            memory = Inventory(memory_mb, min(reserved, memory_mb))
            flat = {"VCPU": Inventory(cpus), "MEMORY_MB": memory}
            tree = Provider("", flat, capabilities.cpu_traits(*cpu))
        tree = numa.with_pcpus(tree, nodes, self._definitions.cpus(self._connection).dedicated)
        self._devices = devices.allowed(self._connection, self._settings.devices)
        if self._settings.migration_uri:
            try:
                migration.check_uri(self._settings.migration_uri)
            except Refusal as error:
                raise BadInput(str(error)) from None
        inventory = tree.inventory | {"DISK_GB": Inventory(self._disks.total_gb())}
        tree = devices.in_tree(replace(tree, inventory=inventory), self._devices)
        return Host(name, tree, cell=self._settings.cell)

    def batch(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @_connected
    def check(self, order: Order) -> None:
        if order.purpose == "receive":
            migration.check_uri(self._settings.migration_uri)
        if (adopted := self._definitions.adopted(order.disk)) is None:
            self._disks.check(order.disk, totals(order.allocations).get("DISK_GB"))
        elif not order.replaces:
            foreign.check_disks(adopted, self._settings.disk_path)
        self._definitions.check_devices(self._connection, order)

    @_connected
    def prepare(self, order: Order) -> None:
        domain = self._find(order.claim)
        if domain is None or not domain.isActive():
            self._boot(order, domain, paused=True)

    @_connected
    def start(self, order: Order) -> None:
        domain = self._find(order.claim)
        state = guests.power(domain).state if domain else "missing"
        if state in ("missing", "stopped"):
            domain = self._boot(order, domain, paused=False)
        elif state == "prepared":
            domain.resume()
        else:
            shutdown.await_end(domain, self._settings.shutdown_timeout)
        # Grow the disk last. It cannot shrink again if the guest fails to start.
        size = totals(order.allocations).get("DISK_GB", 0) * GIB
        is_own = order.inherit and self._disks.path(order.disk).exists()
        if is_own and size > domain.blockInfo(xml.DISK)[0]:
            domain.blockResize(xml.DISK, size, libvirt.VIR_DOMAIN_BLOCK_RESIZE_BYTES)

    @_connected
    def stop(self, order: Order) -> None:
        if domain := self._find(order.claim):
            with guests.may_go_off(domain):
                if guests.power(domain).state == "running":
                    timeout = self._settings.shutdown_timeout if order.may_power_off else math.inf
                    shutdown.ask(domain, timeout)
            shutdown.power_off(domain)
            if self._definitions.adopted(order.disk) is not None:  # It may have been edited since.
                self._definitions.keep_adopted(order.disk, domain)

    @_connected
    def drop(self, order: Order) -> None:
        self.end_migration(order)
        self._remove(order, erase=order.erase)

    @_connected
    def receive(self, order: Order) -> str:
        return migration.target(self._settings, self._definitions.expect(self._connection, order))

    @_connected
    def migrate(self, order: Order) -> None:
        self._migrations.send(order.claim, self._find(order.claim), order.target or "")

    @_connected
    def end_migration(self, order: Order) -> None:
        self._migrations.end(order.claim, self._find(order.claim))
        self._definitions.stop_expecting(order)

    @_connected
    def adopt(self, order: Order) -> None:
        uuid = order.uuid or order.instance
        domain = guests.with_uuid(self._connection, uuid)
        if domain is None or ((own := guests.metadata(domain)) and own.claim != order.claim):
            raise Refusal(f"the host has no foreign domain with the UUID {uuid}")
        if not domain.isPersistent():
            self._connection.defineXML(domain.XMLDesc(libvirt.VIR_DOMAIN_XML_SECURE))
        domain.setAutostart(False)  # After a fence and an evacuation, it would run twice.
        self._definitions.keep_adopted(order.disk, domain)
        guests.set_metadata(domain, xml.GuestMetadata.of(order, adopted=uuid))

    @_connected
    def details(self, host: str, claim: str) -> GuestDetails:
        with guests.unless_gone():
            if (domain := self._find(claim)) and (own := guests.metadata(domain)):
                return self._details(domain, own)
        return MISSING

    @_connected
    def describe(self, host: str, claim: str) -> Description:
        if not ((domain := self._find(claim)) and (own := guests.metadata(domain))):
            raise Refusal("the guest is missing")
        root, console = guests.definition(domain), None
        if (log := root.find("devices/serial/log")) is not None:
            end = b""
            for suffix in ("", ".0"):  # virtlogd may have just begun a new file
                path, most = Path(log.attrib["file"] + suffix), limits.CONSOLE_BYTES - len(end)
                end = files.read_end(self._connection, path, most, self._settings.disk_path) + end
            console = end.decode(errors="replace")
        name = root.findtext("title") or domain.name()
        return Description(name, own.allocations, own.disk, console)

    @_connected
    def guests(self, host: str) -> list[GuestInfo]:
        found = []
        for domain in self._connection.listAllDomains():
            with guests.unless_gone():
                if (own := guests.metadata(domain)) and own.host == host:
                    details = self._details(domain, own)
                    found.append(
                        GuestInfo(own.claim, own.instance, details, own.allocations, own.disk)
                    )
        return found

    @_connected
    def foreign(self, host: str) -> list[ForeignGuest]:
        found = []
        for domain in self._connection.listAllDomains():
            with guests.unless_gone():
                if not guests.metadata(domain):
                    found.append(
                        foreign.guest(domain, host, self._settings.disk_path, self._devices)
                    )
        return found

    @_connected
    def has_changed(self) -> bool:
        before, listed = self._not_running, map(self._connection.listAllDomains, _NOT_RUNNING)
        self._not_running = [{domain.name() for domain in each} for each in listed]
        return self._not_running != before

    @_connected
    def hosts(self) -> list[str]:
        every = map(guests.metadata, self._connection.listAllDomains())
        return sorted({own.host for own in every if own})

    @_connected
    def rename(self, host: str, claim: str, new_name: str) -> None:
        if (domain := self._find(claim)) and (own := guests.metadata(domain)):
            allocations = renamed_allocations(own.allocations, new_name)
            guests.set_metadata(domain, replace(own, host=new_name, allocations=allocations))

    def load(self, host: str) -> float | None:
        return min(os.getloadavg()[0] / (os.cpu_count() or 1), 1.0)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(libvirt.libvirtError):
                connection.close()

    def _details(self, domain: Any, own: xml.GuestMetadata) -> GuestDetails:
        found = guests.details(domain, own.instance)
        is_leaving = found.state == "running" and self._migrations.is_sending(own.claim)
        return replace(found, cause=MIGRATION) if is_leaving else found

    def _boot(self, order: Order, domain: Any, *, paused: bool) -> Any:
        """Start a guest that is missing, shut off, or kept after a crash."""
        disk = self._disks.path(order.disk)
        exists = disk.exists() or self._definitions.adopted(order.disk) is not None
        fresh = domain is None and not order.inherit and not exists
        try:
            if not fresh and not exists:
                raise missing_disk(disk)
            self._definitions.check_devices(self._connection, order)
            if fresh:
                size_gb = totals(order.allocations).get("DISK_GB")
                self._disks.create(order.disk, order.image, size_gb, seed.volume(order))
            if domain is None:
                domain = self._definitions.define(self._connection, order)
            else:
                shutdown.power_off(domain)
            domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED if paused else 0)
        except (Refusal, libvirt.libvirtError):
            if paused:
                # If the guest cannot be removed, it stays counted until its claim is dropped.
                with contextlib.suppress(libvirt.libvirtError):
                    self._remove(order, erase=fresh)
            raise
        return domain

    def _remove(self, order: Order, *, erase: bool) -> None:
        adopted = self._definitions.adopted(order.disk)
        with guests.unless_gone():  # as one that was migrating here is, once it is off
            if domain := self._find(order.claim):
                shutdown.power_off(domain)
                guests.undefine(domain, keep_firmware_variables=adopted is not None and not erase)
        if erase:
            if adopted is not None:
                foreign.erase_disks(self._connection, adopted)
            self._disks.erase(order.disk)

    def _find(self, claim: str) -> Any:
        return guests.find(self._connection, claim)
