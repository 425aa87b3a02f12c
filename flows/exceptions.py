"""The ways in which a step can interrupt its flow."""

from flows.protocols import Signal
from reserver.model.storage.unit_of_work import Conflict


class Locked(Conflict):
    """A write needs rows that another transaction keeps locked. It can be made again after that."""

    def __init__(self, unlocked: Signal) -> None:
        self.unlocked = unlocked


class TryAnotherHost(Exception):
    """A host refused or stayed silent. The try is undone, and another begins.

    Its one argument is the failures, by claim id, which the step's undo needs.
    """


class GivenUp(Exception):
    """The reservation is to be reverted. Every step is undone."""


class Suspended(BaseException):
    """Leave now and undo nothing: the flow is parked, lost its lease, or cannot reach the ledger.

    It is not an Exception, because taskflow answers any of those with a revert.
    """
