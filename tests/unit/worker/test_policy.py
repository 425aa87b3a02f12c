"""What a request context may see and do, and what an overloaded worker does."""

import pytest
from oslo_context.context import RequestContext

from reserver.client import Client
from reserver.errors import BadInput, Forbidden, NotFound, Unavailable
from reserver.model import limits
from reserver.worker.api import methods, policy
from tests.world import flat, vcpu


def caller(world, project, *roles):
    context = RequestContext(user_id="u", project_id=project, roles=[*roles], overwrite=False)
    return Client(world.workers[0], context)


def test_a_project_sees_and_changes_only_its_own(make_world):
    world = make_world(flat(8))
    mine, theirs = caller(world, "p", "member"), caller(world, "q", "member")
    hold, booted = mine.reserve(vcpu(key="k")), mine.boot(vcpu(name="vm"))
    assert (hold.project, mine.show("k").id) == ("p", hold.id)
    assert (theirs.list(), theirs.instance_list(), theirs.quota_show().used) == ([], [], {})
    for act in (theirs.show, theirs.commit, theirs.confirm, theirs.cancel, theirs.retry):
        for id in (hold.id, hold.id[:8], "k"):
            with pytest.raises(NotFound):
                act(id)
    for act in (theirs.instance_show, theirs.instance_release):
        with pytest.raises(NotFound):
            act(booted.instances[0].id)
    for method in ("wait_many", "show_many"):
        with pytest.raises(NotFound):
            world.workers[0].call({"project_id": "q"}, method, {"ids": [hold.id]})
    assert theirs.boot_many([vcpu(key="k")])[0].id != hold.id
    assert world.admin.show(hold.id) == hold


def test_naming_another_project_is_forbidden(make_world):
    member = caller(make_world(flat(8)), "p")
    for act in (
        lambda: member.boot(vcpu(project="q")),
        lambda: member.replay([vcpu(project="q")]),
        lambda: member.list(project="q"),
        lambda: member.quota_show("q"),
    ):
        with pytest.raises(Forbidden, match="'q'"):
            act()


def test_fleet_quota_and_fence_calls_need_the_admin_role(make_world):
    world = make_world(flat(8))
    rules = policy.default_rules(methods.METHODS)
    for_admins = {name for name in methods.METHODS if rules[f"reserver:{name}"] != "@"}
    assert {"fleet_import", "quota_set", "host_fence", "evacuate", "audit"} <= for_admins
    for method in for_admins:
        with pytest.raises(Forbidden):
            world.workers[0].call({"project_id": "p", "roles": ["member"]}, method, {})
    with pytest.raises(Forbidden, match="names no project"):
        caller(world, None, "member").list()

    caller(world, "p").boot(vcpu())
    admin = caller(world, "ops", "admin")
    assert admin.host_fence("a").status == "fenced"
    assert [each.project for each in admin.list()] == ["p"]


def test_a_policy_file_overrides_the_defaults(tmp_path):
    (tmp_path / "policy.yaml").write_text('"reserver:host_list": "role:reader"\n')
    config = tmp_path / "reserver.conf"
    config.write_text(f"[oslo_policy]\npolicy_file = {tmp_path / 'policy.yaml'}\n")
    with Client.from_config(config, context={"project_id": "p", "roles": ["reader"]}) as client:
        assert client.host_list() == []
        with pytest.raises(Forbidden):
            client.fleet_export()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "there is no file"),
        ('"reserver:capcity": "role:admin"', "did you mean reserver:capacity"),
        ("{", "policy_file"),
        ("- a list", "policy_file"),
    ],
)
def test_a_faulty_policy_file_leaves_no_call_open(tmp_path, text, words):
    if text:
        (tmp_path / "policy.yaml").write_text(text)
    config = tmp_path / "reserver.conf"
    config.write_text(f"[oslo_policy]\npolicy_file = {tmp_path / 'policy.yaml'}\n")
    with Client.from_config(config, context={"project_id": "p"}) as client:
        for _ in range(2):
            with pytest.raises(BadInput, match=words):
                client.capacity(vcpu())


@pytest.mark.parametrize("context", [{"project_id": ""}, {"project_name": "p"}, {"user_name": "u"}])
def test_a_context_that_names_someone_badly_is_not_the_operator(make_world, context):
    with pytest.raises(Forbidden):
        make_world().workers[0].call(context, "quota_show", {"project": "q"})


def test_an_overloaded_worker_refuses_new_work_until_it_has_room(make_world, monkeypatch):
    monkeypatch.setattr(limits, "FLOWS", 3)
    world = make_world(flat(8))
    world.deaf.add("a")
    world.at_once([vcpu()] * 3)
    with pytest.raises(Unavailable, match="try again later"):
        world.client.boot(vcpu())
    world.deaf.clear()
    assert world.client.boot(vcpu()).state == "committed"
    assert len(world.admin.list()) == 4


def test_a_full_queue_refuses_another(make_world, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED", 2)
    world = make_world(flat(1))
    world.at_once([vcpu(2, queue_for=60)] * 2)
    with pytest.raises(Unavailable, match="already wait"):
        world.client.boot(vcpu(2, queue_for=60))
