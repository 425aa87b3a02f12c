"""Shuts a guest down by its power button, without waiting for it."""

import contextlib
import time
from typing import Any

import libvirt

from reserver.compute.driver import InProgress
from reserver.compute.libvirt import guests

# The time of the first request to shut down is kept in the guest's live metadata, so that it
# survives a restart of the agent and disappears when the guest stops.
_ASKED = "urn:reserver:shutdown:1"
_SHUTTING_DOWN = "the guest is shutting down"


def ask(domain: Any, timeout: float) -> None:
    """Raise InProgress until the guest's time is up, since the agent must not wait here."""
    asked = _asked_at(domain)
    if asked is None:
        _set_asked_at(domain, asked := time.monotonic())
    if _has_time(asked, timeout):
        # Ask every time, since a guest that was still booting missed the last request. libvirt
        # refuses if the guest is suspended or almost gone, and waiting settles both cases.
        with contextlib.suppress(libvirt.libvirtError):
            domain.shutdownFlags(libvirt.VIR_DOMAIN_SHUTDOWN_ACPI_POWER_BTN)
        raise InProgress(_SHUTTING_DOWN)


def await_end(domain: Any, timeout: float) -> None:
    """A shutdown cannot be cancelled, so raise InProgress until it ends or times out."""
    if (asked := _asked_at(domain)) is not None:
        if _has_time(asked, timeout):
            raise InProgress(_SHUTTING_DOWN)
        with guests.may_go_off(domain):
            _set_asked_at(domain, None)
    # This comes last, because a guest that goes off loses the record of the request.
    if domain.state()[0] in (libvirt.VIR_DOMAIN_SHUTDOWN, libvirt.VIR_DOMAIN_SHUTOFF):
        raise InProgress(_SHUTTING_DOWN)


def power_off(domain: Any) -> None:
    with guests.may_go_off(domain):
        domain.destroy()


def _has_time(asked: float, timeout: float) -> bool:
    # Linux has one monotonic clock for all processes, and no guest outlives a reset of it.
    return 0 <= time.monotonic() - asked < timeout


def _asked_at(domain: Any) -> float | None:
    text = guests.definition(domain).findtext(f"metadata/{{{_ASKED}}}asked")
    return float(text) if text else None


def _set_asked_at(domain: Any, when: float | None) -> None:
    element = None if when is None else f"<asked>{when!r}</asked>"
    kind, live = libvirt.VIR_DOMAIN_METADATA_ELEMENT, libvirt.VIR_DOMAIN_AFFECT_LIVE
    domain.setMetadata(kind, element, "shutdown", _ASKED, live)
