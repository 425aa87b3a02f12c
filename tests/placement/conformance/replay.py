"""Runs Placement's gabbi cases against a server, which it EMPTIES.

This runs in Placement's environment, as `python -m tests.placement.conformance.replay URL PATTERN`.
It takes the files whose fixture's name matches, and prints as JSON each case's name and its
error, which is null if it passed.
"""

import collections
import functools
import json
import logging
import os
import re
import sys
import unittest
import uuid
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import webob
import yaml
from gabbi import handlers, suitemaker
from placement import deploy
from placement.tests.functional.fixtures import gabbits

from tests.placement.conformance import calls

FILES = Path(gabbits.__file__).parents[1] / "gabbits"
# The last microversion at which a consumer needs no type, as the fixtures' consumers have none.
VERSION = 37


@functools.cache
def fixture(name):
    """The variables that a fixture gives its cases, and the calls that make its data.

    A fixture writes straight to Placement's tables, so it runs on a Placement in memory.
    """
    headers = calls.HEADERS | {"OpenStack-API-Version": f"placement 1.{VERSION}"}
    running, before = getattr(gabbits, name)(), dict(os.environ)
    running.start_fixture()
    try:
        application = deploy.loadapp(gabbits.CONF)

        def get(path):
            return webob.Request.blank(path, headers=headers).get_response(application).json

        variables = dict(os.environ.items() - before.items())
        return variables, list(calls_that_copy(get))
    finally:
        running.stop_fixture()
        os.environ.clear()
        os.environ.update(before)


def with_new_uuids(data):
    """Just as if the fixture had run again."""
    new = collections.defaultdict(lambda: str(uuid.uuid4()))
    return json.loads(re.sub(r"\w{8}(-\w{4}){3}-\w{12}", lambda old: new[old[0]], json.dumps(data)))


def calls_that_copy(get):
    for path in calls.custom_names(get):
        yield "PUT", path, None
    consumers = {}
    for provider in calls.parents_first(get("/resource_providers")["resource_providers"]):
        path = f"/resource_providers/{provider['uuid']}"
        fields = {key: provider[key] for key in ("uuid", "name", "parent_provider_uuid")}
        yield "POST", "/resource_providers", fields
        claims = get(f"{path}/allocations")["allocations"]
        consumers |= claims
        bodies = {part: get(f"{path}/{part}") for part in ("inventories", "traits", "aggregates")}
        writes = [part for part, body in bodies.items() if body[part]]
        # Cases name generations, so the copy must take as many writes as the original did.
        writes += ["inventories"] * (provider["generation"] - len(writes) - len(claims))
        for generation, part in enumerate(writes):
            body = bodies[part] | {"resource_provider_generation": generation}
            yield "PUT", f"{path}/{part}", body
    for path in (f"/allocations/{each}" for each in consumers):
        yield "PUT", path, get(path) | {"consumer_generation": None}


def load(url, name):
    """Make the fixture's data all that the server has, and give its variables."""
    variables, writes = with_new_uuids(fixture(name))
    calls.empty(url)
    for write in writes:
        calls.must(url, *write, VERSION)
    return variables


def may_write(document):
    return not all("GET" in case for case in document["tests"])


def run(url, file, document, variables):
    """The name and the error of each case in one file."""
    # There is no TLS, and otherwise gabbi loads every root certificate for each case.
    document.setdefault("defaults", {})["cert_validate"] = False
    server, checks = urlsplit(url), [each() for each in handlers.RESPONSE_HANDLERS]
    suite = suitemaker.test_suite_from_dict(
        unittest.defaultTestLoader,
        file.stem,
        document,
        str(FILES),
        server.hostname,
        server.port,
        fixture_module=None,
        intercept=None,
        handlers=checks,
    )
    cases, result = list(suite), unittest.TestResult()
    with mock.patch.dict(os.environ, variables):
        suite.run(result)
    assert result.testsRun == len(cases)
    failed = result.failures + result.errors + result.skipped + result.expectedFailures
    errors = {
        id(case): re.split(r"\n(?=\S+(?:Error|Exception))", text)[-1] for case, text in failed
    }
    return [(f"{file.stem}: {case.test_data['name']}", errors.get(id(case))) for case in cases]


def main(url, pattern):
    logging.disable()
    files = [(file, yaml.load(file.read_text(), yaml.CSafeLoader)) for file in FILES.glob("*.yaml")]
    # Loading takes most of the time, so the files that only read come first and share their data.
    files.sort(key=lambda each: (each[1]["fixtures"], may_write(each[1]), each[0]))
    outcomes, loaded = [], None
    for file, document in files:
        [name] = document["fixtures"]
        if re.fullmatch(pattern, name):
            if loaded != name:
                variables = load(url, name)
            loaded = None if may_write(document) else name
            outcomes += run(url, file, document, variables)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
