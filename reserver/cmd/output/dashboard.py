"""Draws one frame of `reserver top`."""

from collections.abc import Collection, Mapping, Sequence

from reserver.cmd.output import charts, details, humanize
from reserver.cmd.output.terminal import Row, TextOutput
from reserver.model.messages.results import Cell, External, Overview, Pool
from reserver.model.text import list_names

_FIRST_CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB")
# The worker stops counting stuck reservations and evicted instances at this number.
_MAX_COUNT = 1000
_MOST_POOLS = 3
# The length of a bar, and whether the amounts follow it. The widest layout that fits is used.
_LAYOUTS = ((5, False), (8, False), (10, False), (10, True), (20, True))


def draw(out: TextOutput, overview: Overview, height: int | None = None) -> None:
    """Leave out cells and stuck reservations until the frame fits in `height` lines."""
    cells, stuck = len(overview.cells), len(overview.oldest_stuck)
    if height is not None:
        cells, stuck = min(cells, height), min(stuck, height // 2)
    start = len(out)
    while True:
        _draw_counts(out, overview)
        _draw_external(out, overview.external)
        _draw_capacity(out, overview.cells, cells)
        _draw_pools(out, overview.pools)
        _draw_time(out, overview)
        _draw_health(out, overview)
        _draw_stuck(out, overview, stuck)
        if height is None or len(out) <= height or not (cells or stuck):
            return
        excess = len(out) - height
        out.set_height(start)
        # A cell takes one line, and a stuck reservation seldom takes more than three.
        while excess > 0 and (cells or stuck):
            if cells > 2 * stuck:
                cells, excess = cells - 1, excess - 1
            else:
                stuck, excess = stuck - 1, excess - 3


def _draw_counts(out: TextOutput, overview: Overview) -> None:
    out.heading(f"Reservations at {overview.at[11:19]} UTC")
    out.table([{state: f"{n:,}" for state, n in overview.reservations.items()}], indent=True)
    rates = (
        f"{count:,} {state}" + (f" ({count / 60:,.1f}/s)" if count >= 6 else "")
        for state, count in overview.last_minute.items()
    )
    out.fields({"last minute": ", ".join(rates)})


def _draw_external(out: TextOutput, nova: External | None) -> None:
    if nova is None:
        return
    plural = humanize.plural
    moves = f", and {plural(nova.migrations, 'migration')}" if nova.migrations else ""
    new, failed = plural(nova.new_servers, "new server"), plural(nova.failed_requests, "request")
    out.heading("Under Nova")
    out.fields(
        {
            "now": f"{plural(nova.servers, 'server')} on {plural(nova.hosts, 'host')}{moves}",
            "last minute": f"{new}, {failed} with an empty answer or a refusal",
        }
    )


def _draw_capacity(out: TextOutput, cells: Sequence[Cell], limit: int) -> None:
    out.heading("Capacity")
    if not cells:
        out.fields({"no hosts": "add some with: reserver fleet import FILE"})
        return
    worst = sorted(cells, key=lambda c: (-c.hosts.get("silent", 0), -_peak_usage([c], c.capacity)))
    shown = sorted(worst[:limit], key=lambda cell: cell.name or "")
    classes = sorted({name for cell in shown for name in cell.capacity}, key=_class_order)
    emptiest = sorted(classes, key=lambda name: _peak_usage(shown, [name]))

    def rows(layout: tuple[int, bool]) -> list[Row]:
        return [_cell_row(out, cell, classes, *layout) for cell in shown]

    hidden = [humanize.plural(len(cells) - limit, "cell")] if limit < len(cells) else []
    while len(classes) > 1 and not out.fits(rows(_LAYOUTS[0])):
        hidden.append(emptiest.pop(0))
        classes.remove(hidden[-1])
    # Every layout fits in a pipe, which does not get the longest bars.
    fitting = [each for each in (_LAYOUTS if out.width else _LAYOUTS[:-1]) if out.fits(rows(each))]
    out.table(rows(max(fitting, default=_LAYOUTS[0])), indent=True, bars=classes)
    out.fields({"not shown": list_names(hidden, 3)})


def _cell_row(out: TextOutput, cell: Cell, classes: list[str], length: int, amounts: bool) -> Row:
    hosts_up = f"{cell.hosts.get('up', 0):,}/{sum(cell.hosts.values()):,}"
    row = {"cell": cell.name, "hosts up": hosts_up if cell.hosts else None}
    for name in classes:
        used, capacity = cell.used.get(name, 0), cell.capacity.get(name, 0)
        text = charts.usage_bar(out, used, capacity, length) + f" {used}/{capacity}" * amounts
        row[name] = text if used or capacity else None
    return row


def _draw_pools(out: TextOutput, pools: Sequence[Pool]) -> None:
    """The fullest few. A pool can be full while its cell's totals show room."""
    amounts = [(p.name, c, p.used.get(c, 0), size) for p in pools for c, size in p.capacity.items()]
    amounts.sort(key=lambda each: -each[2] / (each[3] or 1))
    rows = [
        {
            "pool": name,
            "class": resource,
            "use": charts.usage_bar(out, used, size, 10),
            "used/capacity": f"{used}/{size}",
        }
        for name, resource, used, size in amounts[:_MOST_POOLS]
    ]
    title = f"The fullest of {len(pools):,} pools" if amounts[_MOST_POOLS:] else "Pools"
    out.table(rows, title, bars=["use"])


def _class_order(name: str) -> tuple[int, str]:
    return (*_FIRST_CLASSES, name).index(name), name


def _peak_usage(cells: Sequence[Cell], classes: Collection[str]) -> float:
    shares = (c.used.get(name, 0) / (c.capacity.get(name) or 1) for c in cells for name in classes)
    return max(shares, default=0)


def _draw_time(out: TextOutput, overview: Overview) -> None:
    """It takes no room on the screen of an installation that uses none of this."""
    bookings, windows, evicted = overview.bookings, overview.maintenance, overview.evicted
    degraded, stuck = bookings.get("degraded"), windows.get("stuck")
    more = " or more" if evicted >= _MAX_COUNT else ""
    fields = {
        "queue": _queue(overview),
        "bookings": _by_state(bookings, "degraded", "active", "upcoming")
        + ("; see reserver booking list --state degraded" if degraded else ""),
        "maintenance": _by_state(windows, "stuck", "active", "emptying", "upcoming")
        + ("; see reserver maintenance list" if stuck else ""),
        "evicted": humanize.plural(evicted, "instance") + more if evicted else None,
    }
    if any(fields.values()):
        out.heading("Queue and calendar")
        styles = {"bookings": "red" if degraded else "", "maintenance": "red" if stuck else ""}
        out.fields(fields, styles)


def _by_state(counts: Mapping[str, int], *states: str) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in states if counts.get(state))


