"""Reads `openstack flavor list --long`."""

import collections
import math
from typing import Any

from reserver.importers.formats import openstack_values
from reserver.importers.formats.amounts import COUNT, GIB, MIB, Amounts
from reserver.importers.formats.tables import Table
from reserver.importers.formats.text import prefix_errors
from reserver.importers.sources import nova_extra_specs
from reserver.model import validation
from reserver.model.specs.request import parse_request
from reserver.model.text import list_names


def is_list(keys: set[str]) -> bool:
    """One that lacks a column is recognized too, so that the error can name the column."""
    typical = len(keys & {"ephemeral", "ispublic"})
    return typical > 0 and typical + len(keys & {"name", "ram", "vcpus"}) >= 4


def read(table: Table) -> dict[str, Any]:
    """Return the content of a flavor file."""
    name, cpus, ram, disk = map(table.required, ("Name", "VCPUs", "RAM", "Disk"))
    ephemeral, swap, properties = map(table.column, ("ephemeral", "swap", "properties"))
    units = {cpus: COUNT, ram: MIB, disk: GIB, ephemeral: GIB, swap: MIB}
    amounts = Amounts(table, {at: each for at, each in units.items() if at is not None})
    flavors, flavors_by_note = [], collections.defaultdict(list)
    names: set[str] = set()
    for flavor, row in table.rows_by_name(name).items():
        extra_gb, swap_mb = (
            0 if at is None or row.cells[at] == "" else amounts.whole(row, at)
            for at in (ephemeral, swap)
        )
        size = {"VCPU": amounts.whole(row, cpus), "MEMORY_MB": amounts.whole(row, ram)}
        size["DISK_GB"] = amounts.whole(row, disk) + extra_gb + math.ceil(swap_mb / 1024)
        specs, notes = openstack_values.properties(row, properties), list[str]()
        with prefix_errors(row.location if properties is None else row.where(properties)):
            fields = nova_extra_specs.request_fields(size, specs, notes)
            names |= parse_request(fields, flavor).names()
        flavors.append({"name": flavor, **fields})
        for note in notes + [f"Ignored the property {each}" for each in specs]:
            flavors_by_note[note].append(flavor)
    table.notes += [f"{note}, in {list_names(each, 5)}." for note, each in flavors_by_note.items()]
    if properties is None:
        table.notes.append("This list has no properties or swap; --long adds them.")
    # A name that nothing knows stays in its flavor, which then fits no host, as in Nova.
    newer = sorted(validation.newer(names))
    return {"flavors": flavors} | ({"newer_names": newer} if newer else {})
