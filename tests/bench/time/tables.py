"""The figures of the sections `bookings` and `trace`, each as a page of its own."""

from tests.bench.tables import TIMES, Target, table, target_table


def targets(figures):
    if found := figures.get("bookings"):
        cost, fleet = found["cost_ms"], f"{found['hosts']:,} bookings on as many hosts"
        measure = f"cost of a boot with {fleet}, against none"
        yield Target(measure, cost["after"] / cost["before"], TIMES, "at most", 1.5, 1.1)
        for slots, seconds in found["earliest_seconds"]:
            measure = f"--start earliest among them, for {slots} slot{'s' * (slots > 1)}"
            yield Target(measure, seconds, " s", "at most", 1.5, 1)


def _bookings(figures):
    found = figures["bookings"]
    rows = [
        ("CPU time of a boot with no bookings", found["cost_ms"]["before"]),
        ("the same with the bookings", found["cost_ms"]["after"]),
        ("the same for a boot with a lifetime", found["cost_ms"]["with_lifetime"]),
        ("time to make one booking, as the mean of all", 1000 * found["booking_seconds"]),
    ]
    costs = table("Costs", ("measure", "ms"), [(what, f"{ms:.2f}") for what, ms in rows])
    return "\n".join([figures["machine"] + "\n", target_table(list(targets(figures))), costs])


def _trace(figures):
    found, kinds = figures["trace"], ("large", "small", "best_effort")
    sizes = (f"{found['runs'][0][kind]['tasks']:,} {kind.replace('_', '-')}" for kind in kinds)
    rows = [
        (
            *("yes" if run[each] else "no" for each in ("earmarks", "preemption")),
            f"{run['gpu_percent']:.1f}%",
            f"{run['evictions']:,}",
            *(f"{run[k]['mean_seconds']:,.0f} / {run[k]['never_started']:,}" for k in kinds),
        )
        for run in found["runs"]
    ]
    title = (
        f"{found['tasks']:,} tasks on {found['hosts']} hosts: mean wait in seconds / never started"
    )
    return table(title, ("earmarks", "pre-emption", "GPU use", "evictions", *sizes), rows)


PAGES = {"bookings": _bookings, "trace": _trace}
