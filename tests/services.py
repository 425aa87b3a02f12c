"""Databases and virtual hosts of the tests' own, on the servers that run on this machine."""

import contextlib
import os
import subprocess
import uuid

import pytest
import sqlalchemy as sa

SERVERS = {
    "postgresql": os.environ.get("TEST_POSTGRESQL", "postgresql://postgres@127.0.0.1/postgres"),
    "mariadb": os.environ.get("TEST_MARIADB", "mysql://root@127.0.0.1/"),
}
RABBITMQ = os.environ.get("TEST_RABBITMQ", "rabbit://guest:guest@127.0.0.1:5672")
DATABASES = ("sqlite", *SERVERS)


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def engine(url):
    """A plain SQLAlchemy engine on a ledger's URL, for looking behind the product's back."""
    url = url.replace("postgresql://", "postgresql+psycopg://")
    url = url.replace("mysql://", "mysql+pymysql://")
    return sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")


@contextlib.contextmanager
def database(kind, folder):
    """The URL of an empty database, which is dropped afterwards."""
    if kind == "sqlite":
        yield f"sqlite:///{folder}/ledger.sqlite"
        return
    name, server = f"reserver_test_{uuid.uuid4().hex[:12]}", engine(SERVERS[kind])
    try:
        with server.connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
    except sa.exc.OperationalError as error:
        missing(f"no {kind} server: {error.orig}")
    try:
        yield sa.make_url(SERVERS[kind]).set(database=name).render_as_string(hide_password=False)
    finally:
        with server.connect() as connection:
            force = " WITH (FORCE)" if kind == "postgresql" else ""
            connection.exec_driver_sql(f"DROP DATABASE {name}{force}")


@contextlib.contextmanager
def read_only(url):
    """A PostgreSQL database is read-only meanwhile. Its open connections are ended first."""
    name = sa.make_url(url).database
    with engine(SERVERS["postgresql"]).connect() as connection:
        connection.exec_driver_sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        end = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
        connection.exec_driver_sql(end, (name,))
        try:
            yield
        finally:
            connection.exec_driver_sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")


@contextlib.contextmanager
def virtual_hosts(count=1):
    """The transport URLs of new virtual hosts, which are deleted afterwards."""
    names = [f"reserver-test-{uuid.uuid4().hex[:12]}" for _ in range(count)]
    user = sa.make_url(RABBITMQ).username
    add = 'rabbit_vhost:add(V, <<"tests">>), rabbit_auth_backend_internal:set_permissions('
    add += f'<<"{user}">>, V, <<".*">>, <<".*">>, <<".*">>, <<"tests">>)'
    try:
        _for_each(names, add)
    except (OSError, subprocess.CalledProcessError) as error:
        missing(f"no RabbitMQ to make a virtual host on: {error}")
    try:
        yield [f"{RABBITMQ}/{name}" for name in names]
    finally:
        _for_each(names, 'rabbit_vhost:delete(V, <<"tests">>)')


def _for_each(names, erlang):
    """In one call, since each run of rabbitmqctl takes most of a second."""
    listed = ", ".join(f'<<"{name}">>' for name in names)
    script = f"[begin {erlang} end || V <- [{listed}]], ok."
    subprocess.run(["rabbitmqctl", "eval", script], check=True, capture_output=True)
