"""What a booking may ask for, and the request that an instance has in one of its slots."""

from msgspec.structs import replace

from reserver.errors import BadInput
from reserver.model.specs import flavor
from reserver.model.specs.request import PLACES, Request

# These belong to each boot into a slot, or make no sense for room that is promised.
NOT_BOOKED = (
    *("key", "min_count", "ttl", "queue_for", "ssh_keys", "user_data"),
    *("lifetime", "priority", "preemptible", "booking"),
)


def check(request: Request) -> None:
    for field in NOT_BOOKED:
        if getattr(request, field):
            raise BadInput(f"request.{field}: a booking cannot have this")


def in_slot(slot: Request, request: Request, where: str) -> Request:
    """It takes from the booking its size if it has none, its group, its places and its end."""
    name, size = repr(request.booking), slot.size()
    if not request.size():
        traits = tuple(dict.fromkeys(slot.traits + request.traits))
        request = replace(
            request, **{f: getattr(slot, f) for f in flavor.FIELDS} | {"traits": traits}
        )
    for resource, amount in request.size().items():
        if amount > size.get(resource, 0):
            has = f"a slot of the booking {name} has {size.get(resource, 0)}"
            raise BadInput(f"{where}.resources.{resource}: {amount} is too much, since {has}")
    if request.group not in (None, slot.group):
        raise BadInput(f"{where}.group: an instance in the booking {name} has that booking's group")
    if request.at_end == "keep" and not slot.keeps_disk:
        raise BadInput(f"{where}.at_end: the booking {name} holds no disk beyond its end")
    fields = ("image", "at_end", "group", *PLACES)
    request = replace(request, tags=slot.tags | request.tags)
    return replace(request, **{f: getattr(request, f) or getattr(slot, f) for f in fields})
