"""Live migration: what a destination tells its source, and the source's jobs."""

import contextlib
import threading
import urllib.parse
from concurrent import futures
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import libvirt
import msgspec

from reserver.compute.driver import InProgress, Refusal
from reserver.compute.libvirt import domain as xml
from reserver.compute.libvirt import guests
from reserver.conf import Settings

# With PEER2PEER the two daemons finish the job even if the agent dies. UNSAFE leaves out libvirt's
# guess at whether the disk is shared, which the destination's agent has checked.
_FLAGS = (
    libvirt.VIR_MIGRATE_LIVE
    | libvirt.VIR_MIGRATE_PEER2PEER
    | libvirt.VIR_MIGRATE_PERSIST_DEST
    | libvirt.VIR_MIGRATE_UNDEFINE_SOURCE
    | libvirt.VIR_MIGRATE_AUTO_CONVERGE
    | libvirt.VIR_MIGRATE_UNSAFE
)
# Other transports and parameters of libvirt's can run a command on the source.
_SCHEMES = ("qemu+tls", "qemu+tcp", "qemu+ssh", "qemu+unix")
_PARAMETERS = frozenset({"socket", "keyfile", "pkipath", "no_tty", "mode"})
_BRIEF_SECONDS = 0.2


class Target(msgspec.Struct, frozen=True):
    uri: str
    address: str | None
    domain: str  # as the destination would define it, but without most of its devices


def check_uri(uri: str | None) -> str:
    if uri is None:
        raise Refusal("the host has no [compute] migration_uri", blameless=True)
    parts = urllib.parse.urlsplit(uri)
    if parts.scheme not in _SCHEMES or urllib.parse.parse_qs(parts.query).keys() - _PARAMETERS:
        raise Refusal(
            f"[compute] migration_uri must begin with one of {', '.join(_SCHEMES)}, and may have "
            f"only the parameters {', '.join(sorted(_PARAMETERS))}"
        )
    return uri


def target(settings: Settings, domain: Element) -> str:
    found = Target(check_uri(settings.migration_uri), settings.migration_address, xml.text(domain))
    return msgspec.json.encode(found).decode()


class Migrations:
    """Each job has a thread and a connection, because libvirt's call lasts as long as the job."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._jobs: dict[str, futures.Future[None]] = {}  # by claim, until `end`

    def is_sending(self, claim: str) -> bool:
        return claim in self._jobs and not self._jobs[claim].done()

    def send(self, claim: str, domain: Any, to: str) -> None:
        if claim not in self._jobs and domain is None:
            return  # it left while an earlier process of the agent's watched
        if claim not in self._jobs and not guests.job(domain):
            if not guests.power(domain).is_alive:
                raise Refusal("the guest is not running")
            self._begin(claim, domain, msgspec.json.decode(to, type=Target))
        if claim in self._jobs and futures.wait([self._jobs[claim]], _BRIEF_SECONDS).done:
            try:
                return self._jobs[claim].result()
            except libvirt.libvirtError as error:  # of the job's own connection
                raise Refusal(f"libvirt: {' '.join(str(error).split())}") from error
        raise InProgress(_progress(domain))

    def end(self, claim: str, domain: Any) -> None:
        if domain and guests.job(domain) == "out":
            with contextlib.suppress(libvirt.libvirtError):  # It may be too late.
                domain.abortJob()
        if claim in self._jobs:
            futures.wait([self._jobs[claim]], _BRIEF_SECONDS)
        if self.is_sending(claim) or (domain and guests.job(domain)):
            raise InProgress("the migration is ending")
        self._jobs.pop(claim, None)

    def _begin(self, claim: str, domain: Any, to: Target) -> None:
        there = ElementTree.fromstring(to.domain)
        flags = libvirt.VIR_DOMAIN_XML_MIGRATABLE | libvirt.VIR_DOMAIN_XML_SECURE
        stored = guests.definition(domain, flags | libvirt.VIR_DOMAIN_XML_INACTIVE)
        parameters: dict[str, object] = {
            "destination_name": there.findtext("name"),
            "destination_xml": _rebound(guests.definition(domain, flags), there),
            "persistent_xml": _rebound(stored, there),
            "bandwidth": self._settings.migration_bandwidth,
        }
        if to.address:
            host = f"[{to.address}]" if ":" in to.address else to.address
            parameters |= {"migrate_uri": f"tcp://{host}", "listen_address": to.address}
        uri, uuid, job = check_uri(to.uri), domain.UUIDString(), futures.Future[None]()

        def run() -> None:
            try:
                with contextlib.closing(libvirt.open(self._settings.libvirt_uri)) as connection:
                    connection.lookupByUUIDString(uuid).migrateToURI3(uri, parameters, _FLAGS)
                job.set_result(None)
            except Exception as error:
                job.set_exception(error)

        self._jobs[claim] = job
        threading.Thread(target=run, name="migration", daemon=True).start()


def _rebound(domain: Element, there: Element) -> str:
    """The domain with the destination's metadata, CPUs and NUMA nodes. Its shape cannot change."""
    for metadata in domain.iterfind("metadata"):
        xml.remove(metadata, xml.METADATA)
        metadata.extend(there.findall(f"metadata/{xml.METADATA}"))
    for count, new in zip(domain.iterfind("vcpu"), there.iterfind("vcpu"), strict=True):
        count.attrib.pop("cpuset", None)
        count.attrib |= new.attrib
    xml.remove(domain, "cputune", "numatune")
    domain.extend(there.findall("cputune"))
    for tune in there.iterfind("numatune"):
        tune = ElementTree.fromstring(xml.text(tune))
        if _cells(domain) != _cells(there):
            xml.remove(tune, "memnode")
        domain.append(tune)
    return xml.text(domain)


def _cells(domain: Element) -> list[str | None]:
    return [each.get("memory") for each in domain.iterfind("cpu/numa/cell")]


def _progress(domain: Any) -> str:
    figures: dict[str, int] = {}
    with contextlib.suppress(libvirt.libvirtError):  # It may have just gone.
        figures = domain.jobStats() if domain else {}
    if not (total := figures.get("memory_total")):
        return "the migration is starting"
    copied = 100 * (total - figures["memory_remaining"]) // total
    return f"{copied}% of its memory was copied, in pass {figures.get('memory_iteration', 1)}"
