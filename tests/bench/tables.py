"""The raw figures as tables, in reStructuredText, which also reads well in a terminal."""

import dataclasses
import operator
import statistics

FLEETS = ("large", "flat", "trees")
CLAIM_FLEETS = (*FLEETS, "large trees")
CLAIM_PARTS = ("service", "client", "PostgreSQL")
RATES = (
    "Rate, and latency in ms as median / 99th percentile (samples)",
    ("fleet", "system", "a second", "one client", "under load"),
)
TIMES = "\N{MULTIPLICATION SIGN}"
BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclasses.dataclass(frozen=True)
class Target:
    measure: str
    figure: float
    unit: str
    bound: str
    must: float
    aim: float

    @property
    def holds(self):
        return BOUNDS[self.bound](self.figure, self.must)

    def row(self):
        whole = self.figure >= 100 or isinstance(self.figure, int)
        figure = f"{self.figure:,.0f}" if whole else f"{self.figure:.2f}"
        must, aim = f"{self.bound} {self.must:,g}{self.unit}", f"{self.aim:,g}{self.unit}"
        return self.measure, figure + self.unit, must, aim, "yes" if self.holds else "NO"


def targets(figures):
    return [*_api_targets(figures), *_call_targets(figures), *_boot_targets(figures)]


def _call_targets(figures):
    if calls := figures.get("calls"):
        boot, echo = calls["boot"], calls["echo"]
        measure = f"single boots from {calls['threads']} threads, against a bare echo's rate"
        yield Target(measure, 100 * boot["rate"] / echo["rate"], "%", "at least", 45, 75)
        ratio = boot["alone"]["median_ms"] / echo["alone"]["median_ms"]
        yield Target(
            "a lone boot's median time, against a bare echo's", ratio, TIMES, "at most", 7, 4
        )
    if delays := figures.get("delays"):
        for kind, cases in delays["cases"].items():
            ratio = max(each["slowest_ms"] for each in cases.values()) / delays["alone_ms"]
            measure = f"the slowest other boot beside {kind}, against a lone boot"
            yield Target(measure, ratio, TIMES, "at most", 10, 3)
    if counts := figures.get("counts"):
        reports, group = counts["reports"], counts["group"]
        measure = f"SQL statements for an idle agent's report, with {reports['agents']:,} agents"
        yield Target(measure, reports["statements"], "", "at most", 0.5, 0.1)
        measure = f"rows read for a boot into a group of {group['members']:,}, against a small one"
        yield Target(measure, group["large"] / group["small"], TIMES, "at most", 2, 1)
    if endurance := figures.get("endurance"):
        sizes = endurance["sizes_mb"]
        measure = (
            f"a worker's memory after {endurance['boots']:,} boots and releases, against a fifth"
        )
        yield Target(measure, sizes[-1] / sizes[len(sizes) // 5 - 1], TIMES, "at most", 1.05, 1)


def _boot_targets(figures):
    """Those that the sections which ran can answer."""
    peer = figures.get("placement", {})
    for name, must, aim in ("large", 450, 1000), ("flat", 25, 100), ("trees", 80, 300):
        if name in figures and name in peer:
            measure = f"a replay's boots a second against Placement's claims, {peer[name]['label']}"
            ratio = figures[name]["best"]["rate"] / peer[name]["rate"]
            yield Target(measure, ratio, TIMES, "at least", must, aim)
    if large := figures.get("large"):
        cost = large["runs"][0]["cost_ms"]
        if flat := figures.get("flat"):
            measure = f"cost of a boot, {large['label']} against {flat['label']}"
            yield Target(measure, cost / flat["runs"][0]["cost_ms"], TIMES, "at most", 1.5, 1.1)
        if crowded := large.get("crowded"):
            measure = f"cost of a boot with {crowded['live_before']:,} live instances, against "
            measure += f"{large['runs'][0]['live_before']:,}"
            yield Target(measure, crowded["cost_ms"] / cost, TIMES, "at most", 1.5, 1.1)
    if overload := figures.get("overload"):
        best = max(each["rate"] for each in overload if not each["stall"])
        for run in overload[-2:]:
            measure = f"a worker's rate with {_callers(run)}, against its best"
            yield Target(measure, 100 * run["rate"] / best, "%", "at least", 80, 95)
    if memory := figures.get("memory"):
        measure = f"a worker's peak memory at {memory['hosts']:,} hosts"
        yield Target(measure, memory["peak_mb"], " MB", "under", 1000, 300)
    if startup := figures.get("startup"):
        for key, name in ("sqlite", "SQLite"), ("postgresql", "PostgreSQL"):
            measure = f"reserver list on {name}, against importing SQLAlchemy"
            yield Target(measure, startup[key] / startup["import"], TIMES, "at most", 3, 2)
    if alibaba := figures.get("alibaba"):
        measure = "GPU capacity allocated after the Alibaba stream, with pack"
        yield Target(measure, alibaba["percent"], "%", "at least", 94.5, 95.4)
        measure = f"the same, as the mean of {len(alibaba['shuffled'])} fresh shuffles"
        yield Target(measure, statistics.mean(alibaba["shuffled"]), "%", "at least", 94.5, 95.4)


def _api_targets(figures):
    api, peer = figures.get("api", {}), figures.get("placement", {})
    if "large" in api and "large" in peer:
        measure = (
            f"reserver-placement's claims a second against Placement's, {api['large']['label']}"
        )
        yield Target(
            measure, api["large"]["rate"] / peer["large"]["rate"], TIMES, "at least", 30, 100
        )
    if api:
        sent = sum(each["sent"] for each in api.values())
        refused = sum(each["refused_though_fitting"] for each in api.values())
        measure = f"claims that fit but got a 409 from reserver-placement, of {sent:,}"
        yield Target(measure, refused, "", "at most", 0, 0)
        peak = max(each["peak_mb"] for each in api.values())
        yield Target("peak memory of a reserver-placement process", peak, " MB", "under", 500, 300)


def render(figures):
    tables = [
        target_table([*_call_targets(figures), *_boot_targets(figures)]),
        table(*RATES, _rates(figures)),
        table(
            "Other boots beside large work, in ms",
            ("work", "its seconds", "boots", "median", "slowest"),
            _delays(figures),
        ),
        _costs(figures),
        table(
            "What consistency costs",
            ("fleet", "workers", "driver", "boots a second", "latency, ms", "refusals", "failed"),
            _races(figures),
        ),
        table(
            "One worker under overload",
            ("load", "boots a second", "latency, ms"),
            [
                (_callers(each), f"{each['rate']:,.0f}", _latency(each["latency"]))
                for each in figures.get("overload", ())
            ],
        ),
        table("Other times", ("measure", "seconds"), _times(figures)),
    ]
    return "\n".join([figures["machine"] + "\n", *filter(None, tables)])


def render_api(figures):
    """The figures of reserver-placement, which need only the sections `api` and `placement`."""
    if "api" not in figures:
        return ""
    runs = [each for name in CLAIM_FLEETS for each in _claim_runs(figures, name)]
    tables = [
        target_table(_api_targets(figures)),
        table(*RATES, (_claim_rate(*each) for each in runs)),
        table(
            "The CPU time of one claim in ms, and the claims that fit but got a 409",
            ("fleet", "system", "all", *CLAIM_PARTS, "got a 409"),
            (_claim_cost(*each) for each in runs),
        ),
        table(
            "reserver-placement's slowest calls, and its memory",
            ("fleet", "first claims, ms", "one call with no limit, ms", "peak memory, MB"),
            _slowest_calls(figures),
        ),
    ]
    return "\n".join([figures["machine"] + "\n", *filter(None, tables)])


def target_table(found):
    head = "measure", "figure", "must", "aim", "holds"
    return table("Targets", head, [each.row() for each in found])


def runs(figures):
    """Each timed replay, with its fleet's name."""
    for fleet in filter(None, map(figures.get, FLEETS)):
        yield from ((fleet["label"], run) for run in [*fleet["runs"], fleet.get("crowded")] if run)


def _latency(each):
    median = f"{each['median_ms']:,.{1 if each['median_ms'] < 100 else 0}f}"
    return f"{median} / {each['p99_ms']:,.0f} ({each['samples']})"


def _callers(run):
    return f"{run['threads']} callers" + f" and a stall of {run['stall']} s" * bool(run["stall"])


def _delays(figures):
    if delays := figures.get("delays"):
        yield "none", "", "", f"{delays['alone_ms']:,.0f}", ""
        for label, run in (each for cases in delays["cases"].values() for each in cases.items()):
            times = (f"{run[name]:,.0f}" for name in ("median_ms", "slowest_ms"))
            yield label, f"{run['seconds']:.1f}", run["samples"], *times


def _rates(figures):
    if calls := figures.get("calls"):
        for kind, system, unit in (
            ("boot", "single boots", "boots"),
            ("echo", "a bare echo", "calls"),
        ):
            run, rate = calls[kind], f"{calls[kind]['rate']:,.0f} {unit}"
            yield calls["label"], system, rate, _latency(run["alone"]), _latency(run["loaded"])
    for name in FLEETS:
        if ours := figures.get(name):
            workers = ours["best"]["workers"]
            system = f"a replay, {workers} worker{'s' * (workers > 1)}"
            rate = f"{ours['best']['rate']:,.0f} boots"
            yield ours["label"], system, rate, _latency(ours["alone"]), _latency(ours["loaded"])
        if run := figures.get("placement", {}).get(name):
            yield _claim_rate("Placement", run)


def _claim_rate(service, run):
    system, rate = f"{service}, {run['busy_cores']:.1f} cores busy", f"{run['rate']:.2f} claims"
    return run["label"], system, rate, _latency(run["alone"]), _latency(run["loaded"])


def _claim_runs(figures, name):
    for section, service in ("api", "reserver-placement"), ("placement", "Placement"):
        if run := figures.get(section, {}).get(name):
            yield service, run


def _claim_cost(service, run):
    parts = [run["cpu_ms"][part] for part in CLAIM_PARTS]
    refused = f"{run['refused_though_fitting']:,} of {run['sent']:,}"
    return run["label"], service, *(f"{each:,.1f}" for each in (sum(parts), *parts)), refused


def _slowest_calls(figures):
    for run in figures.get("api", {}).values():
        values = run["first_ms"], run["unlimited"]["median_ms"], run["peak_mb"]
        yield run["label"], *(f"{each:,.0f}" for each in values)


def _costs(figures):
    parts = ("worker", "simulator", "cleanup", "client", "PostgreSQL", "RabbitMQ")
    rows = [
        (
            label,
            f"{run['live_before']:,}",
            run["workers"],
            f"{run['rate']:,.0f}",
            f"{run['cost_ms']:.2f}",
            *(f"{run['cpu_ms'].get(part, 0):.2f}" for part in parts),
        )
        for label, run in runs(figures)
    ]
    head = ("fleet", "live", "workers", "boots a second", "all", *parts)
    return table("CPU time of one boot, in ms", head, rows)


def _races(figures):
    order = operator.itemgetter("fleet", "workers", "driver")
    for race in sorted(figures.get("consistency", ()), key=order):
        failed = f"{race['failed']} of {race['requests']:,}"
        rate = f"{race['rate']:,.0f}"
        yield *order(race), rate, _latency(race["latency"]), race["refusals"], failed


def _times(figures):
    if startup := figures.get("startup"):
        yield "importing SQLAlchemy", f"{startup['import']:.3f}"
        yield "reserver list on SQLite", f"{startup['sqlite']:.3f}"
        yield "reserver list on PostgreSQL", f"{startup['postgresql']:.3f}"
    if memory := figures.get("memory"):
        measure = f"a worker's first boot at {memory['hosts']:,} hosts"
        yield measure, f"{memory['first_boot_seconds']:.2f}"
    if alibaba := figures.get("alibaba"):
        yield f"replaying {alibaba['requests']:,} Alibaba requests", f"{alibaba['seconds']:.1f}"
    if plan := figures.get("evacuation"):
        measure = f"planning {plan['moves']:,} moves among {plan['hosts']:,} hosts"
        yield measure, f"{plan['warm_seconds']:.2f}"
        yield "the same, reading the fleet first", f"{plan['cold_seconds']:.2f}"


def table(title, head, rows):
    if not (rows := [[str(cell) for cell in row] for row in rows]):
        return None
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    rule = ["=" * width for width in widths]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in [rule, head, rule, *rows, rule])
    return f".. table:: {title}\n\n" + "".join(f"   {line.rstrip()}\n" for line in lines)
