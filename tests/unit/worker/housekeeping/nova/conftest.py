import pytest

from tests.openstack.cloud import stand_ins
from tests.openstack.cloud.nova_api import PASSWORD, NovaApi
from tests.placement.inprocess import Cloud, uuid_of


@pytest.fixture(scope="package")
def listening():
    """A URL, and a list whose last item answers there."""
    current = []
    with stand_ins.serving(lambda *call: current[-1](*call)) as url:
        yield url, current


@pytest.fixture
def world(make_world):
    return make_world(has_nova=True)


@pytest.fixture
def cloud(world):
    cloud = Cloud(world.ledger)
    for host in "abc":
        cloud.provider(host, VCPU=8)
    return cloud


@pytest.fixture
def configure(monkeypatch):
    def set_options(**options):
        for name, value in options.items():
            monkeypatch.setenv(f"OS_NOVA__{name.upper()}", str(value))

    return set_options


@pytest.fixture
def nova(listening, world, configure):
    """The Nova of `cloud`, with [nova] set to log in through Keystone. Host c is in cell2."""
    url, current = listening
    current[:] = [nova := NovaApi(world.seconds)]
    nova.url = url
    for host, cell in zip("abc", ("cell1", "cell1", "cell2"), strict=True):
        nova.hypervisor(host, cell)
    configure(auth_type="v3password", auth_url=f"{url}/v3", user_id="admin", password=PASSWORD)
    return nova


@pytest.fixture
def audit(world, cloud, nova):
    """Runs `audit --fix`, and gives {name: kind}. Just the leaks must be freed."""

    def run(*names):
        by_id = {uuid_of(each): each for each in names}
        held = {each for each in names if cloud.consumer(each)["allocations"]}
        run.findings = world.admin.audit(fix=True).findings
        found = {by_id.get(each.subject, each.subject): each.kind for each in run.findings}
        leaks = {name for name, kind in found.items() if kind == "leaked-allocation"}
        assert {each for each in held if not cloud.consumer(each)["allocations"]} == leaks
        return {name: kind.removesuffix("-allocation") for name, kind in found.items()}

    return run
