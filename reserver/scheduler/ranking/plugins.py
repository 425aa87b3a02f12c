"""Loads filters and weighers from other packages, and checks what they answer."""

from collections.abc import Callable
from typing import Any, Literal, NoReturn

import numpy as np

from reserver.errors import BadInput
from reserver.scheduler.candidates import Candidates
from reserver.scheduler.state.request_shape import RequestShape
from reserver.scheduler.state.snapshot import Column, Snapshot


class Plugin:
    def __init__(self, setting: Literal["filters", "weighers"], name: str) -> None:
        self.name = name
        self._setting = setting
        self._function = self._load(f"reserver.scheduler.{setting}")

    def passes(self, snapshot: Snapshot, shape: RequestShape, rows: Column) -> Column:
        answer = self._call(Candidates(snapshot, shape, rows))
        if answer.dtype.kind != "b":
            self._fail(f"must return booleans, not {answer.dtype.name}")
        return answer

    def weigh(self, hosts: Candidates) -> Column:
        answer = self._call(hosts)
        if answer.dtype.kind not in "biuf":
            self._fail(f"must return numbers, not {answer.dtype.name}")
        # NaN fails both comparisons.
        good = (answer >= 0) & (answer <= 1)
        if not good.all():
            at = good.argmin()
            self._fail(f"must return numbers from 0 to 1, not {answer[at]} for {hosts.name[at]}")
        return answer.astype(np.float64)

    def _call(self, hosts: Candidates) -> Column:
        try:
            answer = np.asarray(self._function(hosts))
        except Exception as error:
            self._fail("failed", error)
        if answer.shape != (len(hosts),):
            self._fail(
                f"must return one value for each host: shape ({len(hosts)},), not {answer.shape}"
            )
        return answer

    def _load(self, namespace: str) -> Callable[[Candidates], Any]:
        # Imported late: a command with no plug-ins should not pay for it.
        from stevedore.named import NamedExtensionManager

        try:
            found: list[Any] = list(
                NamedExtensionManager(
                    namespace,
                    [self.name],
                    on_load_failure_callback=lambda _, __, error: self._fail("did not load", error),
                    on_missing_entrypoints_callback=lambda _: self._fail(
                        f"is not built in, and no installed package has it in {namespace}"
                    ),
                )
            )
        except AssertionError as error:
            # stevedore does not pass this error to the callback.
            self._fail("did not load", error)
        if len(found) > 1:
            targets = " and ".join(sorted(each.entry_point_target for each in found))
            self._fail(f"names several plug-ins: {targets}")
        function: Callable[[Candidates], Any] = found[0].plugin
        if isinstance(function, type) or not callable(function):
            self._fail(f"must be a function, and {found[0].entry_point_target} is not")
        return function

    def _fail(self, what: str, cause: BaseException | None = None) -> NoReturn:
        if cause is not None:
            what += f": {type(cause).__name__}: {' '.join(str(cause).split())}"
        raise BadInput(f"[scheduler] {self._setting}: {self.name!r} {what}") from cause
