"""Lists as the openstack client prints them, through the formatters that it uses."""

import argparse
import io

from cliff import columns
from cliff.formatters import commaseparated, json_format, table, yaml_format

FORMATTERS = {
    "table": table.TableFormatter,
    "csv": commaseparated.CSVLister,
    "json": json_format.JSONFormatter,
    "yaml": yaml_format.YAMLFormatter,
}


class Cell(columns.FormattableColumn):
    def human_readable(self):
        if isinstance(self._value, list):
            return ", ".join(sorted(self._value))
        return ", ".join(f"{k}='{v}'" for k, v in sorted(self._value.items()))


def printed(listing, form, max_width=0):
    titles, *rows = listing
    rows = [[Cell(c) if isinstance(c, list | dict) else c for c in row] for row in rows]
    options = argparse.Namespace(
        quote_mode="nonnumeric",
        noindent=False,
        print_empty=False,
        max_width=max_width,
        fit_width=False,
    )
    out = io.StringIO()
    FORMATTERS[form]().emit_list(titles, rows, out, options)
    return out.getvalue()


# fmt: off
HYPERVISORS = [
    ["ID", "Hypervisor Hostname", "Hypervisor Type", "Host IP", "State", "vCPUs Used", "vCPUs",
     "Memory MB Used", "Memory MB"],
    [1, "cmp-1.example.org", "QEMU", "192.0.2.11", "up", 12, 64, 25088, 257578],
    [2, "cmp-2.example.org", "QEMU", "192.0.2.12", "down", 0, 48, 512, 128789],
]
AGGREGATES = [
    ["ID", "Name", "Availability Zone", "Properties", "Hosts"],
    [1, "east-hosts", "east", {}, ["cmp-1", "cmp-2"]],
    [2, "ssd", None, {"ssd": "true"}, ["cmp-2.example.org"]],
    [3, "spare", None, {}, []],
]
FLAVORS = [
    ["ID", "Name", "RAM", "Disk", "Ephemeral", "VCPUs", "Is Public", "Swap", "RXTX Factor",
     "Properties"],
    ["1", "m1.small", 2048, 20, 10, 1, True, 512, 1.0, {}],
    ["2", "gpu", 32768, 0, 0, 8, True, "", 1.0,
     {"resources:VGPU": "1", "trait:CUSTOM_A100": "required", "hw:cpu_policy": "shared"}],
    ["3", "nfv", 16384, 40, 0, 8, False, 0, 1.0,
     {"hw:numa_nodes": "2", "hw:mem_page_size": "1GB"}],
]
# fmt: on
