"""What the `reserver` command tells an operator about a real Nova."""

from tests.integration.cloud import until
from tests.openstack.cloud.nova import MOVES


def test_the_views_show_servers_and_a_migration(nova, placement):
    group, hosts = nova.members(2)
    server = next(iter(hosts))
    with nova.disabled(hosts[server]):
        nova.act(server, *MOVES["migrate"])
        nova.finished(server)
    _, target = nova.settled()[server]
    (migration,) = nova.call("GET", f"/os-migrations?instance_uuid={server}")["migrations"]

    listed = placement.reserver("instance", "list")
    assert {each["id"]: each["host"] for each in listed} == {
        **hosts,
        server: target,
        migration["uuid"]: hosts[server],
    }
    consumer = placement.reserver("instance", "show", server)["consumer"]
    assert (consumer["group"], consumer["migrations"]) == (group, [migration["uuid"]])

    request = nova.latest_request(server)
    shown = placement.reserver("show", request)
    assert shown["state"] == "committed"
    assert [(each["id"], each["host"]) for each in shown["instances"]] == [(server, target)]
    made = {each["id"] for each in placement.reserver("list") if each["request_id"] == request}
    assert made == {shown["id"], *shown["related"]}
    assert placement.reserver("audit") == {"findings": []}
    nova.confirm(server)


def test_no_valid_host_is_explained_under_novas_request_id(nova, placement):
    flavor = {"id": "huge", "name": "huge", "vcpus": 100_000, "ram": 512, "disk": 1}
    nova.call("POST", "/flavors", {"flavor": flavor})
    with nova.disabled("host1"):
        shown = explanation(nova, placement, nova.boot(flavor="huge"))
    assert shown["cause"] == "no-capacity"
    assert "1 host disabled" in shown["reason"]
    assert "5 hosts with no room for VCPU=100000" in shown["reason"]


def test_a_boot_that_only_the_ledger_refused_names_the_group(nova, placement):
    group, hosts = nova.members(5)
    (free,) = placement.providers().keys() - hosts.values()
    nova.relay.reset()
    # Nova's own filter takes that host for free until its compute has taken the sixth server.
    with nova.daemons[free].frozen():
        nova.boot(group)
        nova.relay.wait_for(1)
        shown = explanation(nova, placement, nova.boot(group))
    assert shown["cause"] == "refused"
    assert f"anti-affinity group {group}" in shown["reason"]
    assert free in shown["reason"]


def explanation(nova, placement, server):
    def fault():
        return nova.call("GET", f"/servers/{server}")["server"].get("fault")

    def is_recorded():
        reverted = placement.reserver("list", "--state", "reverted")
        return any(each["request_id"] == request for each in reverted)

    assert "No valid host" in until(fault, 240, "the boot to fail")["message"]
    request = nova.latest_request(server)
    until(is_recorded, 240, "the record of the failure")
    return placement.reserver("show", request)
