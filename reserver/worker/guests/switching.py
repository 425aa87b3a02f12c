"""Stores somebody's decision to start, stop or reboot instances."""

from reserver.errors import NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model.messages.orders import Purpose
from reserver.model.rules import claims, power
from reserver.model.storage.write_set import WriteSet
from reserver.worker.guests import obstacles


def switch(reader: Reader, ids: list[str], decision: Purpose, by: str) -> tuple[WriteSet, None]:
    """A decision for `Ledger.decide`, which changes all of them or none."""
    unit, now = reader.unit_of(ids), reader.now()
    for id in ids:
        if (instance := unit.instances.get(id)) is None:
            raise NotFound(f"{id} is not in the ledger")
        if reason := obstacles.to_switch(unit, instance, decision):
            raise Refused(f"cannot {decision} instance {instance.name!r}: {reason}")
        power.decide(instance, claims.current(unit.claims[id]), decision, now, by)
    return unit.write_set(), None
