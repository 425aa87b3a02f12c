"""The benchmark: python -m tests.bench [SECTION ...]. See doc/develop/performance.rst."""

import argparse
import json
import os
import platform
import re
import sys
import time
import traceback
from pathlib import Path

import psutil
import pytest

from tests import services
from tests.bench import alibaba, evacuation, ganeti, plot, startup, tables, tidying, workloads
from tests.bench.boots import calls, consistency, counts, delays, endurance, overload, replay
from tests.bench.claims import api, peer
from tests.bench.time import bookings, trace
from tests.bench.time import tables as time_tables

ROOT = Path(__file__).parents[2]
SECTIONS = {
    "flat": "boots on 1,000 flat hosts",
    "trees": "boots on 1,000 hosts with NUMA nodes and GPUs",
    "large": "boots on 10,000 flat hosts",
    "crowded": "large, and then the same with 200,000 live instances",
    "placement": "Placement on those of the fleets above that are named, or else on all",
    "api": "reserver-placement on the same; with all or none named, also on the large trees",
    "calls": "single boots on 10,000 flat hosts, against a bare echo",
    "delays": "other boots beside large calls, a locked project and a long queue",
    "counts": "SQL statements for a report, and rows for a boot into a large group",
    "consistency": "consistent against optimistic",
    "overload": "one worker with more callers than it can serve",
    "memory": "a worker at 100,000 hosts",
    "startup": "reserver list",
    "alibaba": "GPU packing",
    "evacuation": "the plan for 1,000 moves",
    "ganeti": "reserver-iallocator against hail, on 500 nodes",
    "tidying": "resilience and rebalance on the Alibaba fleet; it runs only if named",
    "bookings": "boots and --start earliest with 10,000 bookings; it runs only if named",
    "trace": "the Alibaba tasks in time, with earmarks and pre-emption; it runs only if named",
    "endurance": "a worker's memory over 500,000 boots and releases; it runs only if named",
}
ONLY_IF_NAMED = {"tidying", "bookings", "trace", "endurance"}
WRITTEN = ".. Written by `make bench`.\n\n"
FIGURE = """
.. image:: performance.png
   :alt: Boots a second: Reserver against Placement by fleet, and consistent against optimistic
"""


def main():
    arguments = _arguments()
    # These would override the daemons' files, and could name a real ledger.
    for name in [name for name in os.environ if name.startswith("OS_") and "__" in name]:
        del os.environ[name]
    whole = not (arguments.sections or arguments.quick)
    kind = "" if whole else "-quick" if arguments.quick else "-part"
    raw = ROOT / "build" / f"bench{kind}.json"
    if arguments.saved:
        figures = json.loads(raw.read_text())
    else:
        scale = workloads.QUICK if arguments.quick else workloads.Scale()
        figures = _run(set(arguments.sections or SECTIONS.keys() - ONLY_IF_NAMED), scale, raw)

    text, of_api = tables.render(figures), tables.render_api(figures)
    renderers = time_tables.PAGES | {"ganeti": ganeti.render, "tidying": tidying.render}
    pages = {name: render(figures) for name, render in renderers.items() if figures.get(name)}
    print("", text, of_api, *pages.values(), f"The raw figures are in {raw}", sep="\n")
    folder = ROOT / ("build" if arguments.quick else "doc/develop")
    for name, page in pages.items():
        (folder / f"performance-{name}-figures.rst").write_text(f"{WRITTEN}{page}")
        print(f"Wrote performance-{name}-figures.rst in {folder}")
    if "large trees" in figures.get("api", ()) and "placement" in figures:
        (folder / "performance-api-figures.rst").write_text(f"{WRITTEN}{of_api}")
        print(f"Wrote performance-api-figures.rst in {folder}")
    if "placement" in figures and not arguments.sections and not figures["broken"]:
        plot.draw(figures, folder / "performance.png")
        (folder / "performance-figures.rst").write_text(f"{WRITTEN}{text}{FIGURE}")
        print(f"Wrote performance-figures.rst and performance.png in {folder}")
    timed = [run for _, run in tables.runs(figures)]
    timed += [run for name in ("api", "placement") for run in figures.get(name, {}).values()]
    if (other := max((run["other_cores"] for run in timed), default=0)) > 0.2:
        print(f"Warning: other programs used up to {other:.1f} cores, so the figures are too low")
    problems = [f"section {name} failed" for name in figures["broken"]]
    if arguments.quick:
        print("These sizes only show that the benchmark runs: the targets are not judged")
    else:
        problems += [
            f"missed: {t.measure}"
            for t in (
                *tables.targets(figures),
                *time_tables.targets(figures),
                *ganeti.targets(figures),
                *tidying.targets(figures),
            )
            if not t.holds
        ]
    sys.exit("\n".join(problems) or None)


