"""Prints each lower bound of setup.cfg as an exact version, for an installer's --constraint."""

import configparser
import re
from pathlib import Path

EXTRAS = ("postgresql", "mysql", "excel", "placement")


def requirements():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    lists = [
        setup["options"]["install_requires"],
        *map(setup["options.extras_require"].get, EXTRAS),
    ]
    return [line for each in lists for line in each.splitlines() if line]


def lowest():
    return dict(
        re.match(r"([\w.-]+)(?:\[\w+\])?>=([\d.]+)", each).groups() for each in requirements()
    )


if __name__ == "__main__":
    print("\n".join(f"{name}=={version}" for name, version in lowest().items()))
