"""Keys, user data and tags in a request; a resize to a flavor; and agents of release 0.1.0."""

import logging

import msgspec
import pytest

from reserver.errors import BadInput, Refused
from reserver.model import limits
from tests import keys
from tests.world import flat, vcpu

SECRET = "#cloud-config\npassword: s3cret\n"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"ssh_keys": ["s3cret"]}, r"ssh_keys\[0\]: is not an OpenSSH public key"),
        ({"ssh_keys": [keys.PUBLIC, keys.PUBLIC[:50]]}, r"ssh_keys\[1\]: is not an OpenSSH"),
        ({"ssh_keys": [keys.PUBLIC.replace("ssh-ed25519", "ssh-rsa")]}, "is not an OpenSSH"),
        ({"ssh_keys": [keys.PRIVATE]}, "is a private key"),
        ({"ssh_keys": [f"{keys.PUBLIC}\ns3cret"]}, "has several lines"),
        ({"ssh_keys": keys.PUBLIC}, "ssh_keys: expected array"),
        (
            {"user_data": SECRET + "é" * 2**15},
            "user_data: is 65,567 bytes long; the limit is 65,536",
        ),
        ({"user_data": SECRET + "\0"}, "user_data: holds a NUL"),
        ({"user_data": "---\n#cloud-config\na: s3cret"}, "user_data: .* not its first line"),
        ({"user_data": "# s3cret\r\n#cloud-config\r\n"}, "user_data: .* not its first line"),
        ({"tags": {"a=b": "c"}}, "tags: the key 'a=b' must not hold '='"),
        ({"tags": {"a": 1}}, "tags.*expected str"),
        ({"tags": dict.fromkeys(map(str, range(51)), "")}, "tags: has 51 entries"),
        ({"resources": {"GPU": 1}}, "unknown resource class 'GPU'"),
    ],
)
def test_bad_input_is_refused_by_name_before_anything_is_held(make_world, fields, words):
    world = make_world(flat(4))
    with pytest.raises(BadInput, match=words) as error:
        world.client.boot(vcpu() | fields)
    assert ("s3cret" in str(error.value), "AAAA" in str(error.value).replace("AAAA...", "")) == (
        False,
        False,
    )
    assert world.admin.list() == []


def test_user_data_reaches_the_host_and_no_result_log_or_notification(make_world, caplog):
    caplog.set_level(logging.NOTSET)
    world = make_world(flat(2, 2))
    world.workers[0].ledger.notifies = True
    request, client = (
        vcpu(2, name="vm", key="k", user_data=SECRET, ssh_keys=[keys.PUBLIC]),
        world.client,
    )
    world.hypervisor.broken.add(("a", "prepare"))
    results = [
        client.boot(request),
        client.explain(request | {"count": 3}),
        client.instance_move("vm"),
    ]
    results += [client.instance_list(), client.list(), client.host_show("b"), client.overview()]
    with pytest.raises(BadInput, match="differs in user_data") as error:
        client.boot(request | {"user_data": SECRET * 2})
    seeds = [each.seed.user_data for each in world.sent if each.state == "prepared" and each.seed]
    assert seeds == [SECRET] * 2
    notices = world.store.sql.execute("SELECT payload FROM notices").fetchall()
    assert len(notices) > 5
    for text in (msgspec.json.encode(results), error.value, notices, caplog.text, world.sent):
        assert "s3cret" not in str(text)


def test_a_list_has_those_with_every_tag_however_the_pages_fall(make_world, monkeypatch):
    world = make_world(flat(100))
    monkeypatch.setattr(limits, "BATCH", 2)
    tags = [
        {"name": "x", "100%": "_"},
        {},
        {},
        {"name": "x"},
        {"name": "xy"},
        {"name": "x", "e": ""},
    ]
    ids = [world.client.boot(vcpu(name="x", tags=each)).instances[0].id for each in tags]
    for wanted, numbers in ({"name": "x"}, [0, 3, 5]), (tags[0], [0]), ({"e": ""}, [5]):
        assert [each.id for each in world.admin.instance_list(tags=wanted)] == [
            ids[n] for n in numbers
        ]


def test_a_resize_takes_a_flavors_whole_size_and_keeps_the_boots_own_traits(make_world):
    def host(name, *traits):
        return {"name": name, "inventory": {"VCPU": 9, "DISK_GB": 9}, "traits": traits}

    world = make_world(
        [
            host("a", "CUSTOM_OLD", "CUSTOM_OWN"),
            host("b", "CUSTOM_NEW"),
            host("c", "CUSTOM_NEW", "CUSTOM_OWN"),
        ]
    )
    old = {"name": "old", "resources": {"VCPU": 1, "DISK_GB": 1}, "traits": ["CUSTOM_OLD"]}
    new = {"name": "new", "resources": {"VCPU": 4}, "traits": ["CUSTOM_NEW"]}
    world.admin.flavor_import({"flavors": [old, new]})
    world.client.boot({"flavor": "old", "name": "vm", "traits": ["CUSTOM_OWN"]})
    with pytest.raises(BadInput, match="no flavor is named 'typo'"):
        world.client.instance_resize("vm", flavor="typo")
    (resized,) = world.client.instance_resize("vm", {"VCPU": 5}, flavor="new").instances
    assert resized.allocations == {"c": {"VCPU": 5}}


def test_what_an_agent_of_release_0_1_0_cannot_do_goes_elsewhere_or_is_refused(make_world):
    world = make_world(flat(9, 2))
    world.client.boot(vcpu(name="there", host="a"))
    world.store.sql.execute(
        "UPDATE hosts SET location = NULL, shape = 1, rev = rev + 1 WHERE id = 'a'"
    )
    world.mute.add("a")  # or it would register again
    client, old = world.client, "a has an agent of release 0.1.0, which cannot"
    assert client.boot(vcpu(2, name="vm", user_data=SECRET)).instances[0].host == "b"
    assert f"{old} pass on ssh_keys" in client.boot(vcpu(ssh_keys=[keys.PUBLIC])).reason
    assert not client.explain(vcpu(user_data=SECRET)).fits
    assert f"{old} keep the guest's UUID" in client.instance_move("vm").failed[0].reason
    assert "cannot move a guest live" in client.instance_move("there", live=True).failed[0].reason
    for method in (client.instance_stop, client.instance_reboot, client.instance_log):
        with pytest.raises(Refused, match=r"the agent on a is of release 0\.1\.0"):
            method("there")
