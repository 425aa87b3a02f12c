import logging

import pytest

from reserver.errors import BadInput
from tests.integration.placement.server import keystone as stand_in


@pytest.fixture
def keystone():
    with stand_in.running() as server:
        yield server


def error(response):
    (only,) = response.json["errors"]
    assert only["status"] == response.status_int
    assert only["request_id"] == response.headers["x-openstack-request-id"]
    return only["status"]


def test_the_roles_and_scope_of_a_token_decide(make_app, keystone):
    call = make_app(keystone.settings())
    assert call(token=keystone.issue("admin")).json == {"resource_providers": []}
    assert call(token=keystone.issue("service")).status_int == 200
    assert error(call(token=keystone.issue("member", "reader"))) == 403
    assert error(call(token=keystone.issue("admin", system={"all": True}))) == 403


@pytest.mark.parametrize("delay", [False, True])
def test_a_call_without_a_valid_token_is_told_where_to_get_one(make_app, keystone, delay):
    call = make_app(keystone.settings(delay_auth_decision=delay))
    claimed = {"x_user_id": "admin", "x_roles": "admin", "x_identity_status": "Confirmed"}
    for token in None, "admin", keystone.issue("admin", expires="2001"):
        response = call(token=token, accept=None, **claimed)
        assert error(response) == 401
        assert response.headers.getall("WWW-Authenticate") == [f'Keystone uri="{keystone.url}"']


def test_headers_add_no_role_to_a_valid_token(make_app, keystone):
    call = make_app(keystone.settings())
    assert error(call(token=keystone.issue("member"), x_roles="admin")) == 403


def test_the_version_document_needs_no_token(make_app, keystone):
    assert "versions" in make_app(keystone.settings())("/", token=None).json
    assert "versions" in make_app()("/", token=None).json


def test_keystone_is_asked_once_for_a_token(make_app, keystone):
    call, token = make_app(keystone.settings()), keystone.issue("admin")
    assert [call(token=token).status_int for _ in range(3)] == [200] * 3
    assert keystone.validations == 1


def test_a_memcached_that_is_down_only_costs_time(make_app, keystone, tmp_path):
    call = make_app(keystone.settings(memcached_servers=f"unix:{tmp_path}/none"))
    assert call(token=keystone.issue("admin")).status_int == 200


def test_the_access_rules_of_an_application_credential_hold(make_app, keystone):
    rules = [{"service": "placement", "method": "GET", "path": "/resource_providers"}]
    token = keystone.issue("admin", application_credential={"id": "c", "access_rules": rules})
    call = make_app(keystone.settings())
    assert (call(token=token).status_int, error(call("/traits", token))) == (200, 401)


def test_a_failing_keystone_gives_503_until_it_is_back(make_app, keystone):
    call, token = make_app(keystone.settings()), keystone.issue("admin")
    keystone.broken = True
    assert (error(call(token=token)), error(call(token=None))) == (503, 401)
    keystone.broken = False
    assert call(token=token).status_int == 200


@pytest.mark.parametrize("wrong", [{"password": "wrong"}, {"region_name": "nowhere"}])
def test_a_wrong_service_account_gives_503(make_app, keystone, wrong):
    assert error(make_app(keystone.settings(**wrong))(token=keystone.issue("admin"))) == 503


def test_no_token_or_password_is_logged(make_app, keystone, caplog):
    caplog.set_level(logging.DEBUG)
    call = make_app(keystone.settings())
    call(token=keystone.issue("admin"))
    call(token="secret-token-unknown")
    assert "status: 401" in caplog.text
    assert "secret-token" not in caplog.text
    assert stand_in.PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({}, "auth_type: is not set"),
        ({"auth_type": "pasword"}, "pasword could not be found"),
        ({"auth_type": "password"}, "auth_url"),
        ({"auth_type": "password", "auth_url": "u", "password": "a$hush"}, "write a $ as $$"),
        ({"token_cache_time": "soon"}, "token_cache_time"),
    ],
)
def test_keystone_must_be_set_up(make_app, section, words):
    with pytest.raises(BadInput, match=r"^\[keystone_authtoken\]") as raised:
        make_app({"placement_api": {"auth_strategy": "keystone"}, "keystone_authtoken": section})
    assert words in str(raised.value)
    assert "hush" not in str(raised.value)


def test_noauth2_believes_the_caller(make_app):
    call = make_app()
    assert error(call(token=None)) == 401
    assert error(call(token="ann")) == 403
    assert call(token="admin:any").status_int == 200
    assert call(token="ann", x_roles="reader,service").status_int == 200
    assert error(call(token="admin", x_roles="member")) == 403
    assert error(call(token="admin", openstack_system_scope="all")) == 403
