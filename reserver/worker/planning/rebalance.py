"""Plans the moves that tidy the fleet: to empty hosts, to even their loads, or to make room."""

from collections.abc import Callable, Mapping

from reserver.model.query import MovingInstance, PlacementQuery, Rejection
from reserver.model.specs.request import Request
from reserver.scheduler.planning.planner import plan
from reserver.scheduler.planning.problem import Step
from reserver.scheduler.planning.program import Work
from reserver.worker.planning import consolidate, spread
from reserver.worker.planning.fleet import BatchFleet
from reserver.worker.planning.movable import Movable
from reserver.worker.planning.plans import Plan, jobs_of
from reserver.worker.planning.shuffle import Shuffle
from reserver.worker.scheduling.selection_batch import SelectionBatch

NewBatch = Callable[[str, Mapping[str, float]], SelectionBatch]  # given a strategy and weighers


def to_consolidate(new_batch: NewBatch, movable: Movable, most_moves: int) -> Plan:
    fleet = BatchFleet(new_batch("pack", {"idle": 0}))
    return _plan(fleet, consolidate.steps(fleet, movable, most_moves))


def to_spread(new_batch: NewBatch, movable: Movable, most_moves: int) -> Plan:
    fleet = BatchFleet(new_batch("spread", spread.WEIGHERS))
    return _plan(fleet, spread.steps(fleet, movable, most_moves))


def to_make_room(batch: SelectionBatch, movable: Movable, most_moves: int, spec: Request) -> Plan:
    """The request's instances count as moves from nowhere. Nothing moves unless all then fit."""
    batch.read_groups([spec])
    query, name = PlacementQuery.for_boot(spec), spec.name or spec.key or "request"
    if isinstance(refusal := batch.restrict(query), Rejection):
        return Plan([], {name: refusal.reason})
    fleet, work, term = BatchFleet(batch), Work(), batch.term(query)
    new = [
        MovingInstance(str(n), query.request, "", {}, None, term=term) for n in range(spec.least)
    ]
    planner = plan(fleet, fleet.add(new, Request(host=spec.host), {}), work)
    Shuffle(fleet, movable, {}, work).improve(planner)
    steps = [each for each in planner.steps if fleet.instance(each.moves[0]).host]
    needed = sum(len(each.moves) for each in steps)
    if not planner.left and needed <= most_moves:
        planner.undo()
        planner.follow(steps)
        return _plan(fleet, planner.steps)
    if not planner.left:
        why = f"The best plan found takes {needed} moves, and --max-moves is {most_moves}."
    elif planner.is_best:
        why = "No moves would make room for it."
    else:
        why = "Some moves may make room for it, but the search found none within its limits."
    planner.undo()
    found = batch.select(query)
    return Plan([], {name: f"{found.reason} {why}" if isinstance(found, Rejection) else why})


def _plan(fleet: BatchFleet, steps: list[Step]) -> Plan:
    return Plan([each._replace(is_shuffle=False) for each in jobs_of(fleet, steps, ())], {})