def _queue(overview: Overview) -> str | None:
    if not (head := overview.queue_head) or not (waiting := head.waiting):
        return None
    waited = humanize.relative_time(waiting.since, overview.at).removesuffix(" ago")
    name = details.display_name(head) or head.id
    text = f"{humanize.plural(overview.queued, 'request')}; the first, {name}, has waited {waited}"
    if waiting.expected_at:
        text += f" and is expected {humanize.relative_time(waiting.expected_at, overview.at)}"
    return text


def _draw_health(out: TextOutput, overview: Overview) -> None:
    def hosts(status: str) -> int:
        return sum(cell.hosts.get(status, 0) for cell in overview.cells)

    limit = 3 if (out.width or 120) < 120 else 8
    # The overview names only some of the silent hosts, so the rest are counted from the cells.
    silent = overview.silent_hosts[:limit]
    more = f" and {hosts('silent') - len(silent):,} more" if hosts("silent") > len(silent) else ""
    unused = (f"{hosts(status):,} {status}" for status in ("disabled", "fenced") if hosts(status))
    roles = [daemon.role for daemon in overview.daemons if daemon.alive]
    silent_daemons = [daemon.name for daemon in overview.daemons if not daemon.alive]
    running = (
        f"{humanize.plural(roles.count('worker'), 'worker')}, {roles.count('cleanup')} cleanup"
    )
    unsent = overview.unsent_notifications
    out.heading("Hosts and daemons")
    out.fields(
        {
            "silent hosts": ", ".join(silent) + more or "none",
            "out of service": ", ".join(unused),
            "daemons": running if roles else "none running",
            "silent daemons": list_names(silent_daemons, limit - 1),
            "unsent": humanize.plural(unsent, "notification") if unsent else None,
        },
        styles={"silent hosts": "red" if silent else "", "silent daemons": "red"},
    )


def _draw_stuck(out: TextOutput, overview: Overview, limit: int) -> None:
    if not overview.stuck:
        out.heading("Nothing is stuck", "green")
        return
    title = f"Stuck: {overview.stuck:,}{' or more' * (overview.stuck >= _MAX_COUNT)}"
    if limit < overview.stuck:
        title += f" ({limit} shown; to see all, run: reserver list --stuck)"
    out.heading(title, "red")
    for reservation in overview.oldest_stuck[:limit]:
        if waiting := reservation.waiting:
            name = f"{details.display_name(reservation) or reservation.id} ({reservation.state})"
            waited = humanize.relative_time(waiting.since, overview.at).removesuffix(" ago")
            out.paragraph(f"{name} has waited {waited} for {waiting.waits_for}", indent=2)
            out.command(waiting.help or f"reserver show {reservation.id}", indent=4)
