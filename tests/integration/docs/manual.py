"""Finds the `reserver` commands in the manual's code blocks.

A command that does not exit 0 says so in a comment, as in `# exits 3`. Some commands print another
command for the user to run next. If the manual shows that next command with `ID...`, the test takes
the ids from the printed one. In the output that `time.rst` shows, `...` stands for any text.
"""

import dataclasses
import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[3]
PATHS = [ROOT / "README.rst", *sorted(ROOT.glob("doc/**/*.rst"))]
PAGES = {path.stem: path for path in PATHS}

_BLOCK = re.compile(
    r"^( *)(?:(?!\.\.)(?:\S.*)?::|\.\. code(?:-block)?:: *(?:console|shell|bash|sh|text)?)\n"
    r"((?:\n|\1 +.*\n)+)",
    re.MULTILINE,
)
_COMMAND = re.compile(
    r"(?:^|(?P<chained>[|&;] +|<\()|(?P<variable>\w+)=\$\(|(?:sudo|watch) (?:-\S+ (?:\S+ )?)*)"
    r"(?P<environment>(?:[A-Z_]+=\S+ +)*)(?:\S*bin/)?"
    r'(?P<words>reserver(?:-worker|-cleanup|-compute)?(?: (?:"[^"]*"|[^|)])*|$))'
)


@dataclasses.dataclass
class Command:
    line: str  # the line as written, without its prompt and comment
    words: list[str]
    status: int
    environment: dict[str, str]
    variable: str | None  # the shell variable that receives its output
    file: str | None  # the file that its output is redirected to
    chained: bool  # whether it depends on another program in the same line
    output: str = ""  # the output that the page shows below it


def commands(page):
    found = []
    for _, block in _BLOCK.findall(PAGES[page].read_text() + "\n"):
        lines = re.sub(r" *\\\n *", " ", textwrap.dedent(block)).splitlines()
        prompted, last = any(each.startswith("$ ") for each in lines), []
        for line in lines:
            if not prompted or line.startswith("$ "):
                found += (last := _commands_in_line(line.removeprefix("$ ").strip()))
            elif last:
                last[-1].output += f"{line}\n"
    return found


def mentions(page):
    """Return the commands that the page mentions in its prose. They may be incomplete."""
    return [each.split() for each in re.findall(r"``reserver\s([^`]+)``", PAGES[page].read_text())]


def _commands_in_line(text):
    line, _, comment = (each.strip() for each in text.partition(" #"))
    status = re.search(r"exits (\d)", comment)
    found = []
    for match in _COMMAND.finditer(line):
        words, *file = re.split(r" >>? *", match["words"].strip().removesuffix("&"))
        found.append(
            Command(
                line=line,
                words=shlex.split(words),
                status=int(status[1]) if status else 0,
                environment=dict(each.split("=", 1) for each in shlex.split(match["environment"])),
                variable=match["variable"],
                file=file[0] if file else None,
                chained=bool(match["chained"]),
            )
        )
    return found
