"""The RPC API, as other services call it."""

import contextlib
import socket

import oslo_messaging as messaging
import pytest
from oslo_config import cfg

from reserver.client import Client
from reserver.errors import BadInput, NotFound, Unavailable
from reserver.rpc.rabbit.settings import with_metrics_options
from tests.integration.cloud import QUICK, hosts, running

ONE = {"resources": {"VCPU": 1}}
RABBIT = "oslo_messaging_rabbit"
QUORUM = {"rabbit_quorum_queue": True, "rabbit_transient_quorum_queue": True}


@contextlib.contextmanager
def serving(folder, settings=QUICK):
    with running(folder, settings) as cloud:
        cloud.ready(cloud.worker(), cloud.compute("agent", hosts("h")))
        yield cloud


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("cloud")) as cloud:
        yield cloud


@contextlib.contextmanager
def own_transport(cloud, settings=None):
    options = cfg.ConfigOpts()
    options([f"--config-file={cloud.config(settings)}"])
    transport = messaging.get_rpc_transport(with_metrics_options(options))
    try:
        yield transport
    finally:
        transport.cleanup()


def boots_with_a_bare_client(cloud, settings=None):
    with own_transport(cloud, settings) as transport:
        target = messaging.Target(topic="reserver", version="1.0")
        reply = messaging.get_rpc_client(transport, target, retry=1).call({}, "boot", request=ONE)
    (instance,) = reply["instances"]
    assert (reply["state"], instance["state"]) == ("committed", "running")
    assert {each["instance"]: each["state"] for each in cloud.guests()}[instance["id"]] == "running"


@pytest.mark.parametrize("options", [{}, QUORUM], ids=["default", "quorum"])
def test_a_bare_client_boots(cloud, options):
    boots_with_a_bare_client(cloud, {RABBIT: options})


def test_a_bare_client_boots_where_all_use_quorum_queues(tmp_path):
    with serving(tmp_path, QUICK | {RABBIT: QUORUM}) as cloud:
        boots_with_a_bare_client(cloud)


def test_a_client_borrows_a_services_transport_and_leaves_it_open(cloud):
    with own_transport(cloud) as transport:
        with Client(transport) as client:
            hold = client.reserve(ONE)
        with Client(transport) as client:
            assert client.commit(hold.id).instances[0].state == "running"


@pytest.mark.parametrize("borrowed", [False, True])
def test_errors_arrive_as_reservers_own_on_one_line(cloud, borrowed):
    with contextlib.ExitStack() as stack:
        if borrowed:
            client = Client(stack.enter_context(own_transport(cloud)))
        else:
            client = cloud.client({"database": {"connection": None}})
        for kind, word, call in [
            (BadInput, "colour", lambda: client.boot(ONE | {"colour": "red"})),
            (BadInput, "VCPU", lambda: client.boot({"resources": {"VCPU": -1}})),
            (BadInput, "cannot be sent", lambda: client.boot({"resources": object()})),
            (NotFound, "nothing", lambda: client.show("nothing")),
            (NotFound, "nowhere", lambda: client.host_show("nowhere")),
        ]:
            with pytest.raises(kind, match=word) as raised:
                call()
            assert type(raised.value) is kind
            assert "\n" not in str(raised.value)


def test_with_the_bus_down_calls_fail_and_an_operator_can_still_read(cloud, caplog):
    boot = cloud.client().boot(ONE)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and never listening
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        client = cloud.client({"DEFAULT": {"transport_url": f"rabbit://me:hunter2@{place}/"}})
        with pytest.raises(Unavailable, match=place) as raised:
            client.boot(ONE)
        assert "hunter2" not in str(raised.value) + caplog.text
        assert "\n" not in str(raised.value)
        assert boot.id in [each.id for each in client.list()]
        assert client.show(boot.id).state == "committed"
        assert client.audit().findings == ()


def test_embedded_mode_only_reads_hosts_that_bus_agents_serve(cloud):
    boot = cloud.client().boot(ONE)
    no_bus = {"DEFAULT": {"transport_url": None}}
    embedded, guests = cloud.client(no_bus), cloud.guests()
    for act in (
        lambda: embedded.boot(ONE),
        lambda: embedded.instance_release(boot.instances[0].id),
    ):
        with pytest.raises(BadInput, match="transport_url"):
            act()
    assert cloud.start("once", "reserver-cleanup", "--once", settings=no_bus).wait() == 2
    assert embedded.show(boot.id).instances[0].state == "running"
    assert cloud.guests() == guests
