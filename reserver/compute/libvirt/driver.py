"""The driver for real guests: QEMU, with KVM where there is one, through libvirt."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar
from xml.etree import ElementTree

import libvirt
import msgspec
from msgspec.structs import replace

from reserver.compute.driver import GuestInfo, InProgress, Refusal, missing_disk
from reserver.compute.libvirt import domain as xml
from reserver.compute.libvirt.disks import GIB, Disks
from reserver.conf import Settings
from reserver.importers.sources import capabilities
from reserver.model.messages.orders import GuestState, Order
from reserver.model.specs.host import Host, Inventory, Provider, totals

_P = ParamSpec("_P")
_T = TypeVar("_T")
# The time of the first request to shut down is kept in the guest's live metadata, so that it
# survives a restart of the agent and disappears when the guest stops.
_ASKED = "urn:reserver:shutdown:1"
_SHUTTING_DOWN = "the guest is shutting down"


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
        self._connection: Any = None

    @_connected
    def discover(self, name: str) -> Host:
        text, reserved = self._connection.getCapabilities(), self._settings.reserved_memory_mb
        cpu = [capabilities.host_cpu(text)]
        # Capabilities leave out what the CPU's model implies. Not every model can be expanded.
        with contextlib.suppress(libvirt.libvirtError):
            expand = libvirt.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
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
        elif _state(domain) == "prepared":
            domain.resume()
        else:
            self._await_shutdown(domain)
        # Grow the disk last. It cannot shrink again if the guest fails to start.
        size = totals(order.allocations).get("DISK_GB", 0) * GIB
        if order.inherit and size > domain.blockInfo(xml.DISK)[0]:
            domain.blockResize(xml.DISK, size, libvirt.VIR_DOMAIN_BLOCK_RESIZE_BYTES)

    @_connected
    def stop(self, order: Order) -> None:
        if domain := self._find(order.claim):
            with _may_go_off(domain):
                if _state(domain) == "running":
                    self._ask_to_shut_down(domain)
            _power_off(domain)

    @_connected
    def drop(self, order: Order) -> None:
        self._remove(order, erase=order.erase)

    @_connected
    def state(self, host: str, claim: str) -> GuestState:
        domain = self._find(claim)
        return _state(domain) if domain else "missing"

    @_connected
    def guests(self, host: str) -> list[GuestInfo]:
        return [
            GuestInfo(own.claim, own.instance, _state(domain), own.allocations, own.disk)
            for domain in self._connection.listAllDomains()
            if (own := _metadata(domain)) and own.host == host
        ]

    @_connected
    def hosts(self) -> list[str]:
        return sorted(
            {own.host for own in map(_metadata, self._connection.listAllDomains()) if own}
        )

    @_connected
    def rename(self, host: str, claim: str, new_name: str) -> None:
        if (domain := self._find(claim)) and (own := _metadata(domain)):
            kind, element = libvirt.VIR_DOMAIN_METADATA_ELEMENT, xml.renamed(own, new_name)
            # The live copy comes last, because it is the one that shows whether this is done.
            domain.setMetadata(
                kind, element, "reserver", xml.NAMESPACE, libvirt.VIR_DOMAIN_AFFECT_CONFIG
            )
            with _may_go_off(domain):
                domain.setMetadata(
                    kind, element, "reserver", xml.NAMESPACE, libvirt.VIR_DOMAIN_AFFECT_LIVE
                )

    def load(self, host: str) -> float | None:
        return min(os.getloadavg()[0] / (os.cpu_count() or 1), 1.0)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(libvirt.libvirtError):
                connection.close()

    def _boot(self, order: Order, domain: Any, *, paused: bool) -> Any:
        """Start a guest that is shut off or missing."""
        disk = self._disks.path(order.disk)
        fresh = domain is None and not order.inherit and not disk.exists()
        try:
            if not fresh and not disk.exists():
                raise missing_disk(disk)
            if domain is None:
                host_xml = self._connection.getCapabilities()
                text = xml.definition(order, disk, host_xml, self._settings.libvirt_network)
                if fresh:
                    size_gb = totals(order.allocations).get("DISK_GB")
                    self._disks.create(order.disk, order.image, size_gb)
                domain = self._connection.defineXML(text)
            domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED if paused else 0)
        except (Refusal, libvirt.libvirtError):
            if paused:
                # If the guest cannot be removed, it stays counted until its claim is dropped.
                with contextlib.suppress(libvirt.libvirtError):
                    self._remove(order, erase=fresh)
            raise
        return domain

    def _remove(self, order: Order, *, erase: bool) -> None:
        if domain := self._find(order.claim):
            _power_off(domain)
            # An operator's `virsh managedsave` or snapshot must not block the removal.
            domain.undefineFlags(
                libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE
                | libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
            )
        if erase:
            self._disks.erase(order.disk)

    def _find(self, claim: str) -> Any:
        try:
            return self._connection.lookupByName(xml.PREFIX + claim)
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                raise
            return None

    def _ask_to_shut_down(self, domain: Any) -> None:
        """Raise InProgress until the guest's time is up, since the agent must not wait here."""
        asked = _shutdown_asked_at(domain)
        if asked is None:
            _set_shutdown_asked_at(domain, asked := time.monotonic())
        if self._has_time(asked):
            # Ask every time, since a guest that was still booting missed the last request. libvirt
            # refuses if the guest is suspended or almost gone, and waiting settles both cases.
            with contextlib.suppress(libvirt.libvirtError):
                domain.shutdownFlags(libvirt.VIR_DOMAIN_SHUTDOWN_ACPI_POWER_BTN)
            raise InProgress(_SHUTTING_DOWN)

    def _await_shutdown(self, domain: Any) -> None:
        """A shutdown cannot be cancelled, so raise InProgress until it ends or times out."""
        if (asked := _shutdown_asked_at(domain)) is not None:
            if self._has_time(asked):
                raise InProgress(_SHUTTING_DOWN)
            with _may_go_off(domain):
                _set_shutdown_asked_at(domain, None)
        # This comes last, because a guest that goes off loses the record of the request.
        if domain.state()[0] in (libvirt.VIR_DOMAIN_SHUTDOWN, libvirt.VIR_DOMAIN_SHUTOFF):
            raise InProgress(_SHUTTING_DOWN)

    def _has_time(self, asked: float) -> bool:
        # Linux has one monotonic clock for all processes, and no guest outlives a reset of it.
        return 0 <= time.monotonic() - asked < self._settings.shutdown_timeout


