"""Refuses an import that would free what Nova has claimed here.

Each import stores a digest of what it left in the ledger. Once Nova has switched, the ledger no
longer has that digest. So the guard costs a claim nothing, and sees a delete as well.
"""

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model.specs.placement_state import UNFINISHED, PlacementState, Source
from reserver.model.storage.records import SwitchRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import timestamp
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.switch import state

_ID = "placement"
_REMEDY = "If Nova does use that Placement, add --overwrite. With --dry-run too, it only reports."


def check(
    reader: Reader, ours: PlacementState, theirs: PlacementState, overwrite: bool
) -> WriteSet:
    """Return the write that records this import."""
    _check_source(ours, theirs)
    last, source = reader.records(SwitchRecord, [_ID]).get(_ID), theirs.source
    if not ours.providers:
        return _record(last, theirs.digest(), None, 0)
    if not (doubt := _doubt(last, ours, source)):
        assert last is not None
        return _record(last, theirs.digest(), last.url, last.since)
    if not overwrite:
        freed = len(ours.consumers.keys() - theirs.consumers.keys())
        effect = f"would free {freed:,} of its {len(ours.consumers):,} consumers"
        raise Refused(f"{doubt} This import {effect}, and overwrite the rest. {_REMEDY}")
    return _record(last, theirs.digest(), source.url, source.read_at)


def confirm_export(reader: Reader, digest: str, url: str, read_at: int) -> tuple[WriteSet, None]:
    """A decision: the Placement at this URL now holds the state that has this digest."""
    if state.read(ExternalFleet(reader, reader.now())).digest() != digest:
        raise Refused("the ledger changed during the export, so something still writes to it")
    last = reader.records(SwitchRecord, [_ID]).get(_ID)
    if last and (last.digest, last.url) == (digest, None):
        return WriteSet(), None  # Nova has not switched yet, so its old Placement is still right.
    return _record(last, digest, url, read_at), None


def _check_source(ours: PlacementState, theirs: PlacementState) -> None:
    """Not even --overwrite passes these."""
    if UNFINISHED in theirs.traits:
        raise Refused("That Placement holds an unfinished export: run the export again first.")
    if not theirs.providers:
        raise Refused("That Placement has no resource providers, so it is not the cloud's.")
    if ours.consumers and ours.providers.keys().isdisjoint(theirs.providers):
        raise Refused(
            "That Placement has none of this ledger's providers, so it belongs to another cloud. "
            "Give each cloud a ledger of its own."
        )


def _doubt(last: SwitchRecord | None, ours: PlacementState, source: Source) -> str | None:
    if last is None or last.digest != ours.digest():
        return (
            "The ledger has changes that no import made and no export has carried back, so Nova "
            "has probably switched to reserver-placement."
        )
    if last.url and (source.url != last.url or source.read_at < last.since):
        return (
            f"Nova went back to {last.url} at {timestamp(last.since)}, and this was read "
            f"{'before that' if source.url == last.url else 'from elsewhere'}."
        )
    return None


def _record(last: SwitchRecord | None, digest: str, url: str | None, since: int) -> WriteSet:
    """Its `rev` lets only one of two imports at the same time be stored."""
    record = SwitchRecord(id=_ID, digest=digest, url=url, since=since, rev=1)
    if last is None:
        return WriteSet(inserts=[record])
    record.rev = last.rev + 1
    unchanged = (last.digest, last.url, last.since) == (digest, url, since)
    return WriteSet(updates=[] if unchanged else [record])
