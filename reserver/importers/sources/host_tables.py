"""Reads tables with a row for each host: a plain one, RVTools' vHost, and Nova's hypervisors."""

import re
from collections.abc import Iterator

from reserver.errors import BadInput
from reserver.importers.formats.amounts import COUNT, MIB, RATIO, UNIT, Amounts, Units
from reserver.importers.formats.tables import TOTAL, Row, Table, key
from reserver.importers.merge import HostRow
from reserver.model import limits, validation
from reserver.model.text import list_names
from reserver.model.validation import quoted

# Where a table has several of the columns in one of these lists, the first in the list is read.
_NAMES = ["hostname", "host", "hypervisorhostname", "nodename", "servername", "name", "node"]
_NAMES += ["server", "hypervisor"]
_CPUS = ("vcpu", "vcpus", "threads", "logicalcpus", "cores", "cpucores", "cpus", "cpu")
_TOPOLOGY = {"cell": ("cell",), "zone": ("zone", "availabilityzone", "az"), "rack": ("rack",)}
_SIZES = {
    "MEMORY_MB": (re.compile(rf"(?:total)?(?:memory|mem|ram)(?:size)?(?:in)?({UNIT})?"), "m"),
    "DISK_GB": (re.compile(rf"(?:total)?(?:disk|storage|local)(?:size)?(?:in)?({UNIT})?"), "g"),
}
_EXPECTED = {"VCPU": "CPUs, such as 'vCPUs'", "MEMORY_MB": "memory, such as 'Memory GiB'"}
_RATIO_PREFIXES = {"VCPU": ("cpu", "vcpu"), "MEMORY_MB": ("ram", "memory"), "DISK_GB": ("disk",)}
_RATIO_SUFFIXES = ("allocationratio", "ratio", "overcommit")
_BLANK = ("", "-", "\u2013", "\u2014", "n/a", "N/A")
_TRUE, _FALSE = ("true", "yes", "1", "wahr", "vrai"), ("false", "no", "0", "falsch", "faux", "")


def is_plain(keys: set[str]) -> bool:
    return not keys.isdisjoint(_NAMES) and _describes_hosts(keys)


def is_incomplete(keys: set[str]) -> bool:
    """Whether it is a plain table's header that lacks either the names or all else."""
    return keys.isdisjoint(_NAMES) == _describes_hosts(keys)


def _describes_hosts(keys: set[str]) -> bool:
    others = {*_CPUS, "aggregates", "traits"}.union(*_TOPOLOGY.values())
    has_size = any(pattern.fullmatch(each) for each in keys for pattern, _ in _SIZES.values())
    return has_size or not keys.isdisjoint(others)


def is_rvtools(keys: set[str]) -> bool:
    typical = {"htactive", "htavailable", "esxversion", "inmaintenancemode", "vcpuspercore"}
    return "vhostname" in keys or ({"host", "cores"} <= keys and not typical.isdisjoint(keys))


def is_hypervisors(keys: set[str]) -> bool:
    return "hypervisorhostname" in keys and not keys.isdisjoint({"id", "state", "hypervisortype"})


def read_plain(table: Table) -> list[HostRow]:
    name = table.required("Hostname", *_NAMES)
    topology = {field: table.column(*keys) for field, keys in _TOPOLOGY.items()}
    aggregates, traits = table.column("aggregates", "aggregate"), table.column("traits", "trait")
    totals, units = _resource_columns(table)
    ratios = {}
    for resource, prefixes in _RATIO_PREFIXES.items():
        if (at := table.column(*(a + b for a in prefixes for b in _RATIO_SUFFIXES))) is not None:
            ratios[resource], units[at] = at, RATIO
    missing = [words for resource, words in _EXPECTED.items() if resource not in totals]
    if table.used == {name}:
        found = list_names([quoted(each) for each in table.titles if each], 10)
        raise BadInput(f"has no column for {', or for '.join(missing)}; its header has {found}")
    if totals and missing:
        table.notes.append(f"The table has no column for {', or for '.join(missing)}.")
    for at in (name, *topology.values()):
        if at is not None:
            _check_case(table, at)
    amounts, hosts = Amounts(table, units), _hosts(table, name, topology)
    for host, row in zip(hosts, table.rows, strict=True):
        for resource, at in totals.items():
            if resource in ("VCPU", "MEMORY_MB") or row.cells[at] not in _BLANK:
                host.totals[resource] = amounts.whole(row, at)
        for resource, at in ratios.items():
            if row.cells[at] not in _BLANK:
                host.ratios[resource] = float(amounts.exact(row, at))
                if not 0 < host.ratios[resource] <= limits.ALLOCATION_RATIO:
                    raise row.error(at, f"must be above 0 and at most {limits.ALLOCATION_RATIO}")
        if aggregates is not None:
            items = _split(row.cells[aggregates], r"[,;|\n]")
            host.aggregates = [validation.name(each, row.where(aggregates)) for each in items]
        if traits is not None:
            items = _split(row.cells[traits], r"[,;|\s]")
            where, possible = row.where(traits), validation.POSSIBLE_NAMES
            host.traits = [validation.trait(each.upper(), where, possible) for each in items]
            for each in sorted(validation.newer(host.traits)):
                table.newer_traits.setdefault(each, where)
    table.notes += _likely_mistakes(hosts)
    return hosts


