"""What every command shares: its options, its client, and how it reports results and errors."""

from __future__ import annotations

import argparse
import contextlib
import functools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from cliff import command

from reserver.cmd.output import formats
from reserver.cmd.output.terminal import TextOutput, escape
from reserver.errors import BadInput, NotFound, ReserverError
from reserver.model.text import list_names

if TYPE_CHECKING:
    from reserver.client import Client
    from reserver.conf import Settings
    from reserver.model.messages.results import Reservation, View

Args = argparse.Namespace
T = TypeVar("T")

EXIT_OK = 0
EXIT_NO = 3  # the command worked, but its answer is no: for example, there is no room

# For more instances than this, listing them all is quicker than looking up each one.
_MAX_LOOKUPS = 100

_PASSWORD = re.compile(r"(://[^:/@\s]*:)\S*@")


def print_note(text: str) -> None:
    """Print a line on standard error, where it does not mix with the result."""
    print(escape(text), file=sys.stderr)


def print_error(text: str) -> None:
    print_note(f"reserver: {text}")


def in_turn(call: Callable[[str], T], ids: Sequence[str]) -> list[T]:
    """Make a call for each id. A failure after the first is never one that changed nothing."""
    results: list[T] = []
    for id in ids:
        try:
            results.append(call(id))
        except ReserverError as error:
            if not results:
                raise
            done = f"{len(results):,} of {len(ids):,}: {list_names(ids[: len(results)])}"
            raise ReserverError(f"{error}; the command stopped at {id}, after {done}") from error
    return results


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Abbreviations are off, because a flag added later could make one ambiguous.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        print_error(f"{message}; see {self.prog} --help")
        raise SystemExit(BadInput.exit_code)


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-file",
        action="append",
        default=[],
        metavar="FILE",
        help="read the settings from FILE; if repeated, later files override earlier ones",
    )
    parser.add_argument("--debug", action="store_true", help="show logs and tracebacks")


class Command(command.Command):
    """The base of all commands. A command's docstring is its help, and starts with a summary.

    To add a command, write `take_action` and `add_arguments`, and list it in `app.COMMANDS`. If it
    prints a result, set `view` to the result's type, write `describe`, and call `emit`.
    """

    view: type[View] | None = None
    formats: Sequence[str] = ("table", "json", "yaml", "csv", "value")  # the first is the default

    def __init__(self, app: Any, app_args: Args) -> None:
        # The command's name is not passed on, or cliff would scan every package for hooks.
        super().__init__(app, app_args)
        self._options = app_args
        self._exit_stack = contextlib.ExitStack()
        self._warned: set[str] = set()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Add the command's own arguments."""

    def describe(self, out: TextOutput, result: Any) -> None:
        """Write the result as text for a person. This is the `table` format."""

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = Parser(
            prog=prog_name,
            description=self.get_description(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.add_arguments(parser)
        formats.add_options(parser, self.formats, self.view.__struct_fields__ if self.view else ())
        add_common_options(parser)  # only for --help, since the application has parsed them
        return parser

    def run(self, parsed_args: Args) -> int:
        self.args = parsed_args
        try:
            with self._exit_stack:
                return self.take_action(parsed_args) or EXIT_OK
        except BrokenPipeError:
            raise
        except Exception as error:
            if self._options.debug:
                print(_PASSWORD.sub(r"\1***@", traceback.format_exc()), end="", file=sys.stderr)
            if isinstance(error, ReserverError):
                print_error(str(error))
                return error.exit_code
            problem = _PASSWORD.sub(r"\1***@", str(error)).partition("\n")[0]
            print_error(f"{type(error).__name__}: {problem} (--debug shows where)")
            return 1

    @functools.cached_property
    def settings(self) -> Settings:
        from reserver import conf

        return conf.load(*self._options.config_file)

    @functools.cached_property
    def client(self) -> Client:
        from reserver.client import Client

        return self._exit_stack.enter_context(Client.from_config(*self._options.config_file))

    def emit(self, result: Any, *, if_empty: str = "", unwrap: bool = False) -> None:
        """Print a result or a list of results in the chosen format.

        `if_empty` is the note to print after an empty list. With `unwrap`, JSON and YAML print a
        list of one result as a single object.
        """
        columns = getattr(self.args, "column", None)
        if self.args.format == "table" and not columns:
            out = TextOutput(sys.stdout)
            self.describe(out, result)
            text = out.text()
        else:
            fields = self.view.__struct_fields__ if self.view else ()
            value = result[0] if unwrap and len(result) == 1 else result
            text = formats.render(value, self.args.format, columns, fields)
        sys.stdout.write(text)
        if sys.stderr.isatty():
            sys.stdout.flush()  # so that a note comes after the result
        if if_empty and not result:
            print_note(if_empty)

    def warn(self, reservations: Iterable[Reservation]) -> None:
        """Print each of their warnings, unless this command already has."""
        for warning in (warning for each in reservations for warning in each.warnings):
            if warning not in self._warned:
                self._warned.add(warning)
                print_note(f"Warning: {warning}.")

    def look_up(self, ids: Iterable[str]) -> list[Reservation]:
        """Find them all before any is changed, so that nothing changes if one is mistyped."""
        found = [self.client.show(each, project=self.args.project, strict=True) for each in ids]
        self.warn(found)
        return found

    def unknown_host(self, name: str | None) -> str | None:
        """A note for a filter that matched nothing, if that is because there is no such host."""
        try:
            if name is not None:
                self.client.host_show(name)
        except NotFound as error:
            return f"Nothing matches, and {error}"
        except ReserverError:
            pass  # a failed look-up must not hide the command's result
        return None

    def instance_names(self, ids: Collection[str]) -> dict[str, str]:
        """Map ids to names where possible. A failed look-up must not hide the command's result."""
        names: dict[str, str] = {}
        with contextlib.suppress(ReserverError):
            if len(ids) > _MAX_LOOKUPS:
                names = {each.id: each.name for each in self.client.instance_list()}
            for id in [each for each in ids if each not in names][:_MAX_LOOKUPS]:
                with contextlib.suppress(NotFound):
                    names[id] = self.client.instance_show(id).name
        return names

    def note_if_slow(self, what: str) -> None:
        """Say what the command is waiting for, if it has not finished after ten seconds."""
        text = f"Still waiting for {what}. Ctrl-C will not cancel the work; see reserver list."
        timer = threading.Timer(10, print_note, [text])
        timer.daemon = True
        self._exit_stack.callback(timer.cancel)
        timer.start()

    def note_if_simulated(self) -> None:
        """Call this last, so that a command that fails prints only its error."""
        from reserver.compute.driver import hypervisor_name

        if not self.settings.transport_url and not hypervisor_name(self.settings):
            print_note("Guests are simulated. For real ones, set [compute] driver = libvirt.")
