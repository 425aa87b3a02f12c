"""Finds the `reserver` commands in the manual's code blocks.

A command that does not exit 0 says so in a comment, as in `# exits 3`. In a command, `ID...` stands
for the ids in the line that the command before it printed for the user to run.
"""

import dataclasses
import re
import shlex
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = {path.stem: path for path in (ROOT / "README.rst", *sorted(ROOT.glob("doc/**/*.rst")))}

_BLOCK = re.compile(
    r"^( *)(?:(?!\.\.)(?:\S.*)?::|\.\. code(?:-block)?:: *(?:console|shell|bash|sh|text)?)\n"
    r"((?:\n|\1 +.*\n)+)",
    re.MULTILINE,
)
_COMMAND = re.compile(
    r"(?:^|(?P<fed>[|&;] +|<\()|(?P<variable>\w+)=\$\(|(?:sudo|watch) (?:-\S+ (?:\S+ )?)*)"
    r"(?P<settings>(?:[A-Z_]+=\S+ +)*)(?:\S*bin/)?"
    r"(?P<words>reserver(?:-worker|-cleanup|-compute)?(?: [^|)]*|$))"
)


@dataclasses.dataclass
class Command:
    line: str  # as written, less its prompt and comment
    words: list[str]
    status: int
    settings: dict[str, str]
    variable: str | None  # that takes its output
    file: str | None  # that takes its output
    fed: bool  # it depends on another program in its line
    output: str = ""  # what the page shows below it


def commands(page):
    found = []
    for _, block in _BLOCK.findall(PAGES[page].read_text() + "\n"):
        lines = re.sub(r" *\\\n *", " ", textwrap.dedent(block)).splitlines()
        prompted, last = any(each.startswith("$ ") for each in lines), []
        for line in lines:
            if not prompted or line.startswith("$ "):
                found += (last := _in_line(line.removeprefix("$ ").strip()))
            elif last:
                last[-1].output += f"{line}\n"
    return found


def mentions(page):
    """The commands in running text, which may be incomplete."""
    return [each.split() for each in re.findall(r"``reserver\s([^`]+)``", PAGES[page].read_text())]


def _in_line(text):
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
                settings=dict(each.split("=", 1) for each in shlex.split(match["settings"])),
                variable=match["variable"],
                file=file[0] if file else None,
                fed=bool(match["fed"]),
            )
        )
    return found
