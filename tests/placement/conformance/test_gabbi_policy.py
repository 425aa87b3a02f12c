"""Placement's 459 gabbi cases for policy and CORS. Each fixture needs its own settings."""

import json

import pytest

from tests.placement.conformance import gabbi_cases
from tests.placement.conformance.gabbi_cases import OLD_DEFAULTS

CORS = {"allowed_origin": "http://valid.example.com", "allow_headers": "openstack-api-version"}


@pytest.mark.parametrize(
    ("fixture", "settings", "count"),
    [
        ("SecureRBACPolicyFixture", {}, 268),
        ("LegacyRBACPolicyFixture", OLD_DEFAULTS, 146),
        ("CORSFixture", OLD_DEFAULTS | {"cors": CORS}, 4),
    ],
)
def test_the_cases_for_these_settings(tmp_path, fixture, settings, count):
    with gabbi_cases.serving(tmp_path, settings) as server:
        gabbi_cases.check(server.url, fixture, count)


def test_the_cases_for_a_policy_file_that_opens_each_of_placements_rules(tmp_path):
    names = gabbi_cases.in_placements_environment(
        "-c",
        "import json, placement.policies as p; print(json.dumps([r.name for r in p.list_rules()]))",
    )
    file = tmp_path / "policy.yaml"
    file.write_text(json.dumps({name: "@" for name in names if name.startswith("placement:")}))
    settings = {"oslo_policy": OLD_DEFAULTS["oslo_policy"] | {"policy_file": file}}
    with gabbi_cases.serving(tmp_path, settings) as server:
        gabbi_cases.check(server.url, "OpenPolicyFixture", 41)
