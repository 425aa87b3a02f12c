"""The ledger behind a proxy that goes silent, behind PgBouncer, read-only, and not in UTF-8."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from reserver.errors import Unavailable
from reserver.ledger import database as connections
from reserver.ledger import migrate, watchdog
from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.model.storage.write_set import WriteSet
from reserver.rpc.background import in_background
from tests import servers, services
from tests.integration.cloud import Cloud, hosts
from tests.integration.test_ledger import ONE, reservation, stored
from tests.proxy import Proxy

PORTS = {"postgresql": 5432, "mysql": 3306}
SLEEP = {"postgresql": "SELECT pg_sleep({})", "mysql": "SELECT SLEEP({})"}


@contextlib.contextmanager
def pgbouncer(url, folder, size=4):
    with contextlib.closing(servers.PgBouncer(folder / "pgbouncer", url, size)) as server:
        server.start()
        yield server.url


@pytest.fixture(params=[*services.SERVERS, "pgbouncer"])
def proxy(request, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "_LONGEST_PATIENCE_SECONDS", 0.2)
    pooled = request.param == "pgbouncer"
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(
            services.database("postgresql" if pooled else request.param, tmp_path)
        )
        url = stack.enter_context(pgbouncer(url, tmp_path)) if pooled else url
        migrate.upgrade(url)
        yield stack.enter_context(contextlib.closing(Proxy(url, PORTS[url.partition(":")[0]])))


@pytest.fixture
def ledger(proxy):
    with contextlib.closing(Ledger(Database(proxy.url, idle_seconds=2))) as ledger:
        yield ledger


def soon(work, *arguments):
    """Its result, well before the watchdog would give up on a server that it cannot ask."""
    return in_background(work, *arguments).result(watchdog.UNCONFIRMED_SECONDS / 2)


def test_silent_connections_are_all_replaced_once_one_is_found(proxy, ledger, caplog):
    first, second = reservation(), reservation()
    assert ledger.write([WriteSet(inserts=[first])]) == [True]
    assert proxy.silence() >= 2
    assert soon(stored, ledger).keys() == {first.id}
    assert soon(ledger.write, [WriteSet(inserts=[second])]) == [True]
    assert stored(ledger).keys() == {first.id, second.id}
    assert caplog.text.count("cutting a connection") == 1


def test_a_write_whose_commit_is_lost_is_made_again(proxy, ledger):
    runs = []

    def work(connection):
        connection.exec_driver_sql("INSERT INTO counters VALUES ('s', 'n', 1, 1)")
        runs.append(runs or proxy.silence())

    soon(ledger.database.write, work)
    assert len(runs) == 2
    assert ledger.read(lambda reader: reader.counters())["s"]["n"].used == 1


def test_a_long_statement_is_left_to_finish(ledger):
    runs, sleep = [], SLEEP[ledger.database.dialect].format(1.5)
    ledger.database.write(lambda connection: runs.append(1) or connection.exec_driver_sql(sleep))
    assert runs == [1]


@pytest.mark.parametrize("proxy", ["postgresql"], indirect=True)
def test_a_server_that_cannot_be_asked_is_given_up_in_the_end(proxy, ledger, monkeypatch):
    ledger.now()
    monkeypatch.setattr(watchdog, "UNCONFIRMED_SECONDS", 0.5)
    proxy.silence()
    proxy.refuse()
    with pytest.raises(Unavailable, match="cannot use the ledger at"):
        in_background(stored, ledger).result(30)


@pytest.mark.parametrize("ledger_url", ["postgresql"], indirect=True)
def test_pgbouncer_serves_boots_and_its_other_clients_inherit_nothing(ledger_url, tmp_path):
    changed = "source = 'session' AND name != 'transaction_isolation'"
    settings = sa.text(f"SELECT name, setting FROM pg_settings WHERE {changed}")
    with (
        pgbouncer(ledger_url, tmp_path, size=2) as url,
        contextlib.closing(Cloud(tmp_path, url, None)) as cloud,
    ):
        client = cloud.client()
        client.fleet_import({"hosts": hosts("h", vcpus=12)})
        with ThreadPoolExecutor(4) as pool:
            states = [each.state for each in pool.map(client.boot, [ONE] * 16)]
        assert sorted(states) == ["committed"] * 12 + ["reverted"] * 4
        assert client.audit().findings == ()

        other = services.engine(url).execution_options(isolation_level="READ COMMITTED")
        with other.begin() as one, other.begin() as another:
            for each in (one, another):
                assert each.execute(settings).all() == []
                assert each.exec_driver_sql("SELECT name FROM pg_prepared_statements").all() == []
        with (
            contextlib.closing(Database(url)) as pooled,
            contextlib.closing(Database(ledger_url)) as direct,
        ):
            mine, usual = (d.write(lambda c: c.execute(settings).all()) for d in (pooled, direct))
        assert mine == usual
        assert ("enable_seqscan", "off") in mine


@pytest.mark.parametrize("ledger_url", ["postgresql"], indirect=True)
def test_a_direct_connection_prepares_statements_and_needs_no_extra_one(ledger_url):
    with contextlib.closing(Database(ledger_url)) as database:
        sent = []
        sa.event.listen(database.reader, "before_cursor_execute", lambda *a: sent.append(a[2]))
        for _ in range(10):
            database.read(lambda connection: connection.exec_driver_sql("SELECT 1").all())
        assert sent == ["SELECT 1"] * 10
        prepared = "SELECT statement FROM pg_prepared_statements"
        assert ("SELECT 1",) in database.read(lambda c: c.exec_driver_sql(prepared).all())


@pytest.mark.parametrize("ledger_url", ["postgresql"], indirect=True)
def test_a_read_only_ledger_says_so_and_is_used_again_once_it_is_not(ledger_url):
    with contextlib.closing(Ledger(Database(ledger_url))) as ledger:
        with services.read_only(ledger_url):
            for write in (
                lambda: ledger.write([WriteSet(inserts=[reservation()])]),
                ledger.check_writable,
            ):
                with pytest.raises(Unavailable, match=r"^the ledger at \S+ is read-only: "):
                    write()
        assert ledger.write([WriteSet(inserts=[reservation()])]) == [True]


@pytest.fixture(params=["SQL_ASCII", "LATIN1"])
def encoded(request):
    """An encoding, and the URL of an empty PostgreSQL database that has it."""
    name, server = f"reserver_test_{uuid.uuid4().hex[:12]}", services.SERVERS["postgresql"]
    with services.engine(server).connect() as connection:
        options = f"ENCODING '{request.param}' LOCALE 'C' TEMPLATE template0"
        connection.exec_driver_sql(f"CREATE DATABASE {name} {options}")
        yield request.param, sa.make_url(server).set(database=name).render_as_string(False)
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


def test_no_ledger_is_made_in_another_encoding_but_an_old_one_works(encoded, monkeypatch):
    encoding, url = encoded
    with contextlib.closing(Ledger(Database(url))) as ledger:
        for use in (lambda: migrate.upgrade(url), ledger.now):
            with pytest.raises(Unavailable, match=f"has the encoding {encoding}, but .* UTF8"):
                use()
        with monkeypatch.context() as as_in_the_first_release:
            as_in_the_first_release.setattr(migrate, "_require_utf8", lambda *_: None)
            migrate.upgrade(url)
        row = reservation(key="wéb")
        assert ledger.write([WriteSet(inserts=[row])]) == [True]
        assert stored(ledger) == {row.id: row}
