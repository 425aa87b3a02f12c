"""Plans the moves that a caller has asked for, and gives a plan in the form that is stored."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from reserver.model.query import MovingInstance
from reserver.model.specs.request import Request
from reserver.model.storage.records import MovePlan
from reserver.scheduler.planning import order
from reserver.scheduler.planning.planner import Planner, plan
from reserver.scheduler.planning.problem import Step
from reserver.scheduler.planning.program import Work
from reserver.worker.planning.fleet import BatchFleet
from reserver.worker.planning.movable import Movable
from reserver.worker.planning.shuffle import Shuffle
from reserver.worker.scheduling.selection_batch import SelectionBatch

_NONE_EXISTS = "No plan moves more instances."
_NONE_FOUND = "A plan that moves more may exist, but the search found none within its limits."
_SHUFFLE_HINT = "With --shuffle, other instances would move to make room for it."
_GROUP_HINT = "With --ignore-group it would move, against the policy of its group."


class Ask(NamedTuple):
    """What a caller wants of the moves of some instances."""

    within: Request
    leaving: list[str]  # the hosts that are being evacuated
    shuffle: bool = False
    ignore_group: bool = False


class PlannedJob(NamedTuple):
    """The moves of one reservation."""

    plans: dict[str, MovePlan]  # by instance id
    after: Sequence[int]  # the positions of the jobs that must end first
    is_shuffle: bool


class Plan(NamedTuple):
    jobs: list[PlannedJob]
    failed: dict[str, str]  # reasons by instance id


def for_instances(
    instances: Sequence[MovingInstance], ask: Ask, movable: Movable, batch: SelectionBatch
) -> Plan:
    fleet, work = BatchFleet(batch), Work()
    exclude = dict.fromkeys(ask.leaving, "is being evacuated")
    shuffle = Shuffle(fleet, movable, exclude, work)
    planner = plan(fleet, fleet.add(instances, ask.within, exclude), work)
    if ask.shuffle:
        shuffle.improve(planner)
    if ask.ignore_group and _ignore_groups(fleet, planner):
        (shuffle.improve if ask.shuffle else Planner.search)(planner)
    jobs = jobs_of(fleet, planner.steps, {each.id for each in instances})
    verdict = _NONE_EXISTS if planner.is_best else _NONE_FOUND
    if ask.within.host and ask.within.host not in batch.snapshot:
        verdict = ""  # The name is wrong, and no plan is to blame.
    failed: dict[str, str] = {}
    for job in planner.left_jobs:
        failed |= dict.fromkeys(job, f"{fleet.why_not(job)} {verdict}")
    failed |= {
        e.id: f"{e.host} is where it runs now" for e in instances if e.host == ask.within.host
    }
    hints = _hints(fleet, planner, shuffle, ask)
    return Plan(jobs, {id: f"{why} {hints.get(id, '')}".strip() for id, why in failed.items()})


def jobs_of(fleet: BatchFleet, steps: Sequence[Step], asked: Collection[str]) -> list[PlannedJob]:
    """Call it once the steps have ended. A move that nobody asked for goes only where planned."""
    return [
        PlannedJob(
            {m: replace(o.value, is_fixed=m not in asked) for m, o in zip(*step, strict=True)},
            after,
            is_shuffle=step.moves[0] not in asked,
        )
        for step, after in zip(steps, order.dependencies(steps, fleet.room), strict=True)
    ]


def _ignore_groups(fleet: BatchFleet, planner: Planner) -> bool:
    """Only for the moves that are left. Give whether any is left even then."""
    fleet.may_ignore_groups = True
    planner.place(list(zip(planner.left)))
    return bool(planner.left)


def _hints(fleet: BatchFleet, planner: Planner, shuffle: Shuffle, ask: Ask) -> Mapping[str, str]:
    """Which option would move each instance that is left. It spoils the planner's steps."""
    left, hints = set(planner.left), dict[str, str]()
    if not ask.shuffle:
        shuffle.work = Work(Work.options // 4, Work.seconds / 2)  # Nobody has asked for this.
        shuffle.improve(planner)
        hints |= dict.fromkeys(left.difference(planner.left), _SHUFFLE_HINT)
    if not ask.ignore_group:
        before = len(planner.steps)
        _ignore_groups(fleet, planner)
        broken = (s.moves[0] for s in planner.steps[before:] if s.options[0].value.ignores_group)
        hints |= dict.fromkeys(broken, _GROUP_HINT)
    return hints
