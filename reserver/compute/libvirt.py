"""The driver for real guests: QEMU, with KVM where there is one, through libvirt."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar
from xml.etree import ElementTree

import msgspec
from msgspec.structs import replace

from reserver.compute import domain as xml
from reserver.compute.disks import GIB, Disks
from reserver.compute.driver import Found, Refusal, Underway
from reserver.conf import Settings
from reserver.errors import BadInput
from reserver.importers.sources import capabilities
from reserver.model.messages.orders import GuestState, Order
from reserver.model.specs.host import Host, Inventory, Provider, totals

_P = ParamSpec("_P")
_T = TypeVar("_T")
# When a guest was first asked to shut down. As live metadata it outlasts the agent, not the guest.
_ASKED = "urn:reserver:shutdown:1"
_SHUTTING_DOWN = "the guest is shutting down"


def _connected(
    method: Callable[Concatenate["LibvirtDriver", _P], _T],
) -> Callable[Concatenate["LibvirtDriver", _P], _T]:
    """Run with a connection, and turn every failure into a Refusal."""

    @functools.wraps(method)
    def call(driver: "LibvirtDriver", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        libvirt = driver._libvirt
        try:
            # A restart of libvirtd shows only when a call fails. Every method is safe twice.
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
        try:
            import libvirt
        except ImportError:
            raise BadInput(
                "[compute] driver: libvirt needs the libvirt extra: pip install 'reserver[libvirt]'"
            ) from None
        # Otherwise libvirt also prints each error, even an expected "no such domain".
        libvirt.registerErrorHandler(lambda context, error: None, None)
        self._libvirt = libvirt
        self._settings = settings
        self._disks = Disks(settings.disk_path, settings.image_path)
        self._connection: Any = None

    @_connected
    def discover(self, name: str) -> Host:
        """This machine, as a host of that name."""
        text, reserved = self._connection.getCapabilities(), self._settings.reserved_memory_mb
        cpu = [capabilities.host_cpu(text)]
        # Capabilities leave out what the CPU's model implies. Not every model can be expanded.
        with contextlib.suppress(self._libvirt.libvirtError):
            expand = self._libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
            cpu.append(self._connection.baselineCPU(cpu, expand))
        if capabilities.nodes(text):
            tree = capabilities.host(name, text, reserved, cpu).tree
        else:
            _, memory_mb, cpus, *_ = self._connection.getInfo()
            memory = Inventory(memory_mb, min(reserved, memory_mb))
            flat = {"VCPU": Inventory(cpus), "MEMORY_MB": memory}
            tree = Provider("", flat, capabilities.cpu_traits(*cpu))
        inventory = tree.inventory | {"DISK_GB": Inventory(self._disks.total_gb())}
        return Host(name, replace(tree, inventory=inventory), cell=self._settings.cell)

    def batch(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @_connected
    def check(self, order: Order) -> None:
        self._disks.check(order.disk, totals(order.allocations).get("DISK_GB"))

    @_connected
    def prepare(self, order: Order) -> None:
        domain = self._find(order.claim)
        if domain is None or not domain.isActive():
            self._boot(order, domain, paused=True)

    @_connected
    def start(self, order: Order) -> None:
        domain = self._find(order.claim)
        if domain is None or not domain.isActive():
            domain = self._boot(order, domain, paused=False)
        elif self._state(domain) == "prepared":
            domain.resume()
        else:
            self._outlast_shutdown(domain)
        # Last, since it cannot be undone: a guest that fails to start goes back to its old size.
        size = totals(order.allocations).get("DISK_GB", 0) * GIB
        if order.inherit and size > domain.blockInfo(xml.DISK)[0]:
            domain.blockResize(xml.DISK, size, self._libvirt.VIR_DOMAIN_BLOCK_RESIZE_BYTES)

    @_connected
    def stop(self, order: Order) -> None:
        if domain := self._find(order.claim):
            with self._may_go_off(domain):
                if self._state(domain) == "running":
                    self._ask_to_shut_down(domain)
            self._power_off(domain)

    @_connected
    def drop(self, order: Order) -> None:
        if domain := self._find(order.claim):
            self._power_off(domain)
            self._undefine(domain)
        if order.erase:
            self._disks.erase(order.disk)

    @_connected
    def state(self, host: str, claim: str) -> GuestState:
        domain = self._find(claim)
        return self._state(domain) if domain else "missing"

    @_connected
    def guests(self, host: str) -> list[Found]:
        found = []
        for domain in self._connection.listAllDomains():
            label = self._label(domain) if domain.name().startswith(xml.PREFIX) else None
            if label and label.host == host:
                state = self._state(domain)
                found.append(
                    Found(label.claim, label.instance, state, label.allocations, label.disk)
                )
        return found

    def load(self, host: str) -> float | None:
        return min(os.getloadavg()[0] / (os.cpu_count() or 1), 1.0)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(self._libvirt.libvirtError):
                connection.close()

    def _boot(self, order: Order, domain: Any, *, paused: bool) -> Any:
        """Start a guest that is shut off or missing."""
        disk = self._disks.path(order.disk)
        fresh = domain is None and not order.inherit and not disk.exists()
        try:
            if not fresh and not disk.exists():
                raise Refusal(f"the instance's disk {disk} is missing")
            if domain is None:
                host_xml = self._connection.getCapabilities()
                text = xml.definition(order, disk, host_xml, self._settings.libvirt_network)
                if fresh:
                    size_gb = totals(order.allocations).get("DISK_GB")
                    self._disks.create(order.disk, order.image, size_gb)
                domain = self._connection.defineXML(text)
            domain.createWithFlags(self._libvirt.VIR_DOMAIN_START_PAUSED if paused else 0)
        except (Refusal, self._libvirt.libvirtError):
            if paused:
                self._abandon(order, erase=fresh)
            raise
        return domain

    def _abandon(self, order: Order, *, erase: bool) -> None:
        """Tidy up after a failed prepare. What this leaves stays counted, until its drop."""
        with contextlib.suppress(self._libvirt.libvirtError):
            if domain := self._find(order.claim):
                self._power_off(domain)
                self._undefine(domain)
            if erase:
                self._disks.erase(order.disk)

    def _find(self, claim: str) -> Any:
        try:
            return self._connection.lookupByName(xml.PREFIX + claim)
        except self._libvirt.libvirtError as error:
            if error.get_error_code() != self._libvirt.VIR_ERR_NO_DOMAIN:
                raise
            return None

    def _label(self, domain: Any) -> xml.Label | None:
        libvirt = self._libvirt
        try:
            text = domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, xml.NAMESPACE)
            return xml.read_label(text)
        except libvirt.libvirtError as error:
            not_ours = (libvirt.VIR_ERR_NO_DOMAIN, libvirt.VIR_ERR_NO_DOMAIN_METADATA)
            if error.get_error_code() not in not_ours:
                raise
            return None
        except msgspec.DecodeError as error:
            # Skipping it would leave a guest uncounted.
            raise Refusal(f"the metadata of domain {domain.name()} is broken: {error}") from None

    def _state(self, domain: Any) -> GuestState:
        state, _ = domain.state()
        if state == self._libvirt.VIR_DOMAIN_SHUTOFF:
            return "stopped"
        return "prepared" if state == self._libvirt.VIR_DOMAIN_PAUSED else "running"

    def _ask_to_shut_down(self, domain: Any) -> None:
        """Raise Underway for as long as the guest has time. The agent must not wait here."""
        asked = self._asked(domain)
        if asked is None:
            self._note_asked(domain, asked := time.monotonic())
        if self._has_time(asked):
            # Each time: a guest that was still booting has missed the last one. libvirt refuses
            # for one that sleeps or is almost gone, and time settles both.
            with contextlib.suppress(self._libvirt.libvirtError):
                domain.shutdownFlags(self._libvirt.VIR_DOMAIN_SHUTDOWN_ACPI_POWER_BTN)
            raise Underway(_SHUTTING_DOWN)

    def _outlast_shutdown(self, domain: Any) -> None:
        """A shutdown cannot be called off, so raise Underway until it is over or has not come."""
        if (asked := self._asked(domain)) is not None:
            if self._has_time(asked):
                raise Underway(_SHUTTING_DOWN)
            with self._may_go_off(domain):
                self._note_asked(domain, None)
        # Last, because a guest that goes off takes its note with it.
        state, _ = domain.state()
        if state in (self._libvirt.VIR_DOMAIN_SHUTDOWN, self._libvirt.VIR_DOMAIN_SHUTOFF):
            raise Underway(_SHUTTING_DOWN)

    def _has_time(self, asked: float) -> bool:
        # Linux has one monotonic clock for all processes, and no guest outlives a reset of it.
        return 0 <= time.monotonic() - asked < self._settings.shutdown_timeout

    def _asked(self, domain: Any) -> float | None:
        note = ElementTree.fromstring(domain.XMLDesc()).findtext(f"metadata/{{{_ASKED}}}asked")
        return float(note) if note else None

    def _note_asked(self, domain: Any, when: float | None) -> None:
        libvirt, note = self._libvirt, None if when is None else f"<asked>{when!r}</asked>"
        kind, live = libvirt.VIR_DOMAIN_METADATA_ELEMENT, libvirt.VIR_DOMAIN_AFFECT_LIVE
        domain.setMetadata(kind, note, "shutdown", _ASKED, live)

    def _power_off(self, domain: Any) -> None:
        with self._may_go_off(domain):
            domain.destroy()

    @contextlib.contextmanager
    def _may_go_off(self, domain: Any) -> Iterator[None]:
        """A guest can go off between any two calls. One that fails for that is no fault."""
        try:
            yield
        except self._libvirt.libvirtError:
            if domain.isActive():
                raise

    def _undefine(self, domain: Any) -> None:
        # An operator's `virsh managedsave` or snapshot must not make a guest impossible to drop.
        domain.undefineFlags(
            self._libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE
            | self._libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
        )
