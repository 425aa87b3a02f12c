"""Running a call that may hang or be unavailable, so that its caller can stop waiting for it."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import tenacity

from reserver.errors import Unavailable

LOG = logging.getLogger(__name__)

T = TypeVar("T")


def in_background(work: Callable[..., T], *arguments: object) -> Future[T]:
    """This uses a daemon thread, because an executor's thread would keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def keep_trying(work: Callable[[], object], stop: threading.Event) -> bool:
    """Retry while something is unavailable. Return False if told to stop before it works."""
    # The cache logs a problem only when it differs from the last one.
    warn = functools.lru_cache(1)(functools.partial(LOG.warning, "%s; waiting for it"))
    for attempt in tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        wait=tenacity.wait_exponential(0.15, max=2, exp_base=1.5),
        sleep=tenacity.sleep_using_event(stop),
        before_sleep=lambda state: warn(str(state.outcome and state.outcome.exception())),
    ):
        if stop.is_set():
            return False
        with attempt:
            work()
    return True
