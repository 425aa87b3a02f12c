"""`reserver complete`: a completion script, made from the commands' own parsers."""

import argparse
import shlex
import sys
from collections.abc import Iterable, Iterator

from reserver.cmd.app import COMMANDS
from reserver.cmd.command import Args, Command

# It keeps to what zsh's bashcompinit also understands. File names are left to the shell.
_SCRIPT = """\
# Completion for reserver, as printed by: reserver complete
_reserver() {
    local cur=${COMP_WORDS[COMP_CWORD]} prev=${COMP_WORDS[COMP_CWORD-1]}
    local command= word i skip= offers= flags= files=
    # bash splits --flag=value into three words.
    if [[ $cur == = ]]; then
        cur=
    elif [[ $prev == = ]]; then
        prev=${COMP_WORDS[COMP_CWORD-2]}
    fi
    for ((i = 1; i < COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        if [[ $word == --config-file ]]; then
            skip=1
        elif [[ -n $skip ]]; then
            [[ $word == = ]] || skip=
        elif [[ $word != -* ]]; then
            case $command in
                '') command=$word ;;
                @FAMILIES@) command="$command $word" ;;
            esac
        fi
    done
    case $command in
@CASES@
    esac
    [[ $cur == -* && -n $flags ]] && offers=$flags files=
    COMPREPLY=()
    if [[ -n $files ]]; then
        compopt -o default 2>/dev/null
    else
        compopt +o default 2>/dev/null
        COMPREPLY=($(compgen -W "$offers" -- "$cur"))
    fi
}
complete -o default -F _reserver reserver
"""


class Complete(Command):
    """Print a completion script for bash or zsh.

    For this shell, or in ~/.bashrc:

      source <(reserver complete)

    In zsh, first run: autoload -U compinit bashcompinit; compinit; bashcompinit
    """

    formats = ()

    def take_action(self, args: Args) -> None:
        families: dict[str, list[str]] = {}
        for first, _, second in (name.partition(" ") for name in COMMANDS):
            families.setdefault(first, []).extend(second.split())
        nested = {name: members for name, members in families.items() if members}
        lines = [*_case("", self.app.parser, families)]
        for name, members in nested.items():
            lines += _case(name, self.app.parser, members)
        for name in COMMANDS:
            command = self.app.command_manager.commands[name].load()(self.app, self.app_args)
            lines += _case(name, command.get_parser(name))
        cases = "\n".join(f"        {line}" for line in lines)
        sys.stdout.write(_SCRIPT.replace("@FAMILIES@", "|".join(nested)).replace("@CASES@", cases))


def _case(name: str, parser: argparse.ArgumentParser, words: Iterable[str] = ()) -> Iterator[str]:
    """What may follow each option that takes a value, and what may stand anywhere else."""
    actions = [each for each in parser._actions if each.help != argparse.SUPPRESS]
    yield f"{shlex.quote(name)}) case $prev in"
    for action in actions:
        if action.option_strings and action.nargs != 0:
            offer = "files=1" if _takes_file(action) else f"offers={_listed(action.choices or ())}"
            yield f"    {'|'.join(action.option_strings)}) {offer} ;;"
    flags = _listed(flag for each in actions for flag in each.option_strings)
    files = any(_takes_file(each) for each in actions if not each.option_strings)
    yield f"    *) flags={flags} offers={_listed(words)}{' files=1' * files} ;;"
    yield "esac ;;"


def _takes_file(action: argparse.Action) -> bool:
    return "FILE" in str(action.metavar or action.dest).upper().split("_")


def _listed(words: Iterable[str]) -> str:
    return shlex.quote(" ".join(words))
