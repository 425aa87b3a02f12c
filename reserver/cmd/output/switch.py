"""The results of the switch from a Placement service, and of the way back."""

from reserver.cmd.output.humanize import plural
from reserver.cmd.output.terminal import TextOutput
from reserver.model.messages.results import Exported, ImportedExternal
from reserver.model.text import list_names


def show_import(out: TextOutput, result: ImportedExternal) -> None:
    hosts = {
        "new": result.added,
        "changed": result.changed,
        "made external": result.converted,
        "removed": result.removed,
    }
    if any(hosts.values()) or result.instances or result.names:
        add, change, remove, write, free = (
            ("Would add", "change", "remove", "Would write", "free")
            if result.dry_run
            else ("Added", "changed", "removed", "Wrote", "freed")
        )
        out.paragraph(
            f"{add} {plural(len(result.added), 'external host')}, {change} {len(result.changed):,} "
            f"and {remove} {len(result.removed):,}; {result.unchanged:,} unchanged. "
            f"{write} {plural(result.instances - len(result.freed), 'consumer')} and {free} "
            f"{len(result.freed):,}. "
            f"{add} or {remove} {plural(result.names, 'trait or class name')}."
        )
        out.fields({k: list_names(v, 10) for k, v in (hosts | {"freed": result.freed}).items()})
    else:
        out.paragraph(
            f"Nothing to change: the ledger has the same {plural(result.unchanged, 'host')}, "
            "consumers and names as Placement."
        )
    _warn(out, result.warnings)


def show_export(out: TextOutput, result: Exported) -> None:
    out.paragraph(
        f"Exported {plural(result.providers, 'provider')} and "
        f"{plural(result.consumers, 'consumer')} to {result.url}, and checked them there."
    )
    _warn(out, result.warnings)


def _warn(out: TextOutput, warnings: tuple[str, ...]) -> None:
    for warning in warnings:
        out.paragraph(f"Warning: {warning}.")
