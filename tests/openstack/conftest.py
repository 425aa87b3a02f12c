import pytest

from tests.openstack.cloud import nova as real_nova
from tests.openstack.cloud import placement as real_placement


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook.
def pytest_collection_modifyitems(items):
    for item in items:
        if "nova" in item.fixturenames:
            # Whichever test comes first also waits for Nova to start.
            item.add_marker(pytest.mark.timeout(1200))
        # Each of these servers starts in only one of pytest's processes.
        for name in {"nova", "keystone"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


@pytest.fixture(scope="session")
def placement(tmp_path_factory):
    """The reserver-placement that `nova` uses."""
    with real_placement.running(tmp_path_factory.mktemp("placement")) as server:
        yield server


@pytest.fixture(scope="session")
def running_nova(tmp_path_factory, placement):
    with real_nova.running(tmp_path_factory.mktemp("nova"), placement.url) as nova:
        yield nova


@pytest.fixture
def nova(running_nova, placement):
    """A Nova with no servers. The audit must be clean when the test ends."""
    # Not afterwards: on Ctrl-C, xdist kills a process that takes ten seconds to stop its servers.
    running_nova.relay.reset()
    running_nova.delete_servers()
    for consumer in placement.consumers():
        placement.call("DELETE", f"/allocations/{consumer}")
    running_nova.relay.reset()
    yield running_nova
    assert placement.reserver("audit") == {"findings": []}
