"""The table of commands. Only the chosen one is imported."""

import argparse
import importlib.metadata
import logging
from typing import Any

from cliff import app, commandmanager

from reserver.cmd.command import Parser, add_common_options, complain
from reserver.model import validation

# In the order of --help. Each is a class in a module of this package.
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
    "status": "status:Status",
    "replay": "replay:Replay",
    "instance list": "instances:List",
    "instance show": "instances:Show",
    "instance release": "instances:Release",
    "instance move": "moves:Move",
    "instance resize": "moves:Resize",
    "evacuate": "moves:Evacuate",
    "host list": "hosts:List",
    "host show": "hosts:Show",
    "host enable": "hosts:Enable",
    "host disable": "hosts:Disable",
    "host fence": "hosts:Fence",
    "host unfence": "hosts:Unfence",
    "host delete": "hosts:Delete",
    "fleet import": "fleet:Import",
    "fleet export": "fleet:Export",
    "quota set": "quota:Set",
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
    """cliff's application, less its shell, its pager and its scans of installed packages."""

    NAME = "reserver"

    def __init__(self) -> None:
        commands = commandmanager.CommandManager()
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
        # The libraries log each failed try, and an error must be one line.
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
        # cliff would accept any unique prefix, which the next new command could break.
        if any(name.split() == argv[: name.count(" ") + 1] for name in COMMANDS):
            return super().run_subcommand([*argv, "--help"] if wants_help else argv)
        family = [name for name in COMMANDS if not argv or name.startswith(f"{argv[0]} ")]
        if wants_help and family:
            self._print_help(family)
            return 0
        complain(_unknown(argv, family))
        return 2

    def _print_help(self, names: list[str]) -> None:
        print(self.parser.format_help())
        print("commands:")
        width = max(map(len, names))
        for name in names:
            summary = self.command_manager.commands[name].load().__doc__ or ""
            print(f"  {name:{width}}  {summary.partition(chr(10))[0].rstrip('.')}")
        print("\nFor a command's options, run: reserver COMMAND --help")
        print("Exit status: 0 done, 1 could not be done, 2 bad input, 3 the answer is no.")


def _unknown(argv: list[str], family: list[str]) -> str:
    if family:
        choices = ", ".join(name.split()[1] for name in family)
        given = f", not {validation.quoted(argv[1])}" if argv[1:] else ""
        return f"{argv[0]} takes one of {choices}{given}"
    if argv[0].startswith("-"):
        return f"expected a command before {validation.quoted(argv[0])}; see reserver --help"
    hint = validation.suggestion(argv[0], {name.split()[0] for name in COMMANDS})
    return f"unknown command {validation.quoted(argv[0])}{hint or '; see reserver --help'}"
