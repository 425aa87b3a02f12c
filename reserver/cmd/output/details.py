"""Lays out reservations, instances and the results of imports for an operator."""

from collections.abc import Mapping, Sequence

from reserver.cmd.output import charts, humanize
from reserver.cmd.output.terminal import Row, TextOutput
from reserver.model.kinds import KINDS, MOVING
from reserver.model.messages.results import Imported, Instance, Reservation, Waiting
from reserver.model.specs.host import totals
from reserver.model.text import list_names


def show_reservation(out: TextOutput, reservation: Reservation) -> None:
    out.heading(f"Reservation {reservation.id}")
    out.fields(
        {
            "kind": reservation.kind,
            "state": _state(reservation),
            "cause": reservation.cause,
            "reason": reservation.reason,
            "rolled back": rollback_reason(reservation),
            "key": reservation.key,
            "name": None if reservation.instances else reservation.name,
            "project": reservation.project,
            "request": reservation.request_id,
            "also made": list_names(reservation.related),
            "created": humanize.date_and_time(reservation.created_at),
            "expires": humanize.date_and_time(reservation.expires_at),
        }
    )
    _show_waiting(out, reservation.waiting)
    list_instances(out, reservation.instances, "Instances")


def rollback_reason(reservation: Reservation) -> str | None:
    """If a move or resize was committed but its guest then failed to start, return the error."""
    if reservation.kind not in MOVING or reservation.state != "committed":
        return None
    last_claims = {claim.instance: claim for claim in reservation.claims}.values()
    errors = (f"{c.host} {c.error or 'did not start it'}" for c in last_claims if c.turned_back)
    return list_names(list(dict.fromkeys(errors)), 3) or None


def show_history(out: TextOutput, reservation: Reservation, names: Mapping[str, str]) -> None:
    """Show every claim and every transition. `names` maps the instances' ids to their names."""
    claims = [
        {
            "instance": names.get(claim.instance, claim.instance),
            "host": claim.host,
            "state": claim.state,
            "since": humanize.relative_time(claim.since),
            "error": claim.error,
        }
        for claim in reservation.claims
    ]
    ids = [] if names else ["instance"]
    out.table(claims, "Claims", ids=ids, optional=["since"], wrap=["error"])
    charts.timeline(out, reservation)
    # The date was printed above, so it is repeated only if the history spans several days.
    same_day = all(event.at[:10] == reservation.created_at[:10] for event in reservation.history)
    shown = slice(11, 23) if same_day else slice(19)
    events = [
        {"at (UTC)": event.at[shown], "state": event.state, "by": event.by, "detail": event.detail}
        for event in reservation.history
    ]
    out.table(events, "History", wrap=["detail"])


def list_reservations(out: TextOutput, reservations: Sequence[Reservation]) -> None:
    rows = [
        {
            "id": reservation.id,
            "name": display_name(reservation),
            "kind": reservation.kind,
            "state": _state(reservation),
            "created": humanize.relative_time(reservation.created_at),
            "project": reservation.project,
            "detail": _summary(reservation),
        }
        for reservation in reservations
    ]
    out.table(rows, optional=["created", "project"], wrap=["detail"])


def list_stuck(out: TextOutput, reservations: Sequence[Reservation]) -> None:
    for each in reservations:
        out.heading(f"Reservation {each.id}")
        fields = {"kind": each.kind, "state": each.state, "key": each.key, "project": each.project}
        out.fields({**fields, **(_waiting_fields(each.waiting) if each.waiting else {})})


def list_instances(out: TextOutput, instances: Sequence[Instance], title: str = "") -> None:
    rows = [
        {
            "id": instance.id,
            "name": _instance_name(instance),
            "state": _instance_state(instance),
            "host": instance.host,
            "ends": instance.ends_at and humanize.relative_time(instance.ends_at),
            "booking": instance.booking,
            "preemptible": "yes" if instance.preemptible else None,
            "project": instance.project,
            "cell": instance.cell,
            "resources": humanize.amounts(totals(instance.allocations)),
            "group": instance.consumer.group if instance.consumer else None,
            "addresses": " ".join(instance.addresses),
            "reason": _instance_reason(instance),
        }
        for instance in sorted(instances, key=_natural_order)
    ]
    optional = ["ends", "booking", "preemptible"]
    optional += ["project", "cell", "resources", "group", "addresses"]
    out.table(rows, title, ids=["id", "group"], optional=optional, wrap=["reason"])


