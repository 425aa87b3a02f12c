"""Gathers the reports that many agents send to a worker, so that they share their statements."""

import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from reserver.errors import Unavailable
from reserver.model.messages.orders import Report, ReportReply
from reserver.worker.hosts.agent_reports import AgentReports

_EVERY_SECONDS = 0.25
_FULL = 56  # calls, each of which keeps one of the server's threads
_FEW_HOSTS = 20  # the report of a simulator with more is a batch in itself
_AT_ONCE = 4  # of the calls that are not gathered


class _Call(NamedTuple):
    agent: str
    reports: list[Report]
    replies: Future[list[ReportReply]]


class ReportBatches:
    """An agent's `Reporter`. A report waits only if a batch has begun a moment ago."""

    def __init__(self, reporter: AgentReports) -> None:
        self._reporter, self._others = reporter, threading.Semaphore(_AT_ONCE)
        self._lock, self._answering = threading.Lock(), threading.Lock()
        self._waiting: list[_Call] = []
        self._next_at, self._full = 0.0, threading.Event()

    def register(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        with self._others:
            return self._reporter.register(agent, reports)

    def report(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        if len(reports) > _FEW_HOSTS:
            with self._others:
                return self._reporter.report(agent, reports)
        call = _Call(agent, reports, Future())
        with self._lock:
            self._waiting.append(call)
            first = len(self._waiting) == 1
            if len(self._waiting) == _FULL:
                self._full.set()
        if first:  # its thread works for the whole batch
            with self._answering:
                self._full.wait(self._next_at - time.monotonic())
                self._next_at = time.monotonic() + _EVERY_SECONDS
                with self._lock:
                    calls, self._waiting = self._waiting, []
                    self._full.clear()
                while calls:
                    together, calls = _without_overlap(calls)
                    self._answer(together)
        return call.replies.result()

    def _answer(self, calls: list[_Call]) -> None:
        try:
            replies = self._reporter.report_all({each.agent: each.reports for each in calls})
        except Exception as error:
            for call in calls:
                if len(calls) == 1 or isinstance(error, Unavailable):
                    call.replies.set_exception(error)
                else:
                    self._answer([call])  # one agent's fault must not make the others silent
        else:
            for call in calls:
                call.replies.set_result(replies[call.agent])


def _without_overlap(calls: list[_Call]) -> tuple[list[_Call], list[_Call]]:
    """A call that names the agent or a host of an earlier one is left for later."""
    together: list[_Call] = []
    later: list[_Call] = []
    seen: set[tuple[str, str]] = set()
    for call in calls:
        names = {("agent", call.agent), *(("host", each.host) for each in call.reports)}
        (later if names & seen else together).append(call)
        seen |= names
    return together, later
