"""The `reserver` program: its entry point, and its quiet ways out."""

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
        # Imported here, so that Ctrl-C is quiet during start-up too.
        from reserver.cmd.app import Reserver

        try:
            status = Reserver().run(list(sys.argv[1:] if argv is None else argv))
        except SystemExit as stop:  # argparse's way out, after help or a mistake
            status = int(stop.code or 0)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        # Python flushes once more at exit, and would report the same failure at length.
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _PIPE_CLOSED
        print(f"reserver: cannot write the result: {error.strerror}", file=sys.stderr)
        return 1
    return status
