"""The flow of a move or a resize. The destination is held, and answers, before anything stops."""

from typing import Any, Protocol

from taskflow import task
from taskflow.patterns import linear_flow

from flows.boot import AnotherHost, Boot, Commit, Confirm, Open, Reserve


class Move(Boot, Protocol):
    """Its `abandon` also starts the source again, once no destination can be using the disk."""

    def check(self) -> None:
        """Wait for a turn on both hosts, and see that the destination has room and the disk."""

    def stop_source(self) -> None:
        """Stop the guest, and wait until no earlier destination can be using its disk."""


class Check(task.Task):
    def execute(self, job: Move) -> None:
        job.check()

    def revert(self, job: Move, **_: Any) -> None:
        job.drop_failed()


class StopSource(task.Task):
    """It stays stopped from one try to the next, so its undo is Open's."""

    def execute(self, job: Move) -> None:
        job.stop_source()


def flow() -> linear_flow.Flow:
    one_try = linear_flow.Flow("try", retry=AnotherHost("another-host"))
    one_try.add(Reserve("reserve"), Check("check"), StopSource("stop-source"), Confirm("confirm"))
    return linear_flow.Flow("move").add(Open("open"), one_try, Commit("commit"))
