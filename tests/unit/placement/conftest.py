import pytest

from tests.placement.inprocess import Cloud


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.fixture
def cloud(world):
    """Three external hosts, with room for four servers each."""
    cloud = Cloud(world.ledger)
    for host in "abc":
        cloud.provider(host, VCPU=4)
    return cloud
