"""A stand-in for taskflow's Storage."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from taskflow import retry, states
from taskflow.types.failure import Failure


class _NoLock:
    _free = contextlib.nullcontext()

    def read_lock(self) -> contextlib.nullcontext[None]:
        return self._free

    write_lock = read_lock


class MemoryStorage:
    """The part of taskflow's Storage that the serial engine uses, for one run, in memory.

    What must outlive a run is in the reservation's row. The stock Storage copies and locks at
    every step, which costs several times the rest of a boot.
    """

    lock = _NoLock()

    def __init__(self, name: str) -> None:
        self.flow_name = self.flow_uuid = name
        self._atoms: list[str] = []
        self._retries: set[str] = set()
        self.begin({})

    def begin(self, store: Mapping[str, Any]) -> None:
        self._store = store
        self._flow_state = states.PENDING
        self._states = dict.fromkeys(self._atoms, states.PENDING)
        self._intentions = dict.fromkeys(self._atoms, states.EXECUTE)
        self._results: dict[str, Any] = {}
        self._tries: dict[str, list[tuple[Any, dict[str, Failure]]]] = {}
        self._failures: dict[str, Failure] = {}
        self._revert_failures: dict[str, Failure] = {}

    def position(self) -> tuple[str, ...]:
        """All that the choice of the next atom depends on."""
        return (*self._states.values(), *self._intentions.values())

    def ensure_atoms(self, atoms: Iterable[Any]) -> None:
        for atom in atoms:
            self._atoms.append(atom.name)
            if isinstance(atom, retry.Retry):
                self._retries.add(atom.name)
        self.begin({})

    def fetch_unsatisfied_args(self, name: str, mapping: Mapping[str, str], **_: Any) -> set[str]:
        return set()  # the store comes only with each run

    def fetch_mapped_args(self, mapping: Mapping[str, str], **_: Any) -> dict[str, Any]:
        return {argument: self._store[name] for argument, name in mapping.items()}

    def get_flow_state(self) -> str:
        return self._flow_state

    def change_flow_state(self, state: str) -> tuple[bool, str]:
        before = self._flow_state
        changed = states.check_flow_transition(before, state)
        if changed:
            self._flow_state = state
        return changed, before

    def get_atom_uuid(self, name: str) -> str:
        return name

    def get_atom_state(self, name: str) -> str:
        return self._states[name]

    def set_atom_state(self, name: str, state: str) -> None:
        self._states[name] = state

    def get_atom_intention(self, name: str) -> str:
        return self._intentions[name]

    def set_atom_intention(self, name: str, intention: str) -> None:
        self._intentions[name] = intention

    def get_atoms_states(self, names: Iterable[str]) -> dict[str, tuple[str, str]]:
        return {name: (self._states[name], self._intentions[name]) for name in names}

    def all_succeeded(self) -> bool:
        return all(each == states.SUCCESS for each in self._states.values())

    def get_task_progress(self, name: str) -> None:
        return None

    def set_task_progress(self, name: str, progress: float, details: Any = None) -> None:
        """The reservation's state is the only progress that anyone reads."""

    def save(self, name: str, result: Any, state: str) -> None:
        self._states[name] = state
        if state == states.REVERT_FAILURE:
            self._revert_failures[name] = result
        elif state == states.FAILURE:
            self._results[name] = self._failures[name] = result
        elif state == states.SUCCESS:
            self._results[name] = result
            self._failures.pop(name, None)
            if name in self._retries:
                self._tries.setdefault(name, []).append((result, {}))
                self._failures.clear()  # they were the last try's

    def get(self, name: str) -> Any:
        return self._results.get(name)

    def get_execute_failures(self) -> dict[str, Failure]:
        return dict(self._failures)

    get_failures = get_execute_failures

    def get_revert_failures(self) -> dict[str, Failure]:
        return dict(self._revert_failures)

    def get_retry_history(self, name: str) -> retry.History:
        return retry.History(self._tries.get(name, []), self._failures.get(name))

    def save_retry_failure(self, name: str, atom: str, failure: Failure) -> None:
        self._tries[name][-1][1].setdefault(atom, failure)

    def cleanup_retry_history(self, name: str, state: str) -> None:
        self._states[name] = state
        self._tries.pop(name, None)
