"""Detects the format of a file of hosts or flavors from its content, and reads it."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from reserver.errors import BadInput
from reserver.importers import files, merge
from reserver.importers.formats import tables, text, workbook
from reserver.importers.formats.tables import Table
from reserver.importers.formats.text import prefix_errors
from reserver.importers.sources import (
    aggregates,
    capabilities,
    host_tables,
    nova_flavors,
    placement,
)
from reserver.model import limits, validation
from reserver.model.specs.flavor import parse_flavors
from reserver.model.specs.host import Host, host_entry, newer_names, parse_fleet, parse_host
from reserver.model.specs.placement_state import parse_state
from reserver.model.text import list_names

NAME_IS_FOR_XML = "--name goes only with capabilities XML; this source names its own hosts"
# These are recognized first, because a comment or a name in them may look like a table's header.
_JSON_OR_YAML = re.compile(
    r"(?m)^(hosts|pools|flavors): *($|[\[#&*])|^ *- +[\w\"'{][^\n]*:|\A\s*[\[{]"
)
_XML = re.compile(r"(?m)\A\s*<[?!a-z]|^<capabilities>")
# The first of these whose header matches is read.
_HOST_TABLES = (
    (host_tables.is_hypervisors, host_tables.read_hypervisors, "an OpenStack hypervisor list"),
    (host_tables.is_rvtools, host_tables.read_rvtools, "RVTools' vHost sheet"),
    (host_tables.is_plain, host_tables.read_plain, "a table of hosts"),
)


class _Xml(str):
    """The text of an XML document."""


class HostImport(NamedTuple):
    """Either a whole fleet file, or hosts that are still to be merged with the known ones."""

    source: str
    notes: list[str]  # the format, and then what was ignored; `fleet` adds to them
    content: dict[str, Any]
    merge: Callable[[dict[str, Host]], Iterable[Host]] | None = None

    def fleet(self, known: dict[str, Host]) -> dict[str, Any]:
        """Return the validated content of a fleet file."""
        if self.merge is None:
            return self.content
        with prefix_errors(self.source):
            entries = list(map(host_entry, self.merge(known)))
            for entry in entries:
                parse_host(entry, "host")
        return self.content | {"hosts": entries}


def read_hosts(path: text.FilePath, name: str | None = None) -> HostImport:
    source, content = _read(path)
    if name is None and isinstance(content, dict) and "resource_providers" in content:
        return from_placement(source, content)
    with prefix_errors(source):
        if isinstance(content, _Xml):
            if name is None and path == text.STDIN:
                raise BadInput("capabilities XML has no host name; give one with --name")
            return _from_capabilities(source, content, Path(path).stem if name is None else name)
        if name is not None:
            raise BadInput(NAME_IS_FOR_XML)
        if isinstance(content, Table):
            return _from_table(source, content)
        parse_fleet(fleet := files.as_mapping(content, "hosts"))
    return HostImport(source, [], fleet)


def read_placement(path: text.FilePath) -> dict[str, Any]:
    """Return the validated content of a file that --save wrote with --external."""
    source, content = _read(path)
    with prefix_errors(source):
        parse_state(content)
    return content


def from_placement(source: str, saved: Any) -> HostImport:
    with prefix_errors(source):
        hosts = parse_fleet(fleet := placement.from_saved(saved))
    notes = ["Read Placement's providers and allocations.", *placement.caveats(fleet)]
    notes.append(
        "Without --external these are Reserver's own hosts, which the Placement API does not "
        "show. To serve Nova from this ledger, import with --external."
    )
    stated = {key for provider in saved["resource_providers"] for key in provider}
    notes += placement.omissions(saved, fleet)

    def merged(known: dict[str, Host]) -> Iterable[Host]:
        listed = {key for host in hosts for key in (host.name, host.uuid)}
        if gone := [name for name, h in known.items() if h.uuid and not listed & {name, h.uuid}]:
            notes.append(
                "These hosts came from Placement, but are not in this import. They and their "
                f"instances were left as they are: {list_names(gone, 10)}."
            )
        return merge.placement_hosts(hosts, known, stated)

    return HostImport(source, notes, fleet, merged)


def read_flavors(path: text.FilePath) -> tuple[dict[str, Any], list[str]]:
    """Return the validated content of a flavor file, and notes on what was read and ignored."""
    source, content = _read(path)
    with prefix_errors(source):
        if isinstance(content, Table) and nova_flavors.is_list(content.keys()):
            return nova_flavors.read(content), _notes("an OpenStack flavor list", content)
        if isinstance(content, Table | _Xml):
            raise BadInput(
                "is not a flavor file, nor from openstack flavor list --long; "
                "for hosts, use reserver fleet import"
            )
        parse_flavors(flavors := files.as_mapping(content, "flavors"))
    return flavors, []


def _read(path: text.FilePath) -> tuple[str, Any]:
    """Return a name for messages, and a table, XML, or the value that the YAML or JSON holds."""
    with prefix_errors(source := text.label(path)):
        data = text.read_bytes(path, limits.FILE_BYTES)
        if data.startswith(workbook.SIGNATURES):
            sheet, table = workbook.read(data, _is_header, host_tables.is_incomplete)
            return f"{source}: sheet {validation.quoted(sheet)}", table
        return source, _parse(text.decode(data))


def _parse(content: str) -> Any:
    if xml := _XML.search(content):
        return _Xml(content[xml.start() :].strip())
    if not _JSON_OR_YAML.search(content):
        if table := tables.from_text(content, _is_header):
            return table
        if re.match(r"\s*(\+-|[^:#\n]*[,;\t][^:\n]*\n[^:\n]*[,;\t])", content[:10_000].strip()):
            if table := tables.from_text(content, host_tables.is_incomplete):
                return table
            example = "Host, vCPUs, Memory GiB (or one that the openstack client prints)"
            raise BadInput(f"found no header row, such as: {example}")
    value = files.load_json_or_yaml(content, limits.FILE_BYTES)
    return (tables.from_records(value, _is_header) or value) if isinstance(value, list) else value


def _is_header(keys: set[str]) -> bool:
    lists = aggregates.is_list, nova_flavors.is_list
    return any(matches(keys) for matches in (*lists, *(each[0] for each in _HOST_TABLES)))


def _from_capabilities(source: str, xml: str, name: str) -> HostImport:
    host = capabilities.host(validation.name(name, "--name"), xml)
    notes = [
        f"Read libvirt's capabilities as the host {name}.",
        "Ignored all but the NUMA nodes and the CPU's features. The XML has no disk size.",
    ]
    return HostImport(source, notes, {}, lambda known: [merge.numa_host(host, known)])


def _from_table(source: str, table: Table) -> HostImport:
    if nova_flavors.is_list(keys := table.keys()):
        raise BadInput("is a list of flavors; use reserver flavor import")
    if aggregates.is_list(keys):
        listed, notes = aggregates.read(table), _notes("an OpenStack aggregate list", table)
        return HostImport(source, notes, {}, lambda known: aggregates.apply(listed, known, notes))
    # The last one names the column that an incomplete header lacks.
    _, read, kind = next((each for each in _HOST_TABLES if each[0](keys)), _HOST_TABLES[-1])
    rows, notes = read(table), _notes(kind, table)

    def merged(known: dict[str, Host]) -> list[Host]:
        if table.newer_traits:
            newer = {name for host in known.values() for name in newer_names(host.tree)}
            for trait, where in table.newer_traits.items():
                validation.trait(trait, where, newer)
        return merge.table_rows(rows, known, notes)

    return HostImport(source, notes, {}, merged)


def _notes(kind: str, table: Table) -> list[str]:
    if not table.rows:
        raise BadInput("has no rows below its header")
    unused = ", ".join(
        title or f"column {at + 1} (no title)"
        for at, title in enumerate(table.titles)
        if at not in table.used and (title or any(row.cells[at] != "" for row in table.rows))
    )
    return [f"Read {kind}.", *([f"Ignored columns: {unused}."] if unused else []), *table.notes]
