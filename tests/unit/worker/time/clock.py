import datetime

from reserver.model.text import timestamp

HOUR = 3600


def at(world, seconds):
    """The time that many seconds from now, as a caller writes it."""
    return timestamp(world.ms + round(seconds * 1000))


def seconds_until(world, text):
    return datetime.datetime.fromisoformat(text).timestamp() - world.ms / 1000


def states(world):
    return {each.name: each.state for each in world.admin.instance_list()}


def history(world, name):
    return " | ".join(each.detail for each in world.admin.show(name).history)
