"""The table of commands, and the application that imports and runs the chosen one."""

import argparse
import importlib.metadata
import logging
from typing import Any

from cliff import app, commandmanager

from reserver.cmd.command import Parser, add_common_options, print_error
from reserver.model import validation

# Each value is module:class in reserver.cmd.commands. --help lists them in this order.
COMMANDS = {
    "demo": "admin:Demo",
    "boot": "reservations:Boot",
    "reserve": "reservations:Reserve",
    "explain": "explain:Explain",
    "capacity": "explain:Capacity",
    "confirm": "reservations:Confirm",
    "commit": "reservations:Commit",
    "cancel": "cancel_retry:Cancel",
    "extend": "reservations:Extend",
    "list": "reservations:List",
    "show": "reservations:Show",
    "retry": "cancel_retry:Retry",
    "top": "top:Top",
    "status": "admin:Status",
    "replay": "reservations:Replay",
    "instance list": "instances:List",
    "instance show": "instances:Show",
    "instance log": "instances:Log",
    "instance stop": "instances:Stop",
    "instance start": "instances:Start",
    "instance reboot": "instances:Reboot",
    "instance extend": "instances:Extend",
    "instance release": "instances:Release",
    "instance move": "moves:Move",
    "instance resize": "moves:Resize",
    "instance adopt": "instances:Adopt",
    "evacuate": "moves:Evacuate",
    "resilience": "planning:Resilience",
    "rebalance": "planning:Rebalance",
    "booking create": "bookings:Create",
    "booking list": "bookings:List",
    "booking show": "bookings:Show",
    "booking extend": "bookings:Extend",
    "booking cancel": "bookings:Cancel",
    "maintenance create": "maintenance:Create",
    "maintenance list": "maintenance:List",
    "maintenance cancel": "maintenance:Cancel",
    "calendar": "calendar:Show",
    "usage": "quota:Usage",
    "host list": "hosts:List",
    "host show": "hosts:Show",
    "host set": "hosts:Set",
    "host enable": "hosts:Enable",
    "host disable": "hosts:Disable",
    "host fence": "hosts:Fence",
    "host unfence": "hosts:Unfence",
    "host rename": "hosts:Rename",
    "host delete": "hosts:Delete",
    "fleet import": "fleet:ImportFleet",
    "fleet export": "fleet:ExportFleet",
    "quota set": "quota:Set",
    "quota list": "quota:List",
    "quota show": "quota:Show",
    "flavor import": "flavors:Import",
    "flavor list": "flavors:List",
    "flavor show": "flavors:Show",
    "audit": "admin:Audit",
    "db upgrade": "admin:Upgrade",
    "db restored": "admin:Restored",
    "complete": "complete:Complete",
}


class Reserver(app.App):
    """A cliff application with no interactive shell, no pager and no scan for plug-ins."""

    NAME = "reserver"

    def __init__(self) -> None:
        commands = commandmanager.CommandManager(None)
        super().__init__("Reserve, confirm and commit virtual machines.", None, commands)
        commands.commands = {
            name: importlib.metadata.EntryPoint(name, f"reserver.cmd.commands.{target}", self.NAME)
            for name, target in COMMANDS.items()
        }

    def build_option_parser(
        self, description: str | None, version: str | None, argparse_kwargs: Any = None
    ) -> argparse.ArgumentParser:
        usage = "%(prog)s [--config-file FILE] COMMAND [options]"
        parser = Parser(prog=self.NAME, usage=usage, description=description, add_help=False)
        parser.add_argument("-h", "--help", action="store_true", help="show this help")
        parser.add_argument("--version", action="store_true", help="show the version")
        add_common_options(parser)
        return parser

    def configure_logging(self) -> None:
        # The libraries log every failed attempt, but an error must be a single line.
        logging.captureWarnings(True)
        if self.options.debug:
            logging.basicConfig(level=logging.INFO)
        else:
            logging.basicConfig(handlers=[logging.NullHandler()])

    def initialize_app(self, argv: list[str]) -> None:
        self.interactive_mode = False

    def run_subcommand(self, argv: list[str]) -> int:
        if self.options.version:
            print(self.NAME, importlib.metadata.version("reserver"))
            return 0
        wants_help = self.options.help or argv[:1] in ([], ["help"])
        argv = argv[1:] if argv[:1] == ["help"] else argv
        # cliff would accept any unique prefix, and a command added later could make it ambiguous.
        if any(name.split() == argv[: name.count(" ") + 1] for name in COMMANDS):
            return super().run_subcommand([*argv, "--help"] if wants_help else argv)
        group = [name for name in COMMANDS if not argv or name.startswith(f"{argv[0]} ")]
        if wants_help and group:
            self._print_help(group)
            return 0
        print_error(_unknown_command_message(argv, group))
        return 2

    def _print_help(self, names: list[str]) -> None:
        print(self.parser.format_help())
        print("commands:")
        width = max(map(len, names))
        for name in names:
            summary = self.command_manager.commands[name].load().__doc__ or ""
            print(f"  {name:{width}}  {summary.partition(chr(10))[0].rstrip('.')}")
        print("\nFor a command's options, run: reserver COMMAND --help")
        print("Exit status: 0 success, 1 failure, 2 bad input, 3 the answer is no.")


def _unknown_command_message(argv: list[str], group: list[str]) -> str:
    if group:
        choices = ", ".join(name.split()[1] for name in group)
        given = f", not {validation.quoted(argv[1])}" if argv[1:] else ""
        return f"{argv[0]} takes one of {choices}{given}"
    if argv[0].startswith("-"):
        return f"expected a command before {validation.quoted(argv[0])}; see reserver --help"
    hint = validation.suggestion(argv[0], {name.split()[0] for name in COMMANDS})
    return f"unknown command {validation.quoted(argv[0])}{hint or '; see reserver --help'}"