def show_instance(out: TextOutput, instance: Instance, host_paths: Sequence[str]) -> None:
    """`host_paths` are the paths of all the providers of its host, if they are known."""
    out.heading(f"Instance {instance.id}")
    labels = ("name", "state", "reason", "host", "cell", "project", "reservation")
    fields = {label: getattr(instance, label) for label in labels}
    fields |= {"name": _instance_name(instance), "state": _instance_state(instance)}
    fields["ends"] = humanize.date_and_time(instance.ends_at)
    fields["booking"] = instance.booking
    fields["preemptible"] = "yes" if instance.preemptible else None
    fields["addresses"] = " ".join(instance.addresses)
    fields["tags"] = " ".join(f"{key}={value}" for key, value in instance.tags.items())
    if consumer := instance.consumer:
        fields |= {
            "user": consumer.user,
            "type": consumer.type,
            "generation": str(consumer.generation),
            "group": consumer.group and f"{consumer.group} ({consumer.policy})",
            "moves server": consumer.server,
            "migrations": ", ".join(consumer.migrations),
        }
    out.fields(fields)
    _show_waiting(out, instance.waiting)
    mappings = instance.mappings
    used = sorted({*instance.allocations, *(path for paths in mappings.values() for path in paths)})
    rows = [
        {
            "provider": label,
            "parts": ", ".join(part for part, paths in mappings.items() if path in paths),
            "resources": humanize.amounts(instance.allocations.get(path, {})),
        }
        for path, label, _ in charts.tree(out, [*host_paths, *used] if used else [])
    ]
    out.table(rows, "Allocations", optional=["parts"], wrap=["resources"])


def show_import(out: TextOutput, result: Imported, noun: str) -> None:
    add, change = ("Would add", "change") if result.dry_run else ("Added", "changed")
    pools = len(set(result.pools).intersection(result.added))
    added = humanize.plural(len(result.added) - pools, noun)
    added += f" and {humanize.plural(pools, 'pool')}," if pools else ""
    out.paragraph(
        f"{add} {added} and {change} {len(result.changed):,}; {result.unchanged:,} unchanged."
    )
    out.fields({"new": list_names(result.added, 10), "changed": list_names(result.changed, 10)})
    for warning in result.warnings:
        out.paragraph(f"Warning: {warning}.")


def display_name(reservation: Reservation) -> str:
    names = list_names([each.name for each in reservation.instances], 1)
    return reservation.key or names or reservation.name or ""


def _natural_order(instance: Instance) -> tuple[str, str, int, str]:
    """Sort web-2 before web-10."""
    return instance.project, instance.name.rstrip("0123456789"), len(instance.name), instance.name


def _state(reservation: Reservation) -> str:
    stuck = reservation.waiting and reservation.waiting.stuck
    return f"{reservation.state} (stuck)" if stuck else reservation.state


def _instance_name(instance: Instance) -> str:
    """Nova never says what a consumer is called, so its name is only its id again."""
    if instance.consumer and instance.name == instance.id:
        return "(migration)" if instance.consumer.server else "(server)"
    return instance.name


def _instance_state(instance: Instance) -> str:
    """The state is the host's last answer, and a fenced or silent host gives no new one."""
    if instance.consumer and instance.state == "running":
        return "allocated"  # only Nova knows whether its guest runs
    unsure = instance.host_status in ("fenced", "silent")
    ended = instance.state in ("evicted", "failed", "released")
    return instance.state + (f" (host {instance.host_status})" if unsure and not ended else "")


def _instance_reason(instance: Instance) -> str | None:
    if waiting := instance.waiting:
        return "; ".join(filter(None, [f"waits for {waiting.waits_for}", waiting.last_error]))
    return instance.reason


def _show_waiting(out: TextOutput, waiting: Waiting | None) -> None:
    if waiting:
        out.heading("Stuck" if waiting.stuck else "Waiting")
        out.fields(_waiting_fields(waiting))


def _waiting_fields(waiting: Waiting) -> Row:
    return {
        "waits for": waiting.waits_for,
        "since": humanize.date_and_time(waiting.since),
        "position": f"{waiting.position:,} in the queue" if waiting.position else None,
        "expected start": humanize.date_and_time(waiting.expected_at)
        or ("not known" if waiting.position else None),
        "owner": waiting.owner or "no worker owns it",
        "last error": waiting.last_error or "none",
        "next": waiting.next,
        "what to do": waiting.help,
    }


def _summary(reservation: Reservation) -> str:
    if waiting := reservation.waiting:
        expires_at, expected_at = reservation.expires_at, waiting.expected_at
        parts = (
            f"waits for {waiting.waits_for}",
            waiting.position and f"position {waiting.position:,}",
            expected_at and f"expected {humanize.relative_time(expected_at)}",
            expires_at and f"expires {humanize.relative_time(expires_at)}",
        )
        return "; ".join(each for each in parts if each)
    if reservation.cause == "refused":  # which alone does not say by whom, or whether a host did
        return f"refused: {reservation.reason}"
    # A newer worker may have kinds that are not known here.
    if (kind := KINDS.get(reservation.kind)) and kind.flow is None:
        failed = f"{reservation.cause}: see reserver show {reservation.request_id}"
        return failed if reservation.cause else reservation.history[0].detail
    if reservation.cause:
        return reservation.cause
    if reason := rollback_reason(reservation):
        return f"rolled back: {reason}"
    instances = reservation.instances
    states = [_instance_state(each) for each in instances]
    hosts = (each.host for each in instances if each.host and _instance_state(each) == "running")
    where = f" ({list_names(list(dict.fromkeys(hosts)), 3)})"
    return "; ".join(
        f"{states.count(state)} {state}{where if state == 'running' else ''}"
        for state in dict.fromkeys(states)
    )
