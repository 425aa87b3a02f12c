import os
import subprocess
import sys

from reserver.client import Client
from tests.integration.cmd.conftest import RESERVER


def test_an_unexpected_error_is_one_line_with_no_password(empty, monkeypatch):
    def audit(self, fix):
        raise RuntimeError("lost rabbit://guest:s3cret@bus/\nand more")

    monkeypatch.setattr(Client, "audit", audit)
    assert "rabbit://guest:***@bus/" in empty.error("audit", status=1)
    assert "Traceback" in empty("audit --debug", status=1).err


def test_an_interrupt_is_quiet(empty, monkeypatch):
    def audit(self, fix):
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, "audit", audit)
    assert empty("audit", status=130) == (130, "", "")


def test_a_closed_pipe_is_quiet(cli):
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([*RESERVER, "host", "list"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")


def test_list_imports_nothing_that_it_does_not_need(cli):
    script = "import sys, reserver.cmd.cli as c; c.main(['list']); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded = set(run.stdout.split())
    assert "reserver.cmd.commands.reservations" in loaded
    assert not loaded & {
        "rich",
        "cmd2",
        "numpy",
        "alembic",
        "oslo_messaging",
        "reserver.cmd.commands.hosts",
    }
