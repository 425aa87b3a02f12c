"""Finds libvirt's domains, and says whose each is and what state it is in."""

import contextlib
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import libvirt
import msgspec
from msgspec.structs import replace

from reserver.compute.driver import Refusal
from reserver.compute.libvirt import domain as xml
from reserver.model.messages.guests import MIGRATION, GuestDetails

_STOPPED_BY = {
    libvirt.VIR_DOMAIN_SHUTOFF_SHUTDOWN: "shutdown",
    libvirt.VIR_DOMAIN_SHUTOFF_DESTROYED: "destroyed",
    libvirt.VIR_DOMAIN_SHUTOFF_SAVED: "saved",
    libvirt.VIR_DOMAIN_SHUTOFF_FROM_SNAPSHOT: "destroyed",
    libvirt.VIR_DOMAIN_SHUTOFF_CRASHED: "crashed",
}
_PAUSED_BY = {
    libvirt.VIR_DOMAIN_PAUSED_IOERROR: "io-error",
    libvirt.VIR_DOMAIN_PAUSED_MIGRATION: MIGRATION,
}
_ADDRESS_SOURCES = (
    libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_LEASE,
    libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_ARP,  # where libvirt gives no leases
)


def find(connection: Any, claim: str) -> Any:
    with unless_gone():
        return connection.lookupByName(xml.PREFIX + claim)
    adopted = (
        each for each in connection.listAllDomains() if not each.name().startswith(xml.PREFIX)
    )
    return next((d for d in adopted if (own := metadata(d)) and own.claim == claim), None)


def with_uuid(connection: Any, uuid: str) -> Any:
    with unless_gone():
        return connection.lookupByUUIDString(uuid)
    return None


def metadata(domain: Any) -> xml.GuestMetadata | None:
    """The result is None for a domain that is not Reserver's, or that has just gone."""
    try:
        text = domain.metadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, xml.NAMESPACE)
        own = xml.read_metadata(text)
    except libvirt.libvirtError as error:
        not_ours = (libvirt.VIR_ERR_NO_DOMAIN, libvirt.VIR_ERR_NO_DOMAIN_METADATA)
        if error.get_error_code() not in not_ours:
            raise
        return None
    except msgspec.DecodeError as error:
        if not domain.name().startswith(xml.PREFIX):
            return None
        # Skipping it would leave a guest uncounted.
        raise Refusal(
            f"the metadata of domain {domain.name()} is broken ({error}); this host sends no "
            "reports until you repair the metadata or remove the domain"
        ) from None
    # A clone of one of ours has its metadata, but neither its name nor its UUID.
    is_ours = domain.name().startswith(xml.PREFIX) or own.adopted == domain.UUIDString()
    return own if is_ours else None


def set_metadata(domain: Any, own: xml.GuestMetadata) -> None:
    arguments = libvirt.VIR_DOMAIN_METADATA_ELEMENT, own.element(), "reserver", xml.NAMESPACE
    # The live copy comes last, because it is the one that shows whether this is done.
    domain.setMetadata(*arguments, libvirt.VIR_DOMAIN_AFFECT_CONFIG)
    with may_go_off(domain):
        domain.setMetadata(*arguments, libvirt.VIR_DOMAIN_AFFECT_LIVE)


def definition(domain: Any, flags: int = 0) -> Element:
    return ElementTree.fromstring(domain.XMLDesc(flags))


def power(domain: Any) -> GuestDetails:
    """Only the state and its cause."""
    state, reason = domain.state()
    if state == libvirt.VIR_DOMAIN_SHUTOFF:
        return GuestDetails("stopped", _STOPPED_BY.get(reason))
    if state == libvirt.VIR_DOMAIN_CRASHED:
        return GuestDetails("stopped", "crashed")
    if state != libvirt.VIR_DOMAIN_PAUSED:
        return GuestDetails()
    cause = _PAUSED_BY.get(reason, "paused")
    # At the switch of hosts it is paused for a moment, and may yet go on here.
    return GuestDetails(
        "running" if cause == MIGRATION and job(domain) == "out" else "prepared", cause
    )


def details(domain: Any, instance: str | None) -> GuestDetails:
    guest, uuid = power(domain), domain.UUIDString()
    if guest.state == "running":
        guest = replace(guest, addresses=_addresses(domain))
    if uuid == instance:
        return guest
    mac = definition(domain).find("devices/interface/mac")
    return replace(guest, uuid=uuid, mac=None if mac is None else mac.get("address"))


def job(domain: Any) -> str | None:
    """Whether a migration is taking it "in" or "out"."""
    with unless_gone(), may_go_off(domain):
        try:
            operation = domain.jobStats().get("operation")
        except libvirt.libvirtError as error:
            if error.get_error_code() != libvirt.VIR_ERR_OPERATION_UNSUPPORTED:
                raise
            return "in"  # only the source has the figures
        if operation == libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT:
            return "out"
        return "in" if operation == libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_IN else None
    return None


def undefine(domain: Any, *, keep_firmware_variables: bool) -> None:
    keep, remove = libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM, libvirt.VIR_DOMAIN_UNDEFINE_NVRAM
    # An operator's `virsh managedsave` or snapshot must not block the removal.
    flags = (
        libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE | libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
    )
    domain.undefineFlags(flags | (keep if keep_firmware_variables else remove))


@contextlib.contextmanager
def may_go_off(domain: Any) -> Iterator[None]:
    """A guest can go off between any two calls. Ignore a call that fails for that reason."""
    try:
        yield
    except libvirt.libvirtError:
        if domain.isActive():
            raise


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    """A domain can also migrate away, or be undefined, between any two calls."""
    try:
        yield
    except libvirt.libvirtError as error:
        if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
            raise


def _addresses(domain: Any) -> tuple[str, ...]:
    for source in _ADDRESS_SOURCES:
        # A libvirt without privileges can read neither, and a guest is no worse for that.
        with contextlib.suppress(libvirt.libvirtError):
            cards = domain.interfaceAddresses(source).values()
            if found := {each["addr"] for card in cards for each in card["addrs"] or ()}:
                return tuple(sorted(found))
    return ()