def _metadata(domain: Any) -> xml.GuestMetadata | None:
    """The result is None for a domain that is not Reserver's, or that has just gone."""
    if not domain.name().startswith(xml.PREFIX):
        return None
    try:
        text = domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, xml.NAMESPACE)
        return xml.read_metadata(text)
    except libvirt.libvirtError as error:
        not_ours = (libvirt.VIR_ERR_NO_DOMAIN, libvirt.VIR_ERR_NO_DOMAIN_METADATA)
        if error.get_error_code() not in not_ours:
            raise
        return None
    except msgspec.DecodeError as error:
        # Skipping it would leave a guest uncounted.
        raise Refusal(
            f"the metadata of domain {domain.name()} is broken ({error}); this host sends no "
            "reports until you repair the metadata or remove the domain"
        ) from None


def _state(domain: Any) -> GuestState:
    state, _ = domain.state()
    if state == libvirt.VIR_DOMAIN_SHUTOFF:
        return "stopped"
    return "prepared" if state == libvirt.VIR_DOMAIN_PAUSED else "running"


def _shutdown_asked_at(domain: Any) -> float | None:
    text = ElementTree.fromstring(domain.XMLDesc()).findtext(f"metadata/{{{_ASKED}}}asked")
    return float(text) if text else None


def _set_shutdown_asked_at(domain: Any, when: float | None) -> None:
    element = None if when is None else f"<asked>{when!r}</asked>"
    kind, live = libvirt.VIR_DOMAIN_METADATA_ELEMENT, libvirt.VIR_DOMAIN_AFFECT_LIVE
    domain.setMetadata(kind, element, "shutdown", _ASKED, live)


def _power_off(domain: Any) -> None:
    with _may_go_off(domain):
        domain.destroy()


@contextlib.contextmanager
def _may_go_off(domain: Any) -> Iterator[None]:
    """A guest can go off between any two calls. Ignore a call that fails for that reason."""
    try:
        yield
    except libvirt.libvirtError:
        if domain.isActive():
            raise
