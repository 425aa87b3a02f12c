"""The operations that need running flows. Any thread may call the methods marked `on_loop`."""

from reserver.worker.execution.runner import Runner
from reserver.worker.operations.instances import Instances
from reserver.worker.operations.moves import Moves
from reserver.worker.operations.reservations import Reservations
from reserver.worker.operations.waiter import Waiter
from reserver.worker.scheduling.explain import Explainer


class Operations:
    def __init__(self, runner: Runner) -> None:
        self.settle, self.ping = runner.settle, runner.ping
        self.waiter = Waiter(runner)
        self.reservations = Reservations(runner, self.waiter)
        self.instances = Instances(runner, self.reservations, self.waiter)
        self.moves = Moves(runner)
        self.explainer = Explainer(runner.selector, runner.loop)
