"""An API service's "create a server": reserve, make ports and volumes, then commit."""

from reserver.errors import Unavailable

TTL = 60  # seconds: more than any one step takes


class NotCreated(Exception):
    """Nothing is held and nothing is left behind. Another try needs a new key."""


def create_server(client, backends, key, request):
    """Safe to call again with the same key: after a crash, or when it raises Unavailable.

    Each backend has `ensure(owner, instance_id, host)`, which makes a port or a volume unless it
    is there already, and `remove(owner)`, which removes whatever it made for that owner.
    """
    hold = client.reserve({**request, "key": key, "ttl": TTL})
    hold = client.confirm(hold.id)  # the hosts agree, and will not change from here on
    failure = None
    try:
        if hold.state == "confirmed":
            _equip(client, backends, hold)
    except Unavailable:
        raise  # keep the hold: a repeat goes on from here
    except Exception as error:
        failure = error

    end = client.cancel(hold.id) if failure else client.commit(hold.id)
    # Go by the outcome, not by what was asked: the deadline or a twin call may have come first.
    if end.state == "committed":
        return end.instances
    for backend in backends:
        backend.remove(hold.id)
    raise NotCreated(f"{end.cause}: {failure or end.reason}") from failure


def _equip(client, backends, hold):
    for instance in (each for each in hold.instances if each.state == "held"):
        for backend in backends:
            if client.extend(hold.id, TTL).state != "confirmed":
                return
            backend.ensure(hold.id, instance.id, instance.host)
