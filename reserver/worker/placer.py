"""Chooses hosts for the flows, from a snapshot that only proposes."""

from collections.abc import Iterable, Mapping

import msgspec

from reserver.conf import Settings
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import charges
from reserver.model.change import Change
from reserver.model.records import HostRecord, Route
from reserver.model.request import Request
from reserver.scheduler.ask import Ask, Placement, Refusal
from reserver.scheduler.place import Scheduler
from reserver.worker import groups
from reserver.worker.loop import Loop
from reserver.worker.mirror import Mirror

# Looking for other workers' changes takes at most a twentieth of the time.
_LOOK_RATIO, _LOOK_SECONDS = 20, 0.02


class Wish(msgspec.Struct):
    request: Request
    count: int
    least: int
    exclude: Mapping[str, str] = {}
    exact: bool = False  # choose from a snapshot that is known to be up to date


class Choice(msgspec.Struct):
    """Already charged to the snapshot. Write it with `guards` at once, and tell `stored`."""

    placements: list[Placement]
    domains: list[str | None]
    routes: dict[str, Route]
    guards: Change


class Placer:
    """Its batch runs after the writes', so each choice is stored or lost before the next."""

    def __init__(self, ledger: Ledger, loop: Loop, settings: Settings, down_ms: int | None) -> None:
        self._ledger = ledger
        self._mirror = Mirror(down_ms)
        self._scheduler = Scheduler(self._mirror.snapshot, settings.strategy)
        self._batch = loop.batch(self._choose_all)
        self._look_at = 0.0

    def choose(self, wish: Wish) -> Choice | Refusal:
        while (answer := self._batch(wish)) is None:
            pass
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stored(self, choice: Choice, stored: bool) -> None:
        (self._mirror.wrote if stored else self._mirror.doubt)(choice.routes)

    def reconsider(self, hosts: Iterable[str]) -> None:
        """Read these again before the next choice: they may be avoided now."""
        self._mirror.doubt(hosts)

    def _choose_all(self, wishes: list[Wish]) -> list[Choice | Refusal | Exception | None]:
        """None asks the wish to come again with the next batch."""
        exact, memberships = self._look(wishes)
        answers: dict[int, Choice | Refusal | Exception | None] = {}
        # Those that came again go first, while the snapshot holds nothing that is not stored.
        for index in sorted(range(len(wishes)), key=lambda i: not wishes[i].exact):
            wish = wishes[index]
            group = memberships[charges.group_id(wish.request)] if wish.request.group else None
            try:
                answer = None if group and group.changing else self._choose(wish, group)
            except Exception as error:
                answers[index] = error  # one request's fault must not fail the others
                continue
            if isinstance(answer, Choice):
                exact = False
            elif answer is not None and not exact:
                # A refusal must rest on the ledger, not on a cache or on choices that may be lost.
                wish.exact, answer = True, None
            answers[index] = answer
        return [answers[index] for index in range(len(wishes))]

    def _look(self, wishes: list[Wish]) -> tuple[bool, dict[str, groups.Membership]]:
        monotonic = self._ledger.monotonic
        exact = any(each.exact for each in wishes)
        due = exact or self._mirror.in_doubt or monotonic() >= self._look_at
        grouped = [each.request for each in wishes if each.request.group]

        def read(reader: Reader) -> tuple[bool, dict[str, groups.Membership]]:
            return due and self._mirror.refresh(reader, exact), groups.read(reader, grouped)

        if not due and not grouped:
            return False, {}
        began = monotonic()
        seen = self._ledger.read(read)
        if due:
            pause = min(1.0, max(_LOOK_SECONDS, (monotonic() - began) * _LOOK_RATIO))
            self._look_at = monotonic() + pause
        return seen

    def _choose(self, wish: Wish, group: groups.Membership | None) -> Choice | Refusal:
        request, rule = wish.request, wish.request.group
        if group and rule and (conflict := group.conflict(rule)):
            return Refusal("no-capacity", conflict)
        members = group.members if group else {}
        placed = self._scheduler.place(Ask(request, wish.count, wish.least, members, wish.exclude))
        if isinstance(placed, Refusal):
            return placed
        guards = Change()
        routes = {each.host: self._mirror.routes[each.host] for each in placed}
        for host, route in routes.items():
            guards.passage(HostRecord, host).shape = route.shape
        if not (group and rule):
            return Choice(placed, [None] * len(placed), routes, guards)
        domains = [self._mirror.snapshot.host(each.host).domain(rule.domain) for each in placed]
        group.join(request, domains, guards)
        return Choice(placed, list(domains), routes, guards)
