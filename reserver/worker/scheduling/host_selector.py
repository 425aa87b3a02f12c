"""Chooses hosts for the flows, from a snapshot that only proposes."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from reserver.conf import Settings
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.storage import charges
from reserver.model.storage.records import Counter, HostRecord, Route
from reserver.scheduler.scheduler import Scheduler
from reserver.worker.runtime.loop import Loop
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.scheduling import move_planner, server_groups
from reserver.worker.scheduling.host_cache import HostCache
from reserver.worker.scheduling.selection_batch import No, Selection, SelectionBatch, Wish

T = TypeVar("T")

# Looking for other workers' changes takes at most a twentieth of the time.
_LOOK_RATIO, _LOOK_SECONDS = 20, 0.02


class HostSelector:
    """Its batches run after the writes', so each choice is stored or lost before the next."""

    def __init__(self, ledger: Ledger, loop: Loop, settings: Settings, timeouts: Timeouts) -> None:
        self.optimistic = settings.scheduler_driver == "optimistic"
        self._ledger, self._cells = ledger, settings.cell_urls
        self._mirror = HostCache(timeouts)
        self._scheduler = Scheduler(
            self._mirror.snapshot, settings.strategy, settings.filters, settings.weighers
        )
        self._rehearsals = loop.batch(self._rehearse_all)
        self._choices = loop.batch(self._choose_all)
        self._look_at = 0.0
        # Only these projects' counters are read beforehand. The write's guard catches the others.
        self._limited: set[str] = set()

    def choose(self, wish: Wish) -> Selection | No:
        while (answer := self._choices(wish)) is None:
            pass
        if isinstance(answer, Exception):
            raise answer
        if self.optimistic and isinstance(answer, Selection):
            answer.guards.unguarded = (charges.HOST,)
        return answer

    def stored(self, choice: Selection, stored: bool) -> None:
        (self._mirror.wrote if stored else self._mirror.doubt)(choice.routes)

    def rehearse(self, wishes: list[Wish], work: Callable[[SelectionBatch], T]) -> T:
        """Run `work` on an exact round that knows these wishes' groups and quotas, and undo it."""
        result = self._rehearsals((wishes, work))
        if isinstance(result, Exception):
            raise result
        return result

    def reconsider(self, hosts: Iterable[str]) -> None:
        """Read these again before the next choice: they may be avoided now."""
        self._mirror.doubt(hosts)

    def drifted(self, hosts: Collection[str]) -> dict[str, str]:
        """Those whose ceilings refuse what their inventory offers, each with the words for that."""

        def read(reader: Reader) -> dict[str, str]:
            counters = reader.counters(charges.HOST + each for each in hosts)
            return {
                host: "has a counter that has drifted: run `reserver audit --fix`"
                for host, record in reader.records(HostRecord, hosts).items()
                for name, room in charges.host_counters(host, record.spec().capacity()).items()
                if counters[charges.HOST + host].get(name, Counter(0, 0)).ceiling < room
            }

        return self._ledger.read(read)

    def unanswered(self, route: Route) -> None:
        """A cell with a bus of its own may be dead: prefer the others until it reports."""
        if route.cell and route.cell.lower() in self._cells:
            self._mirror.suspect(route.cell, self._ledger.now())

    def _rehearse_all(
        self, items: list[tuple[list[Wish], Callable[[SelectionBatch], Any]]]
    ) -> list[Any]:
        results = []
        for wishes, work in items:
            round, _ = self._begin(wishes, exact=True)
            try:
                results.append(work(round))
            except Exception as error:
                results.append(error)
            finally:
                round.undo()
        return results

    def _choose_all(self, wishes: list[Wish]) -> list[Selection | No | Exception | None]:
        """None asks the wish to come again with the next batch."""
        round, exact = self._begin(wishes, any(each.exact for each in wishes))
        answers: dict[int, Selection | No | Exception | None] = {}
        # Those that came again go first, while the snapshot holds nothing that is not stored.
        for index in sorted(range(len(wishes)), key=lambda i: not wishes[i].exact):
            wish = wishes[index]
            group = round.group(wish.request)
            try:
                answer = None if group and group.changing else _choose(wish, round)
            except Exception as error:
                answers[index] = error  # one request's fault must not fail the others
                continue
            if isinstance(answer, Selection):
                exact = False
            elif answer is not None and not (exact and wish.exact):
                # A refusal must rest on the ledger, not on a cache or on choices that may be lost.
                wish.exact, answer = True, None
            answers[index] = answer
        return [answers[index] for index in range(len(wishes))]

    def _begin(self, wishes: list[Wish], exact: bool) -> tuple[SelectionBatch, bool]:
        monotonic, mirror = self._ledger.monotonic, self._mirror
        due = exact or mirror.in_doubt or monotonic() >= self._look_at
        grouped = [each.request for each in wishes if each.request.group]
        projects = {
            each.request.project
            for each in wishes
            if each.quota and (exact or each.again or each.request.project in self._limited)
        }

        def read(reader: Reader) -> tuple[SelectionBatch, bool]:
            is_exact = due and mirror.refresh(reader, exact)
            quotas = reader.counters(charges.PROJECT + each for each in projects)
            for project in projects:
                ceilings = [each.ceiling for each in quotas[charges.PROJECT + project].values()]
                limited = any(each < charges.UNLIMITED for each in ceilings)
                (self._limited.add if limited else self._limited.discard)(project)
            memberships = server_groups.read(reader, grouped)
            return SelectionBatch(self._scheduler, mirror.routes, memberships, quotas), is_exact

        if not (due or grouped or projects):
            return SelectionBatch(self._scheduler, mirror.routes, {}, {}), False
        began = monotonic()
        begun = self._ledger.read(read)
        if due:
            pause = min(1.0, max(_LOOK_SECONDS, (monotonic() - began) * _LOOK_RATIO))
            self._look_at = monotonic() + pause
        return begun


def _choose(wish: Wish, round: SelectionBatch) -> Selection | No:
    return move_planner.choose(wish, round) if wish.movers else round.choose(wish)
