"""Tells by its content what a file of hosts or flavors is, and reads it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from reserver.errors import BadInput
from reserver.importers import files, merge
from reserver.importers.formats import tables, text, workbook
from reserver.importers.formats.tables import Table
from reserver.importers.merge import Known
from reserver.importers.sources import (
    aggregates,
    capabilities,
    host_tables,
    nova_flavors,
    placement,
)
from reserver.model import limits, validation
from reserver.model.specs.flavor import parse_flavors
from reserver.model.specs.host import Host, host_entry, parse_fleet, parse_host
from reserver.model.text import list_names

# A comment or a name in these may look like a header.
_DOCUMENT = re.compile(r"^(hosts|flavors): *($|[\[#&*])|^ *- +[\w\"'{][^\n]*:|\A\s*[\[{]", re.M)
_XML = re.compile(r"\A\s*<[?!a-z]|^<capabilities>", re.M)
NAME_IS_FOR_XML = "--name goes only with capabilities XML; this names its own hosts"


class _Xml(NamedTuple):
    text: str


class Found(NamedTuple):
    """Either a whole fleet file, or hosts to lay over those that are known."""

    source: str
    notes: list[str]  # the format, then what was ignored; `fleet` adds to them
    content: dict[str, Any]
    merge: Callable[[Known], list[Host]] | None = None

    def fleet(self, known: Known) -> dict[str, Any]:
        """The content of a fleet file, checked."""
        if self.merge is None:
            return self.content
        with files.prefix_errors(self.source):
            hosts = self.merge(known)
            entries = list(map(host_entry, hosts))
            for entry in entries:
                parse_host(entry, "host")
        names = aggregates.Names(known)
        new = [host.name for host in hosts if host.name not in known]
        if twins := [f"{name} (like {like[0]})" for name in new if (like := names.like(name))]:
            self.notes.append(f"New, but named like a host that is known: {list_names(twins, 10)}.")
        return self.content | {"hosts": entries}


def read_hosts(path: text.Source, name: str | None = None) -> Found:
    source = text.label(path)
    with files.prefix_errors(source):
        within, content = _read(path)
        if isinstance(content, _Xml):
            if name is None and path == text.STDIN:
                raise BadInput("capabilities XML has no host name; give one with --name")
            return _capabilities(source, content.text, Path(path).stem if name is None else name)
        if name is not None:
            raise BadInput(NAME_IS_FOR_XML)
    source += within
    if placement.is_saved(content):
        return from_placement(source, content)
    with files.prefix_errors(source):
        if isinstance(content, Table):
            return _host_table(source, content)
        parse_fleet(fleet := files.mapping(content, "hosts"))
    return Found(source, [], fleet)


def from_placement(source: str, saved: Any) -> Found:
    with files.prefix_errors(source):
        hosts = parse_fleet(fleet := placement.from_saved(saved))
    notes = ["Read Placement's providers and allocations.", *placement.caveats(fleet)]
    return Found(source, notes, fleet, lambda known: [merge.placed(each, known) for each in hosts])


def read_flavors(path: text.Source) -> tuple[dict[str, Any], list[str]]:
    """The content of a flavor file, checked, and notes on the format and what was ignored."""
    with files.prefix_errors(text.label(path)):
        within, content = _read(path)
    with files.prefix_errors(text.label(path) + within):
        if not isinstance(content, Table | _Xml):
            parse_flavors(flavors := files.mapping(content, "flavors"))
            return flavors, []
        if isinstance(content, _Xml) or not nova_flavors.is_list(content.keys()):
            raise BadInput(
                "is not a flavor file, nor from openstack flavor list --long; "
                "for hosts, use reserver fleet import"
            )
        return nova_flavors.read(content), _notes("an OpenStack flavor list", content)


def _is_header(keys: set[str]) -> bool:
    kinds = (
        host_tables.is_plain,
        host_tables.is_rvtools,
        host_tables.is_hypervisors,
        aggregates.is_list,
    )
    return any(kind(keys) for kind in kinds)


def _read(path: text.Source) -> tuple[str, Any]:
    """Where in the file it is, and a table, XML, or what the YAML or JSON holds."""
    data = text.read_bytes(path, limits.FILE_BYTES)
    if workbook.is_workbook(data):
        sheet, table = workbook.read(data, _is_header)
        return f": sheet {validation.quoted(sheet)}", table
    content = text.decode(data)
    if xml := _XML.search(content):
        return "", _Xml(content[xml.start() :].strip())
    if not _DOCUMENT.search(content):
        if found := tables.from_text(content, _is_header):
            return "", found
        if re.match(r"\s*(\+-|[^:#\n]*[,;\t][^:\n]*\n[^:\n]*[,;\t])", content[:10_000].strip()):
            raise BadInput(
                "found no header row, such as: Host, vCPUs, Memory GiB (or one that the "
                "openstack client prints)"
            )
    document = files.load(content, limits.FILE_BYTES)
    if isinstance(document, list):
        return "", tables.from_records(document, _is_header) or document
    return "", document


def _capabilities(source: str, xml: str, name: str) -> Found:
    host = capabilities.host(validation.name(name, "--name"), xml)
    notes = [
        f"Read libvirt's capabilities as the host {name}.",
        "Ignored all but the NUMA nodes and the CPU's features. The XML has no disk size.",
    ]
    return Found(source, notes, {}, lambda known: [merge.numa(host, known)])


def _host_table(source: str, table: Table) -> Found:
    keys = table.keys()
    if nova_flavors.is_list(keys):
        raise BadInput("is a list of flavors; use reserver flavor import")
    if aggregates.is_list(keys):
        listed = aggregates.read(table)
        notes = _notes("an OpenStack aggregate list", table)
        return Found(source, notes, {}, lambda known: aggregates.apply(listed, known, notes))
    if host_tables.is_hypervisors(keys):
        kind, facts = "an OpenStack hypervisor list", host_tables.hypervisors(table)
    elif host_tables.is_rvtools(keys):
        kind, facts = "RVTools' vHost sheet", host_tables.rvtools(table)
    else:
        kind, facts = "a table of hosts", host_tables.plain(table)
    notes = _notes(kind, table)
    return Found(source, notes, {}, lambda known: merge.rows(facts, known, notes))


def _notes(kind: str, table: Table) -> list[str]:
    if not table.rows:
        raise BadInput("has no rows below its header")
    unread = [f"Ignored columns: {', '.join(table.unread())}."] if table.unread() else []
    return [f"Read {kind}.", *unread, *table.notes]
