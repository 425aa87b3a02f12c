import contextlib
import logging
import uuid

import pytest

from reserver.errors import BadInput
from reserver.ledger import migrate
from reserver.ledger.database import Database
from reserver.ledger.store import Ledger
from reserver.placement.routes import Api
from tests import services

GLOBAL_ID = "req-6249838a-0c35-4d26-aec2-c1ca9daa7bad"


def claim(call):
    provider = call(method="POST", body={"name": "node"}).json["uuid"]
    inventory = {"resource_provider_generation": 0, "inventories": {"VCPU": {"total": 4}}}
    call(f"/resource_providers/{provider}/inventories", method="PUT", body=inventory)
    body = {"allocations": {provider: {"resources": {"VCPU": 1}}}, "consumer_generation": None}
    body |= {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE"}
    path = f"/allocations/{uuid.uuid4()}"
    assert call(path, method="PUT", body=body).status_int == 204


def test_each_call_has_an_id_of_its_own(make_app):
    call = make_app()
    ids = {call(x_openstack_request_id=GLOBAL_ID).headers["x-openstack-request-id"] for _ in "ab"}
    assert len(ids - {GLOBAL_ID}) == 2


@pytest.mark.parametrize(("given", "taken"), [(GLOBAL_ID, GLOBAL_ID), (f"{GLOBAL_ID}x", None)])
def test_only_a_well_formed_global_id_is_taken(make_app, monkeypatch, given, taken):
    seen, real = [], Api.__call__

    def spy(api, environ, start):
        seen.append(environ.get("openstack.global_request_id"))
        return real(api, environ, start)

    monkeypatch.setattr(Api, "__call__", spy)
    make_app()(x_openstack_request_id=given)
    assert seen == [taken]


def test_the_log_line_keeps_a_callers_text_as_text(make_app, caplog):
    caplog.set_level(logging.INFO)
    make_app()("/a%0Ab%1B?c=d")
    assert '"GET /a%0Ab%1B?c=d" status: 404 len: ' in caplog.messages[-1]
    assert "microversion: 1.39" in caplog.messages[-1]


def test_an_unexpected_error_shows_only_in_the_log(make_app, monkeypatch, caplog):
    call = make_app({"placement_api": {"threads": 1}})
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "read", lambda *_: {}["a secret"])
        response = call()
    assert response.json["errors"][0]["status"] == response.status_int == 500
    assert "a secret" in caplog.text
    assert "a secret" not in response.text
    assert call().status_int == 200


def test_a_body_may_be_as_large_as_the_limit(make_app):
    call = make_app({"placement_api": {"max_request_body_size": 100}})
    assert call(method="POST", body=b'{"name": "a"}'.ljust(100)).status_int == 200
    (error,) = call(method="POST", body=b'{"name": "b"}'.ljust(101)).json["errors"]
    assert error["status"] == 413
    assert "larger than 100 bytes" in error["detail"]


@pytest.mark.parametrize("behind_proxy", [True, False])
def test_a_proxys_headers_count_only_when_enabled(make_app, behind_proxy):
    call = make_app({"oslo_middleware": {"enable_proxy_headers_parsing": behind_proxy}})
    proxy = {"forwarded": "proto=https;host=cloud.test", "x_forwarded_prefix": "/placement"}
    location = call(method="POST", body={"name": "a"}, **proxy).location
    base = "https://cloud.test/placement" if behind_proxy else "http://localhost"
    assert location.startswith(f"{base}/resource_providers/")


def test_cors_answers_a_preflight_without_a_token_and_marks_refusals(make_app):
    origin, allowed = "http://horizon.test", "Access-Control-Allow-Origin"
    call = make_app({"cors": {"allowed_origin": origin}})
    asked = {
        "access_control_request_method": "PUT",
        "access_control_request_headers": "x-auth-token",
    }
    preflight = call(token=None, method="OPTIONS", origin=origin, **asked)
    assert (preflight.status_int, preflight.headers[allowed]) == (200, origin)
    assert call(token=None, origin=origin).headers[allowed] == origin
    assert allowed not in call(origin="http://other.test").headers
    assert allowed not in make_app()(origin=origin).headers


@pytest.mark.parametrize(
    ("section", "option"),
    [
        ("cors", "max_age"),
        ("oslo_middleware", "enable_proxy_headers_parsing"),
        ("oslo_policy", "enforce_new_defaults"),
    ],
)
def test_a_librarys_bad_option_is_named(make_app, section, option):
    with pytest.raises(BadInput, match=option):
        make_app({section: {option: "perhaps"}})


def test_a_ledger_without_tables_gives_503_until_it_is_upgraded(make_app, tmp_path, caplog):
    with services.database("postgresql", tmp_path) as url:
        call = make_app({"database": {"connection": url}})
        assert "run `reserver db upgrade`" in caplog.text
        caplog.clear()
        (error,) = call().json["errors"]
        assert "run `reserver db upgrade`" in caplog.text
        assert (error["status"], call("/").status_int) == (503, 200)
        migrate.upgrade(url)
        assert call().status_int == 200


@pytest.mark.parametrize("bus", ["rabbit://127.0.0.1/unused", ""])
def test_notifications_are_stored_if_there_is_a_bus_for_them(make_app, tmp_path, caplog, bus):
    url = f"sqlite:///{tmp_path}/ledger.sqlite"
    settings = {"DEFAULT": {"transport_url": bus}, "notifications": {"enabled": True}}
    claim(make_app(settings | {"database": {"connection": url}}))
    with contextlib.closing(Ledger(Database(url))) as ledger:
        stored = ledger.read(lambda reader: reader.due_notifications(reader.now(), 10))
    assert bool(stored) == bool(bus) == ("has no effect" not in caplog.text)
