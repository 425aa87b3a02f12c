"""The boot flow: reserve, confirm on the host, commit; or revert.

The reservation's row is the logbook. Each step stores its checkpoint in the same transaction as its
change, and does nothing if the row shows it done. So a flow is resumed by running it again.
"""

from typing import Any, Protocol

from taskflow import retry, task
from taskflow.patterns import linear_flow

from flows.exceptions import TryAnotherHost


class Boot(Protocol):
    """One reservation, held under a lease. Any method may raise one of `flows.signals`."""

    def open(self) -> None:
        """Give up at once if the reservation is cancelled or past its deadline."""

    def abandon(self, error: str) -> None:
        """Drop every claim, and end the reservation as reverted."""

    def reserve(self) -> None:
        """Hold a claim for each instance that has none."""

    def confirm(self) -> None:
        """Offer the claims, and wait until their hosts have prepared them."""

    def drop_failed(self) -> None:
        """Give up the claims whose hosts refused or stayed silent."""

    def park_if_goal(self, state: str) -> None:
        """Suspend here, with no owner, if the caller has asked for no more than this."""

    def commit(self) -> None:
        """The point of no return."""

    def start(self) -> None:
        """Tell the hosts to run the guests. Cleanup repeats the order until it is answered."""


class Open(task.Task):
    def execute(self, job: Boot) -> None:
        job.open()

    def revert(self, job: Boot, flow_failures: dict[str, Any], **_: Any) -> None:
        job.abandon("; ".join(str(each.exception) for each in flow_failures.values()))


class Reserve(task.Task):
    def execute(self, job: Boot) -> None:
        job.reserve()
        job.park_if_goal("reserved")


class Confirm(task.Task):
    def execute(self, job: Boot) -> None:
        job.confirm()
        job.park_if_goal("confirmed")

    def revert(self, job: Boot, **_: Any) -> None:
        job.drop_failed()


class Commit(task.Task):
    def execute(self, job: Boot) -> None:
        job.commit()
        job.start()


class AnotherHost(retry.Retry):
    """The deadline and the list of hosts already tried bound the tries, not a count here."""

    def execute(self, history: retry.History) -> int:
        return len(history) + 1

    def on_failure(self, history: retry.History) -> retry.Decision:
        return retry.RETRY if history.caused_by(TryAnotherHost, index=-1) else retry.REVERT_ALL


def flow() -> linear_flow.Flow:
    one_try = linear_flow.Flow("try", retry=AnotherHost("another-host"))
    one_try.add(Reserve("reserve"), Confirm("confirm"))
    return linear_flow.Flow("boot").add(Open("open"), one_try, Commit("commit"))
