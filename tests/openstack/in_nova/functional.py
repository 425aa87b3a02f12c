"""Runs tests that use Nova's PlacementFixture against a running server, with GroupFilter on.

    python -m tests.openstack.in_nova.functional URL RESULTS NAME...

It empties that server before each test. RESULTS gets a line of JSON for each test.
"""

import nova.tests.functional  # isort: skip  (It must choose Nova's kind of threads first.)

import gc
import json
import sys
import time
import unittest

import fixtures
import requests
from nova.scheduler import host_manager
from nova.tests.functional import integrated_helpers
from placement.tests.functional.fixtures import placement

from reserver.nova import GroupFilter

ADMIN = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.39"}


def empty(url):
    def call(method, path):
        response = requests.request(method, url + path, headers=ADMIN)
        response.raise_for_status()
        return response.json() if response.content else None

    providers = call("GET", "/resource_providers")["resource_providers"]
    parents = {each["uuid"]: each["parent_provider_uuid"] for each in providers}
    while parents:
        for leaf in parents.keys() - parents.values():
            for consumer in call("GET", f"/resource_providers/{leaf}/allocations")["allocations"]:
                call("DELETE", f"/allocations/{consumer}")
            call("DELETE", f"/resource_providers/{leaf}")
            del parents[leaf]
    for name in call("GET", "/traits?name=startswith:CUSTOM_")["traits"]:
        call("DELETE", f"/traits/{name}")
    for each in call("GET", "/resource_classes")["resource_classes"]:
        if each["name"].startswith("CUSTOM_"):
            call("DELETE", f"/resource_classes/{each['name']}")


def use_server(url):
    def set_up(fixture):
        fixtures.Fixture.setUp(fixture)
        empty(url)
        fixture.endpoint = url

    placement.PlacementFixture.setUp = set_up


def add_filter():
    """Tests set `enabled_filters` for themselves, so a setting would not last."""
    choose = host_manager.HostManager._choose_host_filters
    host_manager.HostManager._choose_host_filters = lambda *args: [*choose(*args), GroupFilter()]


def wait_longer():
    """Nova's tests wait five seconds for a server, which is too little on a busy machine."""
    helpers = integrated_helpers.InstanceHelperMixin
    wait = helpers._wait_for_server_parameter

    def patient(test, server, expected_params, max_retries=10, *args, **kwargs):
        return wait(test, server, expected_params, max_retries * 4, *args, **kwargs)

    helpers._wait_for_server_parameter = patient


def cases(suite):
    for each in suite:
        yield from cases(each) if isinstance(each, unittest.TestSuite) else [each]


def outcome(test):
    result, started = unittest.TestResult(), time.monotonic()
    test.run(result)
    problems = [text for _, text in result.errors + result.failures]
    problems += ["Nova expects this test to fail." for _ in result.unexpectedSuccesses]
    return {
        "name": test.id().removeprefix(f"{nova.tests.functional.__name__}."),
        "outcome": "failed" if problems else "skipped" if result.skipped else "passed",
        "seconds": round(time.monotonic() - started, 1),
        "detail": "\n".join(problems),
    }


def main(url, results, *names):
    use_server(url)
    add_filter()
    wait_longer()
    gc.freeze()  # The collector would otherwise walk all of Nova's modules again and again.
    tests = list(cases(unittest.defaultTestLoader.loadTestsFromNames(names)))
    with open(results, "w") as file:
        while tests:  # A test that has run holds much memory.
            print(json.dumps(outcome(tests.pop(0))), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
