"""Tables with a row for each host: a plain one, RVTools' vHost, and OpenStack's hypervisors."""

import re
from typing import Any

from reserver.errors import BadInput
from reserver.importers.formats.amounts import COUNT, RATIO, UNIT, Amounts, Measure
from reserver.importers.formats.tables import TOTAL, Row, Table, key
from reserver.importers.merge import Facts
from reserver.model import limits, validation
from reserver.model.text import list_names

# Where a table has several of one line's columns, the first is read.
_NAMES = ["hostname", "host", "hypervisorhostname", "nodename", "servername", "name", "node"]
_NAMES += ["server", "hypervisor"]
_CPUS = ("vcpu", "vcpus", "threads", "logicalcpus", "cores", "cpucores", "cpus", "cpu")
_PLACES = {"cell": ("cell",), "zone": ("zone", "availabilityzone", "az"), "rack": ("rack",)}
_SIZES = {
    "MEMORY_MB": (re.compile(rf"(?:total)?(?:memory|mem|ram)(?:size)?(?:in)?({UNIT})?"), "m"),
    "DISK_GB": (re.compile(rf"(?:total)?(?:disk|storage|local)(?:size)?(?:in)?({UNIT})?"), "g"),
}
_RATIOS = {"VCPU": ("cpu", "vcpu"), "MEMORY_MB": ("ram", "memory"), "DISK_GB": ("disk",)}
_ESSENTIAL = ("VCPU", "MEMORY_MB")
_NOTHING = ("", "-", "\u2013", "\u2014", "n/a", "N/A")
_TRUTHS = {"true": True, "yes": True, "1": True, "wahr": True, "vrai": True}
_TRUTHS |= {"false": False, "no": False, "0": False, "falsch": False, "faux": False}


def is_plain(keys: set[str]) -> bool:
    others = {*_CPUS, "aggregates", "traits"}.union(*_PLACES.values())
    sized = any(pattern.fullmatch(each) for each in keys for pattern, _ in _SIZES.values())
    return not keys.isdisjoint(_NAMES) and (sized or not keys.isdisjoint(others))


def is_rvtools(keys: set[str]) -> bool:
    marks = {"htactive", "htavailable", "esxversion", "inmaintenancemode", "vcpuspercore"}
    return "vhostname" in keys or ({"host", "cores"} <= keys and not marks.isdisjoint(keys))


def is_hypervisors(keys: set[str]) -> bool:
    return "hypervisorhostname" in keys and not keys.isdisjoint({"id", "state", "hypervisortype"})


def plain(table: Table) -> list[Facts]:
    name = table.needed("Hostname", *_NAMES)
    places = {field: table.column(*keys) for field, keys in _PLACES.items()}
    aggregates = table.column("aggregates", "aggregate")
    traits = table.column("traits", "trait")
    totals, measures = _resource_columns(table)
    ratios = {}
    for resource, words in _RATIOS.items():
        ends = ("allocationratio", "ratio", "overcommit")
        if (at := table.column(*(word + end for word in words for end in ends))) is not None:
            ratios[resource], measures[at] = at, RATIO
    for at in (name, *places.values()):
        if at is not None:
            table.check_case(at)
    amounts, found = Amounts(table, measures), []
    for host, row in table.named(name):
        facts = _facts(table, row, name, host, places)
        for resource, at in totals.items():
            if resource in _ESSENTIAL or row.cells[at] not in _NOTHING:
                facts.totals[resource] = amounts.whole(row, at)
        for resource, at in ratios.items():
            if row.cells[at] not in _NOTHING:
                facts.ratios[resource] = float(amounts.exact(row, at))
                if not 0 < facts.ratios[resource] <= limits.ALLOCATION_RATIO:
                    table.refuse(row, at, f"must be above 0 and at most {limits.ALLOCATION_RATIO}")
        if aggregates is not None:
            where = table.where(row, aggregates)
            facts.aggregates = [
                validation.name(e, where) for e in _items(row, aggregates, r"[,;|\n]")
            ]
        if traits is not None:
            where = table.where(row, traits)
            facts.traits = [
                validation.trait(e.upper(), where) for e in _items(row, traits, r"[,;|\s]")
            ]
        found.append(facts)
    _note_doubts(table, found)
    return found


