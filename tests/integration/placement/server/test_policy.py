import json
import os
import subprocess

import pytest

from reserver.errors import BadInput, Forbidden
from reserver.placement.server import policy
from reserver.worker.api.policy import Policy as WorkerPolicy
from tests import services
from tests.integration.cloud import until
from tests.placement.server import VENV

DESCRIBE = (
    "{r.name: [r.check_str, r.scope_types, r.deprecated_rule and "
    "[r.deprecated_rule.name, r.deprecated_rule.check_str] or None] for r in rules}"
)


@pytest.fixture
def with_file(make_app, tmp_path):
    def make(text):
        (tmp_path / "rules.yaml").write_text(text)
        return make_app({"oslo_policy": {"policy_file": "rules.yaml"}})

    return make


def test_the_rules_are_those_of_a_real_placement():
    if not (VENV / "bin/python").exists():
        services.missing(f"no Placement in {VENV}")
    script = "import json; from placement import policies; rules = policies.list_rules(); "
    theirs = subprocess.check_output(
        [VENV / "bin/python", "-c", f"{script}print(json.dumps({DESCRIBE}))"]
    )
    assert eval(DESCRIBE, {"rules": policy.default_rules()}) == json.loads(theirs)


def test_a_reader_sees_the_usage_of_their_own_project_only(make_app):
    call = make_app()
    assert call("/usages?project_id=p1", "ann:p1", x_roles="reader").status_int == 200
    refused = call("/usages?project_id=p2", "ann:p1", x_roles="reader")
    assert refused.status_int == 403
    assert "Policy does not allow placement:usages to be performed." in refused.text


@pytest.mark.parametrize(("new_defaults", "status"), [(True, 403), (False, 400)])
def test_only_the_old_defaults_let_an_admin_reshape(make_app, new_defaults, status):
    call = make_app({"oslo_policy": {"enforce_new_defaults": new_defaults}})
    assert call("/reshaper", method="POST", body={}).status_int == status


def test_one_file_serves_placement_and_the_workers(with_file, tmp_path):
    call = with_file(
        '"default": "!"\n"admin_or_service_api": "role:ops"\n"reserver:audit": "role:auditor"\n'
        '"placement:traits:list": "rule:admin_api"\n'
    )
    assert [call(x_roles=role).status_int for role in ("ops", "admin")] == [200, 403]
    assert call("/traits").status_int == 200
    worker = WorkerPolicy([tmp_path / "reserver.conf"], ["audit", "boot"])
    assert worker.project_of({"project_id": "p", "roles": ["auditor"]}, "audit") == ("p", True)
    with pytest.raises(Forbidden):
        worker.project_of({"project_id": "p", "roles": ["ops"]}, "audit")


def test_an_edited_file_takes_effect_unless_it_is_broken(with_file, tmp_path, caplog):
    def edit(text, later):
        file = tmp_path / "rules.yaml"
        file.write_text(text)
        os.utime(file, (0, file.stat().st_mtime + later))

    call = with_file('"placement:resource_providers:list": "@"')
    assert call(token="ann").status_int == 200
    edit('"placement:resource_providers:list": "role:ops"', 10)
    until(lambda: call(token="ann").status_int == 403, 10)
    edit("{", 20)
    assert [call(x_roles=role).status_int for role in ("ops", "admin")] == [200, 403]
    assert "the earlier rules stay in force" in caplog.text


def test_a_missing_or_broken_file_is_refused_at_the_start(make_app, with_file):
    with pytest.raises(BadInput, match="policy_file: there is no file gone"):
        make_app({"oslo_policy": {"policy_file": "gone"}})
    for text in "{", "- a list":
        with pytest.raises(BadInput, match="policy_file"):
            with_file(text)


def test_a_misspelt_rule_is_pointed_out(with_file, caplog):
    assert with_file('"placement:trait:list": "!"')("/traits").status_int == 200
    assert "did you mean" in caplog.text
