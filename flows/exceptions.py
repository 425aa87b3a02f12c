"""The ways in which a step can end a flow's run."""


class TryAnotherHost(Exception):
    """A host refused or stayed silent. The try is undone, and another begins."""


class GivenUp(Exception):
    """The reservation is to be reverted. Every step is undone."""


class Suspended(BaseException):
    """Leave now and undo nothing: the flow is parked, lost its lease, or cannot reach the ledger.

    Not an Exception, because taskflow answers any of those with a revert.
    """
