"""The operations that need running flows. Any thread may call the methods marked `on_loop`."""

from typing import NamedTuple

from reserver.model.specs.request import Request
from reserver.model.storage.records import ReservationRecord
from reserver.worker.execution.runner import Runner
from reserver.worker.operations.instances import Instances
from reserver.worker.operations.moves import Moves
from reserver.worker.operations.reservations import Reservations
from reserver.worker.operations.time.booking_reviews import BookingReviews
from reserver.worker.operations.time.bookings import Bookings
from reserver.worker.operations.time.lifetimes import Lifetimes
from reserver.worker.operations.time.maintenance import Maintenance
from reserver.worker.operations.time.new_bookings import NewBookings
from reserver.worker.operations.waiter import Waiter
from reserver.worker.scheduling.explain import Explainer

_SMALL_GANG = 20


class Operations:
    def __init__(self, runner: Runner) -> None:
        self.settle, self.ping = runner.settle, runner.ping
        self.waiter = Waiter(runner)
        self.reservations = Reservations(runner, self.waiter)
        self.instances = Instances(runner, self.reservations, self.waiter)
        self.moves = Moves(runner)
        self.lifetimes = Lifetimes(runner, self.reservations)
        reviews = BookingReviews(runner)
        self.new_bookings, self.bookings = NewBookings(runner, reviews), Bookings(runner, reviews)
        self.maintenance = Maintenance(runner, reviews, self.moves)
        self.explainer = Explainer(runner.selector, runner.loop)


class Loops(NamedTuple):
    """Each has a thread and a host cache. To each other they are as two workers are."""

    quick: Operations  # for the calls about one boot, or about a small gang
    bulk: Operations  # for batches, large gangs, moves, counting, the queue and cleanup

    def for_count(self, instances: int) -> Operations:
        return self.bulk if instances > _SMALL_GANG else self.quick

    def for_request(self, request: Request) -> Operations:
        return self.bulk if request.queue_for else self.for_count(request.count)

    def for_reservation(self, reservation: ReservationRecord) -> Operations:
        return self.for_request(reservation.request) if reservation.kind == "boot" else self.bulk
