"""MySQL 8 without TLS: its log-in, the migrations, and the ledger's own tests."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from reserver.errors import Unavailable
from reserver.ledger import migrate, schema
from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from tests import servers, services

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    with contextlib.closing(servers.MySQL(tmp_path_factory.mktemp("mysql") / "server")) as server:
        server.start()
        yield server


def as_root(mysql, statement):
    with services.engine(mysql.root).connect() as connection:
        connection.exec_driver_sql(statement)


def test_a_password_is_taken_without_tls(mysql):
    as_root(mysql, "FLUSH PRIVILEGES")  # the server then forgets that it has seen the password
    assert migrate.upgrade(mysql.url)[1] == schema.REVISION


def test_without_cryptography_one_line_names_it(mysql):
    as_root(mysql, "FLUSH PRIVILEGES")
    program = "import sys; sys.modules['cryptography'] = None\n"
    program += "from reserver.cmd.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", program, "db", "upgrade"],
        env=os.environ | {"OS_DATABASE__CONNECTION": mysql.url},
        capture_output=True,
        text=True,
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "'cryptography' package" in line
    assert line.endswith("install Reserver with its `mysql` extra")


def test_a_read_only_server_is_noticed(mysql):
    migrate.upgrade(mysql.url)
    with contextlib.closing(Ledger(Database(mysql.url))) as ledger:
        as_root(mysql, "SET GLOBAL read_only = ON")
        try:
            with pytest.raises(Unavailable, match="is read-only"):
                ledger.check_writable()
        finally:
            as_root(mysql, "SET GLOBAL read_only = OFF")
        ledger.check_writable()


def test_what_is_tested_on_mariadb_holds_on_mysql(mysql):
    files = ["integration/test_ledger.py", "integration/test_ledger_connections.py", "released"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", "mariadb", *(TESTS / each for each in files)],
        env=os.environ | {"TEST_MARIADB": mysql.url, "CI": "true"},  # so that nothing is skipped
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
