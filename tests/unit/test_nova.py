"""What GroupFilter does is tested inside a real Nova, by `make test-openstack`."""

import ast
import sys
from pathlib import Path

import reserver


def imported(name):
    tree = ast.parse((Path(reserver.__file__).parent / name).read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "reserver" if node.level else node.module.partition(".")[0]


def test_the_filter_needs_nothing_but_nova():
    """Operators install Reserver in Nova's environment with `pip install --no-deps`."""
    assert set(imported("nova.py")) - sys.stdlib_module_names == {"nova"}
    assert not set(imported("__init__.py"))
