"""`reserver status`, with each part of an installation missing in turn."""

import json
import socket

import pytest

from reserver.cmd.cli import main
from reserver.daemon import status as probes
from tests import services
from tests.integration.cloud import Cloud, running, until

PASSWORD = "s3cret-word"


@pytest.fixture
def status(capsys):
    def run(cloud, **urls):
        """The exit status, and the checks by name. Each keyword replaces a section's URL."""
        option = {"database": "connection"}
        config = cloud.config({s: {option.get(s, "transport_url"): u} for s, u in urls.items()})
        code = main(["status", "-f", "json", "--config-file", str(config)])
        out, err = capsys.readouterr()
        assert PASSWORD not in out + err
        run.rows = {each["check"]: each for each in json.loads(out)}
        assert all(each["help"] for each in run.rows.values() if each["status"] == "failed")
        return code, ", ".join(each["status"] for each in run.rows.values())

    return run


@pytest.fixture
def port():
    """A port of the test's own, which refuses connections until it is told to listen."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield taken


def url(scheme, port):
    return f"{scheme}://reserver:{PASSWORD}@127.0.0.1:{port.getsockname()[1]}/reserver"


def test_embedded(status, tmp_path, capsys):
    cloud, rest = Cloud(tmp_path, None, None), ", not needed" * 3
    assert status(cloud) == (0, "ok, ok" + rest)
    (tmp_path / "text").write_text("not a database\n" * 100)
    assert status(cloud, database=f"sqlite:///{tmp_path}/text") == (1, "failed, unknown" + rest)
    with services.database("postgresql", tmp_path) as bare:
        assert status(cloud, database=bare) == (1, "ok, failed" + rest)
        main(["status", "--config-file", str(cloud.config({"database": {"connection": bare}}))])
    assert "schema  reserver db upgrade" in capsys.readouterr().out


@pytest.mark.parametrize("ledger_url", ["postgresql"], indirect=True)
def test_a_read_only_database_fails_with_no_worker_to_ask(status, tmp_path, ledger_url):
    with services.read_only(ledger_url):
        assert status(Cloud(tmp_path, ledger_url, None)) == (1, "failed, ok" + ", not needed" * 3)
    assert "is read-only" in status.rows["database"]["detail"]


def test_servers_that_hang_do_not_hold_it(status, tmp_path, port, monkeypatch):
    monkeypatch.setattr(probes, "_ALL_SECONDS", 0.3)
    port.listen()
    cloud = Cloud(tmp_path, url("postgresql", port), url("rabbit", port))
    assert status(cloud) == (1, "failed, unknown, failed, unknown, unknown")
    assert all("within 0.3 s" in status.rows[each]["detail"] for each in ("database", "bus"))


def test_each_fault_is_told_apart(status, tmp_path, port, monkeypatch):
    # Every fault here shows at once, so a timeout could only mean a slow machine.
    for name in ("_PING_SECONDS", "_READ_SECONDS", "_ALL_SECONDS"):
        monkeypatch.setattr(probes, name, 60)
    with running(tmp_path) as cloud:
        assert status(cloud) == (1, "ok, ok, ok, failed, failed")
        assert status(cloud, database=None) == (1, "unknown, unknown, ok, failed, unknown")

        cloud.ready(cloud.worker())
        assert status(cloud) == status(cloud, database=None) == (3, "ok, ok, ok, ok, failed")

        cloud.ready(cloud.cleanup())
        until(lambda: status(cloud)[0] == 0)
        assert status(cloud, database=None) == (0, "ok, ok, ok, ok, ok")
        assert status(cloud, database=url("postgresql", port)) == (1, "failed, unknown, ok, ok, ok")
        assert status(cloud, DEFAULT=url("rabbit", port)) == (1, "ok, ok, failed, unknown, ok")
        assert status(cloud, cell_far=url("rabbit", port)) == (3, "ok, ok, ok, failed, ok, ok")
        assert status(cloud, DEFAULT=None) == (1, "ok, ok, failed, not needed, not needed")

        with services.read_only(cloud.ledger_url):
            for own in (cloud.ledger_url, None):
                assert status(cloud, database=own)[0] == 1
                assert status.rows["database"]["status"] == status.rows["workers"]["status"]
                assert "is read-only" in status.rows["database"]["detail"]
        until(lambda: status(cloud)[0] == 0)

        with services.engine(cloud.ledger_url).connect() as connection:
            connection.exec_driver_sql("ALTER TABLE daemons RENAME TO away")
        assert status(cloud, database=None) == (1, "failed, unknown, ok, failed, unknown")
