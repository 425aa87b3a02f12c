import json

import pytest
import webob

from reserver import conf
from reserver.placement.server.application import Application
from tests.placement import ours
from tests.placement.server import HEADERS


@pytest.fixture
def make_app(tmp_path):
    """Makes the application in this process, and gives a function that calls it as an admin."""

    def make(settings=None):
        trial = {"placement_api": {"auth_strategy": "noauth2"}}
        file = ours.write_config(tmp_path / "reserver.conf", trial, settings or {})
        app = Application(conf.load(file))

        def call(path="/resource_providers", token="admin", method="GET", body=None, **headers):
            named = {name.replace("_", "-").title(): value for name, value in headers.items()}
            sent = {k: v for k, v in (HEADERS | {"X-Auth-Token": token} | named).items() if v}
            request = webob.Request.blank(path, method=method, headers=sent)
            if body is not None:
                request.body = body if isinstance(body, bytes) else json.dumps(body).encode()
            return request.get_response(app)

        return call

    return make
