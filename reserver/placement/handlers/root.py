"""The version document."""

import webob

from reserver.placement import versions
from reserver.placement.call import Call


def show(call: Call) -> webob.Response:
    first, last = versions.ALL[0], versions.ALL[-1]
    version = {"id": f"v{first}", "min_version": first, "max_version": last, "status": "CURRENT"}
    return call.reply({"versions": [version | {"links": [{"rel": "self", "href": ""}]}]})
