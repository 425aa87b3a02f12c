"""Runs flows on taskflow's serial engine, which is compiled once and used again and again.

taskflow still decides what runs, what is retried and what is reverted. What is replaced here is
work that it would repeat for every run. That reaches into the engine, so `setup.cfg` pins its
version, and the flows' tests also run on `StockEngines`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from taskflow import engines, flow
from taskflow.engines.action_engine import compiler, deciders, executor
from taskflow.engines.action_engine.engine import SerialActionEngine
from taskflow.types.failure import Failure

from flows.exceptions import GivenUp, Suspended
from flows.storage import MemoryStorage


class Engines:
    """A pool of engines for one flow, which must have no deciders."""

    def __init__(self, build: Callable[[], flow.Flow]) -> None:
        self._build = build
        self._idle: list[_ReusedEngine] = []
        # Tasks keep no state, so every engine can share the graph, and the paths through it.
        self._flow = build()
        self._compiler = compiler.PatternCompiler(self._flow)
        self._paths: dict[object, list[Any]] = {}

    def run(self, store: dict[str, Any]) -> None:
        """Run until the flow succeeds, is reverted or is suspended. Tasks take their arguments,
        by name, from the store.
        """
        with contextlib.suppress(GivenUp, Suspended):
            self._run(store)

    def _run(self, store: dict[str, Any]) -> None:
        idle = self._idle
        engine = idle.pop() if idle else _ReusedEngine(self._flow, self._compiler, self._paths)
        engine.storage.begin(store)
        try:
            for _ in engine.run_iter():
                pass
        finally:
            engine.forget()
            idle.append(engine)


class StockEngines(Engines):
    """A new, unchanged engine for each run: the reference for the one above."""

    def _run(self, store: dict[str, Any]) -> None:
        engine = engines.load(self._build(), engine="serial")
        engine.storage.inject(store, transient=True)
        engine.run()


class _ReusedEngine(SerialActionEngine):
    def __init__(self, flow: flow.Flow, shared: Any, paths: dict[object, list[Any]]) -> None:
        self._memory_storage, self._paths = MemoryStorage(flow.name), paths
        super().__init__(flow, None, None, {"gather_statistics": False})
        self._compiler = shared
        self._task_executor = self._retry_executor = _Inline()
        super().compile()
        super().prepare()
        super().validate()
        self._runtime.task_action.change_state = self._change_task_state
        self._runtime.is_success = self._memory_storage.all_succeeded
        self._runtime.completer.resume = set  # a run begins with no atom half done
        selector, builder = self._runtime.selector, self._runtime.builder
        self._search, selector.iter_next_atoms = selector.iter_next_atoms, self._next_atoms
        builder._waiter = lambda futures, timeout: (futures, set())  # an inline call is done
        built = builder.build({}, gather_statistics=False)
        self._machine_memory, builder.build = built[1], lambda *args, **options: built

    @property
    def storage(self) -> MemoryStorage:
        return self._memory_storage

    def validate(self) -> None:
        """Done once, above: every run has the same atoms and arguments."""

    compile = prepare = validate

    def forget(self) -> None:
        self._memory_storage.begin({})
        self._machine_memory.__init__()

    def _change_task_state(
        self, task: Any, state: str, progress: object = None, result: Any = None
    ) -> None:
        """Nobody listens to the engine, so there is nobody to tell."""
        self._memory_storage.save(task.name, result, state)

    def _next_atoms(self, atom: Any = None) -> Iterator[Any]:
        """taskflow's own answer, remembered: finding it walks the graph once for each atom."""
        key = (atom, self._memory_storage.position())
        if (path := self._paths.get(key)) is None:
            path = self._paths[key] = [(each, _ALWAYS) for each, _ in self._search(atom)]
        return iter(path)


_ALWAYS = deciders.NoOpDecider()


class _Done:
    """As much of a future as the engine uses."""

    __slots__ = ("_outcome", "atom")

    def __init__(self, atom: Any, kind: str, call: Callable[..., Any], arguments: Any) -> None:
        self.atom = atom
        try:
            self._outcome = kind, call(**arguments)
        except Exception:
            self._outcome = kind, Failure()

    def result(self) -> tuple[str, Any]:
        return self._outcome


class _Inline:
    """Calls each atom at once, as the serial executors do, without their locks and statistics."""

    def start(self) -> None:
        pass

    stop = start

    def execute_task(self, task: Any, _: str, arguments: Any, **progress: Any) -> _Done:
        return _Done(task, executor.EXECUTED, task.execute, arguments)

    def revert_task(
        self, task: Any, _: str, arguments: Any, result: Any, failures: Any, **progress: Any
    ) -> _Done:
        arguments = arguments | {"result": result, "flow_failures": failures}
        return _Done(task, executor.REVERTED, task.revert, arguments)

    def execute_retry(self, retry: Any, arguments: Any) -> _Done:
        return _Done(retry, executor.EXECUTED, retry.execute, arguments)

    def revert_retry(self, retry: Any, arguments: Any) -> _Done:
        return _Done(retry, executor.REVERTED, retry.revert, arguments)
