"""`reserver complete`: a shell completion script, which shtab generates from the parsers."""

import shlex
from typing import Any

import shtab

from reserver.cmd.app import COMMANDS
from reserver.cmd.command import Args, Command

# bash splits --flag=value into three words, but shtab's function expects two.
_BASH_WRAPPER = """
_reserver() {
    local word words=() current=${COMP_WORDS[COMP_CWORD]#=}
    for word in "${COMP_WORDS[@]:0:COMP_CWORD}"; do [[ $word == = ]] || words+=("$word"); done
    COMP_WORDS=("${words[@]}" "$current") COMP_CWORD=${#words[@]}
    _shtab_reserver
}
complete -F _reserver reserver
"""


class Complete(Command):
    """Print a completion script for bash or zsh.

    Run this line, or add it to ~/.bashrc or ~/.zshrc:

      source <(reserver complete)

    In zsh, first run: autoload -U compinit; compinit
    """

    formats = ()

    def take_action(self, args: Args) -> None:
        # shtab reads one tree of parsers, whereas cliff keeps a separate parser for each command.
        root = self.app.parser
        groups = {"": root.add_subparsers()}
        for name in COMMANDS:
            group, _, verb = name.rpartition(" ")
            if group not in groups:
                groups[group] = groups[""].add_parser(group, help="").add_subparsers()
            command = self.app.command_manager.commands[name].load()(self.app, self.app_args)
            parser = command.get_parser(name)
            groups[group].add_parser(
                verb, parents=[parser], add_help=False, help=parser.description
            )
            actions: list[Any] = [*root._actions, *parser._actions]
            for action in actions:
                if "FILE" in str(action.metavar).split("_"):
                    action.complete = shtab.FILE
        zsh = shlex.quote(shtab.complete(root, "zsh"))
        bash = shlex.quote(shtab.complete(root, "bash") + _BASH_WRAPPER)
        print(f'if [ -n "${{ZSH_VERSION-}}" ]; then\neval {zsh}\nelse\neval {bash}\nfi')
