"""Chooses among the moves' options with an integer program.

It makes as many of the wanted moves as possible, then as few of the others, then those that cost
least. It first disregards order. Only if those moves cannot be ordered does it plan in rounds,
where what a move frees counts from the next round.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from reserver.scheduler.planning.order import Room, in_order
from reserver.scheduler.planning.problem import Job, Move, Option, Step
from reserver.scheduler.planning.program import Program, Work

MOST_OPTIONS = 20_000  # in one program, over all its rounds
_MOST_NODES, _NODES_FOR_COST = 5000, 20

_Term = tuple[int, int, int]  # the round from which it counts, a variable and its coefficient


class Problem(NamedTuple):
    jobs: Sequence[Job]
    options: Mapping[Move, Sequence[Option]]
    wanted: Collection[Move]  # The others are moved only to make room.
    room: Room


class Answer(NamedTuple):
    steps: list[Step]  # in order; none if no plan with enough moves was found
    is_proved: bool  # that no plan is better


class _Choice(NamedTuple):
    """How many of some like moves take their option of one number, in one round."""

    variable: int
    moves: Job
    number: int
    round: int
    shares: list[dict[Hashable, int]]  # for each of the option's shares, its variables by limit


def search(problem: Problem, least: int, work: Work) -> Answer:
    """Look for a plan that makes at least this many of the wanted moves."""

    def score(steps: list[Step]) -> tuple[int, int]:
        moves = [move in problem.wanted for step in steps for move in step.moves]
        return sum(moves), sum(moves) - len(moves)

    unordered = _Model(problem, None, work).solve(least)
    if (steps := in_order(unordered.steps, problem.room)) is not None:
        return unordered._replace(steps=steps)
    size, best, rounds = sum(map(len, problem.options.values())), list[Step](), 1
    enough = sum(map(bool, problem.options.values()))
    while rounds < enough and size * (rounds := min(2 * rounds, enough)) <= MOST_OPTIONS:
        found = _Model(problem, rounds, work).solve(least)
        best = max(best, found.steps, key=score)
        if score(best) >= score(unordered.steps):
            return Answer(best, unordered.is_proved)
        if rounds == enough:
            return Answer(best, found.is_proved)
    return Answer(best, False)


class _Model:
    def __init__(self, problem: Problem, rounds: int | None, work: Work) -> None:
        """Without `rounds`, all that the moves free counts at once."""
        self._problem, self._program = problem, Program(work)
        self._rounds, self._delay = range(rounds or 1), bool(rounds)
        self._choices = {moves: list(self._add_choices(moves)) for moves in _alike(problem)}
        for job in problem.jobs:
            self._bind_together(job)
        self._add_limits()

    def solve(self, least: int) -> Answer:
        program, wanted = self._program, self._problem.wanted
        choices = [each for own in self._choices.values() for each in own]
        made = {each.variable: 1 for each in choices if each.moves[0] in wanted}
        others = {each.variable: 1 for each in choices if each.moves[0] not in wanted}
        program.require(made, least=least)
        is_proved = program.minimize(dict.fromkeys(made, -1), _MOST_NODES)
        if program.values is None:
            return Answer([], is_proved)
        if program.total(others):
            program.minimize(others, _MOST_NODES)
        program.require(others, most=program.total(others))
        if program.total(costs := {each.variable: self._option(each).cost for each in choices}):
            program.minimize(costs, _NODES_FOR_COST)
        return Answer(self._steps(program.values), is_proved)

    def _option(self, choice: _Choice) -> Option:
        return self._problem.options[choice.moves[0]][choice.number]

    def _add_choices(self, moves: Job) -> Iterator[_Choice]:
        program, variables = self._program, []
        for number, option in enumerate(self._problem.options[moves[0]]):
            for round in self._rounds:
                variables.append(chosen := program.variable(len(moves)))
                shares = []
                for amount, limits in option.shares:
                    shares.append({each: program.variable(amount * len(moves)) for each in limits})
                    program.require(dict.fromkeys(shares[-1].values(), 1) | {chosen: -amount}, 0, 0)
                yield _Choice(chosen, moves, number, round, shares)
        program.require(dict.fromkeys(variables, 1), most=len(moves))

    def _bind_together(self, job: Job) -> None:
        going: defaultdict[Hashable, dict[Move, dict[int, int]]] = defaultdict(dict)
        for move in job if len(job) > 1 else ():
            for choice in self._choices.get((move,), ()):
                if (domain := self._option(choice).domain) is not None:
                    going[domain, choice.round].setdefault(move, {})[choice.variable] = 1
        for by_move in going.values():
            all_go = self._program.variable(1)
            for move in job:
                self._program.require(by_move.get(move, {}) | {all_go: -1}, 0, 0)

    def _add_limits(self) -> None:
        taking: defaultdict[Hashable, list[_Term]] = defaultdict(list)
        freeing: defaultdict[Hashable, list[_Term]] = defaultdict(list)
        for choice in (each for own in self._choices.values() for each in own):
            for limit, amount in self._option(choice).takes.items():
                taking[limit].append((choice.round, choice.variable, amount))
            for limit, variable in (each for share in choice.shares for each in share.items()):
                taking[limit].append((choice.round, variable, 1))
            for limit, amount in self._option(choice).frees.items():
                freeing[limit].append((choice.round + self._delay, choice.variable, -amount))
        program = self._program
        for limit, taken in taking.items():
            room = self._problem.room(limit)
            for round in self._rounds:
                terms = Counter[int]()
                for since, variable, amount in taken + freeing[limit]:
                    if since <= round:
                        terms[variable] += amount
                if room < 0:  # An exceeded limit binds only in a round that takes from it.
                    arriving = {each: 1 for since, each, _ in taken if since == round}
                    binds = program.variable(1)
                    most = sum(program.uppers[each] for each in arriving)
                    program.require(arriving | {binds: -most}, most=0)
                    terms[binds] = -room
                program.require({k: n for k, n in terms.items() if n}, most=max(room, 0))
            if not self._delay and freeing[limit]:
                self._add_cuts(max(room, 0), taken, freeing[limit])

    def _add_cuts(self, room: int, taken: list[_Term], freed: list[_Term]) -> None:
        """Implied by the limit, but without them half a move may fit where a whole one does not."""
        by_amount = defaultdict(list)
        for _, variable, amount in taken:
            by_amount[amount].append(variable)
        for amount in (each for each in by_amount if each > room):
            terms = Counter(dict.fromkeys(by_amount[amount], amount - room))
            for _, variable, coefficient in freed:
                terms[variable] += coefficient
            self._program.require({k: n for k, n in terms.items() if n}, most=0)

    def _steps(self, values: list[int]) -> list[Step]:
        job_of = {move: job for job in self._problem.jobs for move in job}
        found: defaultdict[tuple[int, Job], list[tuple[Move, Option]]] = defaultdict(list)
        for moves, choices in self._choices.items():
            chosen = (each for each in choices for _ in range(values[each.variable]))
            for move, choice in zip(moves, chosen, strict=False):
                option = _divided(self._problem.options[move][choice.number], choice, values)
                step = (move,) if option.domain is None else job_of[move]
                found[choice.round, step].append((move, option))
        by_round = sorted(found, key=lambda key: key[0])
        return [Step(*map(tuple, zip(*found[key], strict=True))) for key in by_round]


def _alike(problem: Problem) -> list[Job]:
    """Moves with the same options share variables, or the solver would try each permutation."""
    options = [each for own in problem.options.values() for each in own]
    taken = {limit for each in options for limit in each.takes}
    taken |= {limit for each in options for share in each.shares for limit in share.limits}
    kinds: defaultdict[Hashable, list[Move]] = defaultdict(list)
    for job in problem.jobs:
        for move in filter(problem.options.get, job):
            kind = tuple(
                (*o.takes.items(), o.shares, o.cost, *(f for f in o.frees.items() if f[0] in taken))
                for o in problem.options[move]
            )
            kinds[(move in problem.wanted, kind) if len(job) == 1 else move].append(move)
    return list(map(tuple, kinds.values()))


def _divided(option: Option, choice: _Choice, values: list[int]) -> Option:
    """Take one move's part of the shares out of `values`."""
    takes = Counter(option.takes)
    for (left, _), variables in zip(option.shares, choice.shares, strict=True):
        for limit, variable in variables.items():
            if amount := min(left, values[variable]):
                takes[limit] += amount
                values[variable] -= amount
                left -= amount
    return option._replace(takes=dict(takes), shares=())
