"""With the database or the broker down, a command gives exit 1 and one line, with no password."""

import contextlib
import socket
import sqlite3
import subprocess
import sys

import pytest

from reserver.ledger import migrate
from tests import services
from tests.integration.cloud import Cloud

PASSWORD = "s3cret-word"


@pytest.fixture(params=["closed", "silent"])
def port(request):
    """One that refuses, and one where the kernel accepts connections that nobody answers."""
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        if request.param == "silent":
            own.listen(16)
        yield own.getsockname()[1]


def complaint(folder, settings, words, status=1):
    (config := folder / "reserver.conf").write_text(settings)
    command = [sys.executable, "-m", "reserver.cmd", "--config-file", config, *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stderr
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1), done.stderr
    assert PASSWORD not in done.stderr
    return done.stderr


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_the_database_is_down(tmp_path, port, scheme):
    settings = f"[database]\nconnection = {scheme}://me:{PASSWORD}@127.0.0.1:{port}/ledger\n"
    said = complaint(tmp_path, settings, "host list")
    assert f"cannot use the ledger at {scheme}://127.0.0.1:{port}/ledger" in said


def test_the_broker_is_down(tmp_path, port):
    settings = f"[DEFAULT]\ntransport_url = rabbit://me:{PASSWORD}@127.0.0.1:{port}/\n"
    assert f"the bus at 127.0.0.1:{port}" in complaint(tmp_path, settings, "host list")


def test_the_broker_is_up_but_no_worker_is(tmp_path):
    with services.virtual_hosts() as (url,):
        said = complaint(tmp_path, f"[DEFAULT]\ntransport_url = {url}\n", "host list")
    assert "no reserver-worker" in said


@pytest.mark.parametrize("words", ["boot --resource VCPU=1", "db upgrade", "db restored"])
def test_a_newer_ledger_is_refused_untouched(tmp_path, words):
    file = tmp_path / "ledger.sqlite"
    migrate.upgrade(f"sqlite:///{file}")
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as ledger:
        ledger.execute("UPDATE alembic_version SET version_num = '9999'")
        before = list(ledger.iterdump())
        assert "newer" in complaint(tmp_path, f"[database]\nconnection = sqlite:///{file}\n", words)
        assert list(ledger.iterdump()) == before


def test_an_empty_ledger_is_not_taken_for_a_restored_one(tmp_path):
    url = f"sqlite:///{tmp_path}/other.sqlite"
    migrate.upgrade(url)
    said = complaint(tmp_path, f"[database]\nconnection = {url}\n", "db restored", status=2)
    assert "other.sqlite has no hosts" in said


def test_a_worker_does_not_start_without_its_policy_file(tmp_path, port):
    settings = {"oslo_policy": {"policy_file": tmp_path / "absent.yaml"}}
    with contextlib.closing(Cloud(tmp_path, None, f"rabbit://127.0.0.1:{port}/")) as cloud:
        worker = cloud.worker(settings=settings)
        assert worker.wait() == 2
        assert "absent.yaml" in worker.log()


@pytest.mark.parametrize("words", ["host list", "status"])
def test_an_unknown_driver_is_not_taken_for_the_simulator(tmp_path, words):
    settings = f"[DEFAULT]\nstate_path = {tmp_path}\n[compute]\ndriver = xen\n"
    said = complaint(tmp_path, settings, words, status=2)
    assert "[compute] driver: Valid values are [simulated, libvirt], but found 'xen'" in said
