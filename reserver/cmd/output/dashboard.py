"""One frame of `reserver top`."""

from collections.abc import Sequence

from reserver.cmd.output import charts, humanize
from reserver.cmd.output.terminal import Column, Screen
from reserver.model.messages.results import Cell, Overview

_FIRST_CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB")
_COUNTED_STUCK = 1000
# A bar's length, and whether the amounts follow it. The last that fits is used.
_LAYOUTS = ((5, False), (8, False), (10, False), (10, True), (20, True))


def draw(screen: Screen, now: Overview, height: int | None = None) -> None:
    """The two lists are cut short, the longer first, until all fits in `height` lines."""
    cells, stuck = len(now.cells), len(now.oldest_stuck)
    if height is not None:
        cells, stuck = min(cells, height), min(stuck, height // 2)
    start = len(screen)
    while True:
        _counts(screen, now)
        _cells(screen, now.cells, cells)
        _health(screen, now)
        _stuck(screen, now, stuck)
        if height is None or len(screen) <= height or not (cells or stuck):
            return
        excess = len(screen) - height
        screen.keep(start)
        # A cell takes one line, and a stuck reservation seldom more than three.
        while excess > 0 and (cells or stuck):
            if cells > 2 * stuck:
                cells, excess = cells - 1, excess - 1
            else:
                stuck, excess = stuck - 1, excess - 3


def _counts(screen: Screen, now: Overview) -> None:
    screen.heading(f"Reservations at {now.at[11:19]} UTC")
    screen.table(
        [Column(state) for state in now.reservations],
        [[f"{count:,}" for count in now.reservations.values()]],
        indent=True,
    )
    rates = (
        f"{count:,} {state}" + (f" ({count / 60:,.1f}/s)" if count >= 6 else "")
        for state, count in now.last_minute.items()
    )
    screen.fields([("last minute", ", ".join(rates))])


def _cells(screen: Screen, cells: Sequence[Cell], most: int) -> None:
    screen.heading("Capacity")
    if not cells:
        screen.fields([("no hosts", "add some with: reserver fleet import FILE")])
        return
    worst = sorted(cells, key=lambda c: (-c.hosts.get("silent", 0), -_fullest([c], c.capacity)))
    shown = sorted(worst[:most], key=lambda cell: cell.name or "")
    classes = sorted({each for cell in shown for each in cell.capacity}, key=_class_order)
    emptiest = sorted(classes, key=lambda each: _fullest(shown, [each]))

    def table(length: int, figures: bool) -> tuple[list[Column], list[list[str | None]]]:
        columns = [Column("cell"), Column("hosts up"), *(Column(c, "bar") for c in classes)]
        return columns, [_row(screen, cell, classes, length, figures) for cell in shown]

    left_out = []
    while len(classes) > 1 and not screen.fits(*table(*_LAYOUTS[0])):
        left_out.append(emptiest.pop(0))
        classes.remove(left_out[-1])
    columns, rows = table(*_LAYOUTS[0])
    for layout in _LAYOUTS[1 : None if screen.width else -1]:
        if not screen.fits(*(richer := table(*layout))):
            break
        columns, rows = richer
    screen.table(columns, rows, indent=True)
    more = [humanize.counted(len(cells) - most, "cell")] if most < len(cells) else []
    screen.fields([("not shown", humanize.some([*more, *left_out], 3))])


def _row(
    screen: Screen, cell: Cell, classes: Sequence[str], length: int, figures: bool
) -> list[str | None]:
    row = [cell.name, f"{cell.hosts.get('up', 0):,}/{sum(cell.hosts.values()):,}"]
    for each in classes:
        used, capacity = cell.used.get(each, 0), cell.capacity.get(each, 0)
        text = charts.bar(screen, used, capacity, length) + f" {used}/{capacity}" * figures
        row.append(text if used or capacity else None)
    return row


def _class_order(name: str) -> tuple[int, str]:
    return (*_FIRST_CLASSES, name).index(name), name


def _fullest(cells: Sequence[Cell], classes: Sequence[str] | dict[str, int]) -> float:
    shares = (c.used.get(each, 0) / (c.capacity.get(each) or 1) for c in cells for each in classes)
    return max(shares, default=0)


def _health(screen: Screen, now: Overview) -> None:
    def hosts(status: str) -> int:
        return sum(cell.hosts.get(status, 0) for cell in now.cells)

    few = 3 if (screen.width or 120) < 120 else 8
    named = now.silent_hosts[:few]
    more = f" and {hosts('silent') - len(named):,} more" if hosts("silent") > len(named) else ""
    aside = (f"{hosts(each):,} {each}" for each in ("disabled", "fenced") if hosts(each))
    alive = [each.role for each in now.daemons if each.alive]
    gone = (each.name for each in now.daemons if not each.alive)
    running = (
        f"{humanize.counted(alive.count('worker'), 'worker')}, {alive.count('cleanup')} cleanup"
    )
    unsent = now.unsent_notifications
    screen.heading("Hosts and daemons")
    screen.fields(
        [
            ("silent hosts", ", ".join(named) + more or "none"),
            ("set aside", ", ".join(aside)),
            ("daemons", running if alive else "none running"),
            ("gone quiet", humanize.some(gone, few - 1)),
            ("unsent", humanize.counted(unsent, "notification") if unsent else None),
        ],
        styles={"silent hosts": "red" if named else "", "gone quiet": "red"},
    )


def _stuck(screen: Screen, now: Overview, most: int) -> None:
    if not now.stuck:
        screen.heading("Nothing is stuck", "green")
        return
    title = f"Stuck: {now.stuck:,}{' or more' * (now.stuck >= _COUNTED_STUCK)}"
    if most < now.stuck:
        title += f" ({most} shown; for all: reserver list --stuck)"
    screen.heading(title, "red")
    for one in now.oldest_stuck[:most]:
        if waiting := one.waiting:
            name = one.key or humanize.some((each.name for each in one.instances), 1) or one.id
            waited = humanize.relative(waiting.since, now.at).removesuffix(" ago")
            screen.say(f"{name} ({one.state}) has waited {waited} for {waiting.waits_for}", 2)
            screen.command(waiting.help or f"reserver show {one.id}", 4)
