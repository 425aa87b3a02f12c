"""What every command shares: its options, its client, and how it reports results and errors."""

from __future__ import annotations

import argparse
import contextlib
import functools
import re
import sys
import threading
import traceback
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from cliff import command

from reserver.cmd.output import formats
from reserver.cmd.output.terminal import Screen, safe
from reserver.errors import BadInput, NotFound, ReserverError

if TYPE_CHECKING:
    from reserver.client import Client
    from reserver.conf import Settings
    from reserver.model.messages.results import View

Args = argparse.Namespace

DONE = 0
NO = 3

# Beyond this many instances, listing them all is quicker than asking for each.
_FEW = 100

_PASSWORD = re.compile(r"(://[^:/@\s]*:)\S*@")


def note(text: str) -> None:
    """One line for the person, beside the result."""
    print(safe(text), file=sys.stderr)


def complain(text: str) -> None:
    note(f"reserver: {text}")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break with the next new flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        complain(f"{message}; see {self.prog} --help")
        raise SystemExit(BadInput.exit_code)


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-file",
        action="append",
        default=[],
        metavar="FILE",
        help="read the settings from FILE; repeat it, and later files win",
    )
    parser.add_argument("--debug", action="store_true", help="show logs and tracebacks")


class Command(command.Command):
    """A command. Its docstring is its help, and the first line is its summary.

    Write `take_action`, and `add_arguments` if it has any. One that prints a result names its
    `view`, writes `describe`, and calls `emit`. Then add it to `app.COMMANDS`.
    """

    view: type[View] | None = None
    formats: Sequence[str] = ("table", "json", "yaml", "csv", "value")  # the first is the default

    def __init__(self, app: Any, app_args: Args) -> None:
        # Given a name, cliff would scan the installed packages for hooks.
        super().__init__(app, app_args)
        self._options = app_args
        self._open = contextlib.ExitStack()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Add the command's own arguments."""

    def describe(self, screen: Screen, result: Any) -> None:
        """Lay the result out for a person."""

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = Parser(
            prog=prog_name,
            description=self.get_description(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_arguments(parser)
        formats.add_options(parser, self.formats, self.view.__struct_fields__ if self.view else ())
        add_common_options(parser)  # for the help: the application has already taken them
        return parser

    def run(self, parsed_args: Args) -> int:
        self.args = parsed_args
        try:
            with self._open:
                return self.take_action(parsed_args) or DONE
        except BrokenPipeError:
            raise
        except Exception as error:
            if self._options.debug:
                print(_PASSWORD.sub(r"\1***@", traceback.format_exc()), end="", file=sys.stderr)
            if isinstance(error, ReserverError):
                complain(str(error))
                return error.exit_code
            problem = _PASSWORD.sub(r"\1***@", str(error)).partition("\n")[0]
            complain(f"{type(error).__name__}: {problem} (--debug shows where)")
            return 1

    @functools.cached_property
    def settings(self) -> Settings:
        from reserver import conf

        return conf.load(*self._options.config_file)

    @functools.cached_property
    def client(self) -> Client:
        from reserver.client import Client

        return self._open.enter_context(Client.from_config(*self._options.config_file))

    def emit(self, result: Any) -> None:
        """Print a view, or a list of views, in the format asked for."""
        columns = getattr(self.args, "column", None)
        if self.args.format == "table" and not columns:
            screen = Screen(sys.stdout)
            self.describe(screen, result)
            text = screen.text()
        else:
            fields = self.view.__struct_fields__ if self.view else ()
            text = formats.render(result, self.args.format, columns, fields)
        sys.stdout.write(text)
        if sys.stderr.isatty():
            sys.stdout.flush()  # so that a note comes after the result

    def emit_each(self, results: Sequence[View]) -> None:
        """One object for one ID, and an array for several."""
        self.emit(results[0] if len(results) == 1 else list(results))

    def instance_names(self, ids: Collection[str]) -> dict[str, str]:
        """The names that can be found. A result is worth printing without them."""
        names: dict[str, str] = {}
        with contextlib.suppress(ReserverError):
            if len(ids) > _FEW:
                names = {each.id: each.name for each in self.client.instance_list()}
            for id in [each for each in ids if each not in names][:_FEW]:
                with contextlib.suppress(NotFound):
                    names[id] = self.client.instance_show(id).name
        return names

    def note_if_slow(self, what: str, seconds: float = 10) -> None:
        """Say what the command waits for, if it is still waiting by then."""
        text = f"Still waiting for {what}. Ctrl-C stops only the waiting; see reserver list."
        timer = threading.Timer(seconds, note, [text])
        timer.daemon = True
        self._open.callback(timer.cancel)
        timer.start()

    def note_if_simulated(self) -> None:
        """Call it last, so that an error stays the only line."""
        from reserver.compute.driver import hypervisor_name

        if not self.settings.transport_url and not hypervisor_name(self.settings):
            note("Guests are simulated. For real ones, set [compute] driver = libvirt.")