def read_rvtools(table: Table) -> list[HostRow]:
    """The columns '# vCPUs' and 'vRAM' describe the guests, so they are not read."""
    name = table.required("Host", "vhostname")
    cores = table.required("# Cores", "vhostnumcpucores")
    memory = table.required("# Memory", "vhostmemorysize")
    keys = ("htactive", "inmaintenancemode", "cluster", "datacenter", "vsanfaultdomainname")
    hyperthreading, maintenance, cluster, zone, rack = (table.column(k, f"vhost{k}") for k in keys)
    hosts = _hosts(table, name, {"zone": zone, "rack": rack})
    _read_cpus_and_memory(table, hosts, cores, memory)
    for host, row in zip(hosts, table.rows, strict=True):
        host.totals["VCPU"] *= 2 if _is_true(row, hyperthreading) else 1
        host.cluster = row.name(cluster)
    if hyperthreading is None:
        table.notes.append("The sheet has no column 'HT Active', so each core counts as one vCPU.")
    if out := [row.name(name) for row in table.rows if _is_true(row, maintenance)]:
        table.notes.append(_out_of_service("in maintenance mode", out))
    return hosts


def read_hypervisors(table: Table) -> list[HostRow]:
    name, state = table.required("Hypervisor Hostname"), table.column("state")
    cpus, memory = table.column("vcpus"), table.column("memorymb")
    omitted = [cpus is None or row.cells[cpus] in ("", "None") for row in table.rows]
    if cpus is not None and not all(omitted):
        memory = table.required("Memory MB")
    if cpus is None or memory is None or (omitted and all(omitted)):
        raise BadInput(
            "this hypervisor list has no vCPUs and Memory MB. It needs --long, and newer clouds "
            "(compute API 2.88) omit them even so: import from Placement instead, with "
            "reserver fleet import PLACEMENT_URL"
        )
    _read_cpus_and_memory(table, hosts := _hosts(table, name, {}), cpus, memory)
    if out := [row.name(name) for row in table.rows if row.name(state).lower() == "down"]:
        table.notes.append(_out_of_service("down", out))
    table.notes.append("This list has no disks, allocation ratios or instances; Placement has.")
    return hosts


def _hosts(table: Table, column: int, topology: dict[str, int | None]) -> list[HostRow]:
    hosts = []
    for name, row in table.rows_by_name(column).items():
        if "/" in name or not name.isprintable():
            raise row.error(column, f"{quoted(name)} holds '/' or a control character")
        if name.startswith("#") or TOTAL.fullmatch(name):
            raise row.error(column, f"{name!r} looks like a total or a comment; remove the row")
        given = {k: row.name(at) for k, at in topology.items() if row.name(at) not in _BLANK}
        hosts.append(HostRow(row.location, name, given))
    return hosts


def _read_cpus_and_memory(table: Table, hosts: list[HostRow], cpus: int, memory: int) -> None:
    amounts = Amounts(table, {cpus: COUNT, memory: MIB})
    for host, row in zip(hosts, table.rows, strict=True):
        host.totals = {"VCPU": amounts.whole(row, cpus), "MEMORY_MB": amounts.whole(row, memory)}


def _resource_columns(table: Table) -> tuple[dict[str, int], dict[int, Units]]:
    import os_resource_classes

    columns, units = {}, {}
    if (at := table.column(*_CPUS)) is not None:
        columns["VCPU"], units[at] = at, COUNT
    for resource, (pattern, unit) in _SIZES.items():
        found = {at: m for at, t in enumerate(table.titles) if (m := pattern.fullmatch(key(t)))}
        if found:
            at = columns[resource] = table.only_one(list(found))
            units[at] = Units(unit, (found[at][1] or "")[:1] or None)
    for at, title in enumerate(table.titles):
        resource = title.upper().replace(" ", "_")
        is_class = resource in os_resource_classes.STANDARDS or title.upper()[:7] == "CUSTOM_"
        if is_class and at not in table.used:
            validation.resource_class(resource, "header")
            same = [columns[resource], at] if resource in columns else [at]
            columns[resource], units[at] = table.only_one(same), COUNT
    return columns, units


def _check_case(table: Table, column: int) -> None:
    """East and east would be two zones, where one was meant."""
    seen: dict[str, str] = {}
    for row in table.rows:
        name = row.name(column)
        if (first := seen.setdefault(name.casefold(), name)) != name:
            raise row.error(column, f"{name!r} differs only in case from {first!r}")


def _split(cell: object, separator: str) -> list[str]:
    items = cell if isinstance(cell, list) else re.split(separator, str(cell))
    return [item for each in items if (item := str(each).strip()) not in _BLANK]


def _is_true(row: Row, column: int | None) -> bool:
    if column is None:
        return False
    if (word := str(row.cells[column]).lower()) not in _TRUE + _FALSE:
        raise row.error(column, f"expected True or False, got {quoted(row.cells[column])}")
    return word in _TRUE


def _likely_mistakes(hosts: list[HostRow]) -> Iterator[str]:
    for field in _TOPOLOGY:  # A merged cell has its value only in its first row.
        if 0 < len(without := [h.name for h in hosts if field not in h.topology]) < len(hosts):
            yield f"No {field} is given for: {list_names(without, 10)}."
    if len(hosts) > 2 and hosts[-1].totals:
        *above, last = hosts
        if all(n == sum(h.totals.get(c, 0) for h in above) for c, n in last.totals.items()):
            yield f"{last.name!r} has as much as all the rows above it, and was taken for a host."


def _out_of_service(state: str, names: list[str]) -> str:
    advice = "were imported like the rest (see reserver host disable)"
    return f"These hosts are {state}, but {advice}: {list_names(names, 10)}."
