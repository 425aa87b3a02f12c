"""reserver.client runs inside other services, beside their own version of oslo.messaging."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tests import services

ROOT = Path(__file__).parents[3]
LIBRARIES = ("oslo_messaging", "oslo.messaging", "kombu", "amqp")


def private_names(source):
    """In a module that uses one of the libraries: private imports, and private attributes that
    are not the module's own. A subclass could override private methods, so it counts too."""
    nodes, imported, found = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if path.startswith(LIBRARIES):
                imported.add(alias.asname or alias.name.split(".")[0])
                found += [path] * ("._" in path)
    for node in nodes if imported else ():
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            own = ast.unparse(node.value) == "self" or node.attr.endswith("__")
            found += [] if own else [node.attr]
        elif isinstance(node, ast.ClassDef):
            bases = map(ast.unparse, node.bases)
            found += [base for base in bases if base.split(".")[0] in imported]
    return found


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from oslo_messaging._drivers import pool", "oslo_messaging._drivers.pool"),
        ("import oslo_messaging\nself._transport._driver", "_driver"),
        ("from oslo_messaging.rpc.server import RPCServer\nclass A(RPCServer): ...", "RPCServer"),
    ],
)
def test_each_kind_of_private_use_is_found(source, name):
    assert private_names(source) == [name]


def test_no_private_name_is_used():
    files = [file for top in ("reserver", "flows", "etc") for file in (ROOT / top).rglob("*.py")]
    assert len(files) > 100
    assert {str(f): names for f in files if (names := private_names(f.read_text()))} == {}


SERVICE = """
import logging, random, socket, sys, threading
import oslo_messaging, oslo_messaging.opts
from oslo_config import cfg

def shared():
    found = {"options": sorted(cfg.CONF), "random": random.getstate(), "hook": threading.excepthook}
    found["timeout"] = socket.getdefaulttimeout()
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
        if isinstance(logger, logging.Logger) and name.startswith(LIBRARIES) or not name:
            if state := (logger.filters + logger.handlers + [logger.level] * bool(logger.level)):
                found["logger " + name] = state
    for name, module in MODULES.items():
        for key, value in vars(module).items():
            if isinstance(value, type):
                found[f"{name}.{key}"] = [value, dict(vars(value))]
            elif not isinstance(value, type(sys)) and not key.startswith("__"):
                found[f"{name}.{key}"] = id(value)
    return found

LIBRARIES = ("oslo_messaging", "oslo.messaging", "amqp")
MODULES = {name: each for name, each in sys.modules.items() if name.startswith(LIBRARIES)}
before = shared()
from reserver.client import Client
from reserver.errors import Unavailable
with Client.from_config(sys.argv[1]) as client:
    try:
        client.host_list()
    except Unavailable as error:
        print(error)
after = shared()
print(sorted(key for key in before | after if before.get(key) != after.get(key)))
"""


def test_a_client_changes_nothing_that_its_process_shares(tmp_path):
    with services.virtual_hosts() as (url,):
        (config := tmp_path / "reserver.conf").write_text(f"[DEFAULT]\ntransport_url = {url}\n")
        said = subprocess.check_output([sys.executable, "-c", SERVICE, config], text=True)
    error, changed = said.splitlines()
    assert error.startswith("no reserver-worker is listening")
    assert changed == "[]"
