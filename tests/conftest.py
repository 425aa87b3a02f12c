import contextlib
import gc
import os

import pytest

from reserver.ledger import migrate
from tests import services
from tests.world import World

# Or a client of a libvirtd that a test has killed would start another of its own.
os.environ["LIBVIRT_AUTOSTART"] = "0"
# As in a daemon. With the default, the tests spend much of their time looking for reference cycles.
gc.set_threshold(50_000, 5, 2)


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """No test reads the developer's settings or touches their ledger."""
    for name in list(os.environ):
        if name.startswith("OS_") and "__" in name:
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr("oslo_config.cfg.find_config_files", lambda *args, **kwargs: [])


@pytest.fixture(params=services.DATABASES)
def ledger_url(request, tmp_path):
    """An empty ledger on each of the three databases."""
    with services.database(request.param, tmp_path) as url:
        migrate.upgrade(url)
        yield url


@pytest.fixture
def make_world():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(World(*args, **kwargs))
