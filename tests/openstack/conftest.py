import pytest

from tests.openstack.cloud import nova as real_nova
from tests.openstack.cloud import placement as real_placement


def pytest_collection_modifyitems(items):
    # Whichever test comes first also waits for Nova to start.
    for item in items:
        if "nova" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1200))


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
    yield running_nova
    running_nova.relay.reset()
    try:
        code, findings = placement.reserver("audit")
        assert code == 0, findings
    finally:
        running_nova.delete_servers()
        for consumer in placement.consumers():
            placement.call("DELETE", f"/allocations/{consumer}")
