"""The entry point of `reserver`. Ctrl-C and a closed pipe end it without a traceback."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence

_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # This slow import is inside the try, so that Ctrl-C during start-up is caught too.
        from reserver.cmd.app import Reserver

        try:
            status = Reserver().run(list(sys.argv[1:] if argv is None else argv))
        except SystemExit as stop:  # argparse exits after --help or a bad argument
            status = int(stop.code or 0)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        # Python flushes the output again at exit, and would report the same failure twice.
        with contextlib.suppress(OSError), open(os.devnull, "w") as devnull:
            os.dup2(devnull.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _PIPE_CLOSED
        print(f"reserver: cannot write the result: {error.strerror}", file=sys.stderr)
        return 1
    return status