def rvtools(table: Table) -> list[Facts]:
    """Its '# vCPUs' and 'vRAM' are what the guests have, not what the host has."""
    name = table.needed("Host", "vhostname")
    cores = table.needed("# Cores", "vhostnumcpucores")
    memory = table.needed("# Memory", "vhostmemorysize")
    threaded = table.column("htactive", "vhosthtactive")
    resting = table.column("inmaintenancemode", "vhostinmaintenancemode")
    cluster = table.column("cluster", "vhostcluster")
    places = {
        "zone": table.column("datacenter", "vhostdatacenter"),
        "rack": table.column("vsanfaultdomainname", "vhostvsanfaultdomainname"),
    }
    amounts = Amounts(table, {cores: COUNT, memory: Measure("m", "m")})
    found, out = [], []
    for host, row in table.named(name):
        facts = _facts(table, row, name, host, places)
        facts.totals["VCPU"] = amounts.whole(row, cores) * (1 + _truth(table, row, threaded))
        facts.totals["MEMORY_MB"] = amounts.whole(row, memory)
        facts.cluster = table.text(row, cluster)
        found.append(facts)
        if _truth(table, row, resting):
            out.append(host)
    _note_out_of_service(table, "In maintenance mode", out)
    return found


def hypervisors(table: Table) -> list[Facts]:
    name, state = table.needed("Hypervisor Hostname"), table.column("state")
    cpus, memory = table.column("vcpus"), table.column("memorymb")
    if (
        cpus is None
        or memory is None
        or (table.rows and all(row.cells[cpus] in ("", "None") for row in table.rows))
    ):
        raise BadInput(
            "this hypervisor list has no vCPUs and Memory MB. It needs --long, and newer clouds "
            "(compute API 2.88) omit them even so: import from Placement instead, with "
            "reserver fleet import PLACEMENT_URL"
        )
    amounts = Amounts(table, {cpus: COUNT, memory: Measure("m", "m")})
    found, out = [], []
    for host, row in table.named(name):
        facts = _facts(table, row, name, host, {})
        facts.totals = {"VCPU": amounts.whole(row, cpus), "MEMORY_MB": amounts.whole(row, memory)}
        found.append(facts)
        if table.text(row, state).lower() == "down":
            out.append(host)
    _note_out_of_service(table, "Down", out)
    table.notes.append("This list has no disks, allocation ratios or instances; Placement has.")
    return found


def _facts(table: Table, row: Row, column: int, name: str, places: dict[str, Any]) -> Facts:
    if "/" in name or not name.isprintable():
        table.refuse(row, column, f"{validation.quoted(name)} holds '/' or a control character")
    if name.startswith("#") or TOTAL.fullmatch(name):
        table.refuse(row, column, f"{name!r} looks like a total or a comment; remove the row")
    given = {field: table.text(row, at) for field, at in places.items()}
    return Facts(row.place, name, {k: v for k, v in given.items() if v not in _NOTHING})


def _resource_columns(table: Table) -> tuple[dict[str, int], dict[int, Measure]]:
    import os_resource_classes

    columns, measures = {}, {}
    if (at := table.column(*_CPUS)) is not None:
        columns["VCPU"], measures[at] = at, COUNT
    for resource, (pattern, wanted) in _SIZES.items():
        matches = {at: m for at, t in enumerate(table.titles) if (m := pattern.fullmatch(key(t)))}
        if matches:
            at = columns[resource] = table.only(list(matches))
            measures[at] = Measure(wanted, (matches[at][1] or "")[:1] or None)
    for at, title in enumerate(table.titles):
        resource = title.upper().replace(" ", "_")
        is_class = resource in os_resource_classes.STANDARDS or title.upper()[:7] == "CUSTOM_"
        if is_class and at not in table.used:
            validation.resource_class(resource, "header")
            columns[resource] = table.only([columns[resource], at] if resource in columns else [at])
            measures[at] = COUNT
    return columns, measures


def _items(row: Row, column: int, separator: str) -> list[str]:
    cell = row.cells[column]
    items = cell if isinstance(cell, list) else re.split(separator, str(cell))
    return [item for each in items if (item := str(each).strip()) not in _NOTHING]


def _truth(table: Table, row: Row, column: int | None) -> bool:
    if column is None or row.cells[column] == "":
        return False
    truth = _TRUTHS.get(str(row.cells[column]).lower())
    if truth is None:
        table.refuse(
            row, column, f"expected True or False, got {validation.quoted(row.cells[column])}"
        )
    return truth


def _note_doubts(table: Table, found: list[Facts]) -> None:
    # A merged cell has its value only in its first row.
    for field in _PLACES:
        if 0 < len(bare := [f.name for f in found if field not in f.places]) < len(found):
            table.notes.append(f"No {field} is given for: {list_names(bare, 10)}.")
    if len(found) > 2 and found[-1].totals:
        *above, last = found
        if all(n == sum(f.totals.get(c, 0) for f in above) for c, n in last.totals.items()):
            table.notes.append(
                f"{last.name!r} has as much as all the rows above it, and was taken for a host."
            )


def _note_out_of_service(table: Table, state: str, hosts: list[str]) -> None:
    if hosts:
        table.notes.append(
            f"{state}, but imported like the rest (see reserver host disable): "
            f"{list_names(hosts, 10)}."
        )