def _arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {k:13}{v}" for k, v in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="the default is all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--saved", action="store_true", help="report the last such run again")
    arguments = parser.parse_args()
    if unknown := [each for each in arguments.sections if each not in SECTIONS]:
        parser.error(f"no section is named {unknown[0]!r}; there are {', '.join(SECTIONS)}")
    return arguments


def _run(chosen, scale, raw):
    """A section that fails does not cost the others their figures."""
    crowd, fleets = "crowded" in chosen, scale.workloads()
    chosen |= {"large"} if crowd else set()
    named = {name: each for name, each in fleets.items() if name in chosen}
    every = fleets | {"large trees": scale.large_trees()}
    sections = {
        "flat": lambda: replay.measure(fleets["flat"], scale),
        "trees": lambda: replay.measure(fleets["trees"], scale),
        "placement": lambda: peer.measure(named or fleets, scale),
        "api": lambda: api.measure(named if 0 < len(named) < len(fleets) else every, scale),
        "calls": lambda: calls.measure(fleets["large"], scale),
        "delays": lambda: delays.measure(scale),
        "counts": lambda: counts.measure(scale),
        "consistency": lambda: consistency.measure(scale),
        "overload": lambda: overload.measure(scale),
        "startup": lambda: startup.measure(scale),
        "alibaba": lambda: alibaba.measure(scale),
        "evacuation": lambda: evacuation.measure(*scale.evacuation),
        "ganeti": lambda: ganeti.measure(scale),
        # Last, since they leave the most for the disk to catch up with.
        "large": lambda: replay.measure(fleets["large"], scale, crowd),
        "memory": lambda: replay.memory(scale),
        "tidying": lambda: tidying.measure(scale),
        "bookings": lambda: bookings.measure(fleets["large"], scale),
        "trace": lambda: trace.measure(scale),
        "endurance": lambda: endurance.measure(scale),
    }
    figures = {"machine": _machine(), "broken": [], "section_seconds": {}}
    raw.parent.mkdir(exist_ok=True)
    for name in filter(chosen.__contains__, sections):
        print(f"{name}: ", end="", flush=True)
        started = time.monotonic()
        try:
            figures[name] = sections[name]()
        except (Exception, pytest.skip.Exception, pytest.fail.Exception):
            traceback.print_exc()
            figures["broken"].append(name)
        figures["section_seconds"][name] = seconds = time.monotonic() - started
        print(f"{seconds:.0f} s", flush=True)
        raw.write_text(json.dumps(figures, indent=1))
    return figures


def _machine():
    with services.engine(services.SERVERS["postgresql"]).connect() as db:
        version, *durable = (
            db.exec_driver_sql(f"SHOW {name}").scalar()
            for name in ("server_version", "fsync", "synchronous_commit")
        )
    if "off" in durable:
        sys.exit("PostgreSQL's commits must be durable: turn fsync and synchronous_commit on")
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {os.cpu_count()} cores ({model[1] if model else platform.machine()}) with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GB of memory, "
        f"Python {platform.python_version()} and PostgreSQL {version.split()[0]}."
    )


if __name__ == "__main__":
    main()
