"""Placement's policy rules, under its names and with its defaults."""

import functools
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

import webob
import webob.exc
from oslo_config import cfg
from oslo_policy import policy

from reserver.errors import BadInput
from reserver.model import validation
from reserver.placement.server.auth import CONTEXT
from reserver.worker.api.policy import open_enforcer, reading_policy

LOG = logging.getLogger(__name__)

_FOR_ADMINS_AND_SERVICES = {
    "allocation_candidates": "list",
    "allocations": "list update delete manage",
    "resource_classes": "list create show update delete",
    "resource_providers": "list create show update delete usages",
    "resource_providers:aggregates": "list update",
    "resource_providers:allocations": "list",
    "resource_providers:inventories": "list create show update delete",
    "resource_providers:traits": "list update delete",
    "traits": "list show update delete",
}

_Pairs = tuple[tuple[str, Any], ...]


def default_rules() -> Iterator[policy.RuleDefault]:
    rule = functools.partial(policy.RuleDefault, scope_types=["project"])
    # With enforce_new_defaults off, this opens each of the newer rules to admins as well.
    old = policy.DeprecatedRule(
        "rule:admin_api",
        "role:admin",
        deprecated_reason="Placement has roles for services and readers.",
        deprecated_since="W",
    )
    yield rule("admin_api", "role:admin")
    yield rule("service_api", "role:service", deprecated_rule=old)
    yield rule("admin_or_service_api", "role:admin or role:service", deprecated_rule=old)
    reader = "role:reader and project_id:%(project_id)s"
    yield policy.RuleDefault("project_reader_api", reader, deprecated_rule=old)
    anyone = "role:admin or rule:project_reader_api or role:service"
    yield rule("admin_or_project_reader_or_service_api", anyone, deprecated_rule=old)
    yield rule("placement:usages", "rule:admin_or_project_reader_or_service_api")
    yield rule("placement:reshaper:reshape", "rule:service_api")
    for resource, actions in _FOR_ADMINS_AND_SERVICES.items():
        for action in actions.split():
            yield rule(f"placement:{resource}:{action}", "rule:admin_or_service_api")


class Policy:
    def __init__(self, options: cfg.ConfigOpts) -> None:
        with reading_policy():
            self._enforcer = open_enforcer(options, default_rules())
        known = self._enforcer.registered_rules
        for name in sorted(map(str, self._enforcer.rules.keys() - known)):
            if name.startswith("placement:"):  # Placement passes over it, so it is no error
                hint = validation.suggestion(name, known)
                LOG.warning("[oslo_policy] policy_file: unknown rule %r%s", name, hint)
        self._lock = threading.Lock()
        self._allows = functools.lru_cache(1024)(self._decide)

    def authorize(self, request: webob.Request, rule: str, target: dict[str, str] | None) -> None:
        context = request.environ[CONTEXT]
        if target is None:
            target = {"project_id": context.project_id, "user_id": context.user_id}
        caller = tuple(
            (name, tuple(value) if isinstance(value, list) else value)
            for name, value in context.to_policy_values().items()
        )
        # oslo.policy looks for changed files at every check, so an answer is kept for a second.
        if not self._allows(rule, tuple(target.items()), caller, int(time.monotonic())):
            raise webob.exc.HTTPForbidden(f"Policy does not allow {rule} to be performed.")

    def _decide(self, rule: str, target: _Pairs, caller: _Pairs, _second: int) -> bool:
        credentials = {k: list(v) if isinstance(v, tuple) else v for k, v in caller}
        with self._lock:
            try:
                with reading_policy():
                    self._enforcer.load_rules()
            except BadInput as error:
                LOG.error("%s; the earlier rules stay in force", error)
            return bool(self._enforcer.authorize(rule, dict(target), credentials))
