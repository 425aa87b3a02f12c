"""Reservations, instances and imports, laid out for an operator."""

from collections.abc import Mapping, Sequence

from reserver.cmd.output import charts, humanize
from reserver.cmd.output.terminal import Column, Screen
from reserver.model.messages.results import Imported, Instance, Reservation, Waiting
from reserver.model.specs.host import totals
from reserver.model.states import GIVEN_UP


def reservation(screen: Screen, one: Reservation) -> None:
    """Where it stands, and its instances."""
    screen.heading(f"Reservation {one.id}")
    screen.fields(
        [
            ("kind", one.kind),
            ("state", _state(one)),
            ("cause", one.cause),
            ("reason", one.reason),
            ("turned back", turned_back(one)),
            ("key", one.key),
            ("project", one.project),
            ("created", humanize.moment(one.created_at)),
            ("expires", humanize.moment(one.expires_at)),
        ]
    )
    if one.waiting:
        screen.heading("Stuck" if one.waiting.stuck else "Waiting")
        screen.fields(_waiting(one.waiting))
    instances(screen, one.instances, "Instances")


def turned_back(one: Reservation) -> str | None:
    """Why a committed move or resize did not arrive, if its guest could not start."""
    if one.kind == "boot" or one.state != "committed":
        return None
    last = {claim.instance: claim for claim in one.claims}.values()
    failed = (f"{c.host} {c.error}" for c in last if c.error and c.state in GIVEN_UP)
    return humanize.some(failed, 3) or None


def story(screen: Screen, one: Reservation, names: Mapping[str, str]) -> None:
    """Each try on a host, and each change of state. `names` are the instances', by id."""
    screen.table(
        [
            Column("instance", "name" if names else "id"),
            Column("host"),
            Column("state", "state"),
            Column("since", spare=True),
            Column("error", "prose"),
        ],
        [
            (
                names.get(claim.instance, claim.instance),
                claim.host,
                claim.state,
                humanize.relative(claim.since),
                claim.error,
            )
            for claim in one.claims
        ],
        "Tries",
    )
    charts.timeline(screen, one)
    # The day is above already, unless the history spans several.
    one_day = all(event.at[:10] == one.created_at[:10] for event in one.history)
    shown = slice(11, 23) if one_day else slice(19)
    screen.table(
        [Column("at (UTC)"), Column("state", "state"), Column("by"), Column("detail", "prose")],
        [(event.at[shown], event.state, event.by, event.detail) for event in one.history],
        "History",
    )


def reservations(screen: Screen, found: Sequence[Reservation]) -> None:
    screen.table(
        [
            Column("id", "id"),
            Column("name"),
            Column("kind"),
            Column("state", "state"),
            Column("created", spare=True),
            Column("project", spare=True),
            Column("detail", "prose"),
        ],
        [
            (
                one.id,
                one.key or humanize.some((each.name for each in one.instances), 1),
                one.kind,
                _state(one),
                humanize.relative(one.created_at),
                one.project,
                _detail(one),
            )
            for one in found
        ],
    )


def stuck(screen: Screen, found: Sequence[Reservation]) -> None:
    for one in found:
        screen.heading(f"Reservation {one.id}")
        screen.fields(
            [
                ("kind", one.kind),
                ("state", one.state),
                ("key", one.key),
                ("project", one.project),
                *(_waiting(one.waiting) if one.waiting else ()),
            ]
        )


def instances(screen: Screen, found: Sequence[Instance], title: str = "") -> None:
    screen.table(
        [
            Column("id", "id"),
            Column("name"),
            Column("state", "state"),
            Column("host"),
            Column("project", spare=True),
            Column("cell", spare=True),
            Column("resources", spare=True),
            Column("reason", "prose"),
        ],
        [
            (
                one.id,
                one.name,
                one.state,
                one.host,
                one.project,
                one.cell,
                humanize.amounts(totals(one.allocations)),
                one.reason,
            )
            for one in sorted(found, key=_by_name)
        ],
        title,
    )


def instance(screen: Screen, one: Instance, tree: Sequence[str] = ()) -> None:
    """`tree` is the paths of its host's providers, if they are known."""
    screen.heading(f"Instance {one.id}")
    screen.fields(
        [
            ("name", one.name),
            ("state", one.state),
            ("reason", one.reason),
            ("host", one.host),
            ("cell", one.cell),
            ("project", one.project),
            ("reservation", one.reservation),
        ]
    )
    serving = (path for paths in one.mappings.values() for path in paths)
    own = sorted({*one.allocations, *serving})
    screen.table(
        [Column("provider"), Column("parts", spare=True), Column("resources", "prose")],
        [
            (
                branch,
                ", ".join(part for part, paths in one.mappings.items() if path in paths),
                humanize.amounts(one.allocations.get(path, {})),
            )
            for path, branch, _ in charts.branches(screen, [*tree, *own] if own else [])
        ],
        "Allocations",
    )


def imported(screen: Screen, result: Imported, noun: str) -> None:
    add, change = ("Would add", "change") if result.dry_run else ("Added", "changed")
    screen.say(
        f"{add} {humanize.counted(len(result.added), noun)} and {change} "
        f"{len(result.changed):,}; {result.unchanged:,} unchanged."
    )
    screen.fields(
        [("new", humanize.some(result.added, 10)), ("changed", humanize.some(result.changed, 10))]
    )
    for warning in result.warnings[:20]:
        screen.say(f"Warning: {warning}.")


def _by_name(one: Instance) -> tuple[str, str, int, str]:
    """web-2 comes before web-10."""
    return one.project, one.name.rstrip("0123456789"), len(one.name), one.name


def _state(one: Reservation) -> str:
    return f"{one.state} (stuck)" if one.waiting and one.waiting.stuck else one.state


def _waiting(waiting: Waiting) -> list[tuple[str, str | None]]:
    return [
        ("waits for", waiting.waits_for),
        ("since", humanize.moment(waiting.since)),
        ("owner", waiting.owner or "no worker holds it"),
        ("last error", waiting.last_error or "none"),
        ("next", waiting.next),
        ("what helps", waiting.help),
    ]


def _detail(one: Reservation) -> str:
    if one.waiting:
        deadline = f"; expires {humanize.relative(one.expires_at)}" if one.expires_at else ""
        return f"waits for {one.waiting.waits_for}{deadline}"
    if one.cause:
        return one.cause
    if why := turned_back(one):
        return f"turned back: {why}"
    states = [each.state for each in one.instances]
    hosts = humanize.some((each.host for each in one.instances if each.state == "running"), 3)
    return "; ".join(
        f"{states.count(state)} {state}" + (f" ({hosts})" if state == "running" else "")
        for state in dict.fromkeys(states)
    )
