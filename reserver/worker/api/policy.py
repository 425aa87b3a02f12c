"""Who may make which call. The bus is the trust boundary: a request context is believed."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from oslo_config import cfg

from reserver import conf
from reserver.errors import BadInput, Forbidden
from reserver.model import ids, validation
from reserver.model.specs.request import DEFAULT_PROJECT
from reserver.worker.queries import names

_ADMIN = "role:admin or is_admin:True"
ANY_PROJECT, PRIORITY = "any_project", "priority"
# The rule of each call that a project's members may make. Every other needs the admin role.
_FOR_MEMBERS = {
    *("boot", "reserve", "confirm", "commit", "cancel", "wait", "retry", "extend", "show", "list"),
    *("check", "submit", "wait_many", "show_many", "explain", "capacity", "quota_show"),
    *("instance_list", "instance_show", "instance_release", "instance_resize"),
    *("instance_stop", "instance_start", "instance_reboot", "instance_log"),
    *("flavor_list", "flavor_show", "instance_extend", "calendar", "usage"),
    *("booking_create", "booking_list", "booking_show", "booking_extend", "booking_cancel"),
}
_IDENTITY = (
    *("project_id", "project", "tenant", "project_name", "domain_id", "domain", "system_scope"),
    *("user_id", "user", "user_name", "roles", "auth_token"),
)


class Caller(NamedTuple):
    """Who is calling."""

    name: str | None = None
    request_id: str | None = None
    project: str | None = None
    confined: bool = False  # to that project; a caller who is not counts as an operator

    @classmethod
    def of(cls, context: dict[str, Any], project: str | None, confined: bool) -> "Caller":
        def text(*keys: str) -> str | None:
            found = next((context[key] for key in keys if context.get(key)), None)
            return validation.storable(found, 200) if isinstance(found, str) else None

        return cls(
            text("user_name", "user_id", "user", "operator"), text("request_id"), project, confined
        )


caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")


def scope(project: str | None, strict: bool) -> names.Scope:
    """Where to look for a name that the caller gave."""
    return names.Scope(project, caller.get().project or DEFAULT_PROJECT, strict)


def caller_name() -> str:
    return caller.get().name or "its caller"


def may_change(target: names.Target) -> names.Target:
    if target.reservation.by_operator and caller.get().confined:
        raise Forbidden(
            f"reservation {target.id}: an operator made this {target.reservation.kind}, so the "
            "project's members may see it but not change it"
        )
    return target


def own_token(token: str | None) -> str:
    """A token that no other project's call can repeat."""
    who = caller.get()
    return ids.derived((who.confined and who.project) or "", token) if token else ids.new()


def default_rules(methods: Sequence[str]) -> dict[str, str]:
    rules = {
        name: "@" if name in _FOR_MEMBERS else _ADMIN for name in (*methods, ANY_PROJECT, PRIORITY)
    }
    return {f"reserver:{name}": rule for name, rule in rules.items()}


class Policy:
    def __init__(self, files: Sequence[str], methods: Sequence[str]) -> None:
        self._files, self._methods = files, methods
        self._lock = threading.Lock()

    def project_of(self, context: dict[str, Any], method: str) -> tuple[str | None, bool]:
        """The caller's project, and whether it is confined to that. Raises if it may not call."""
        if _is_anonymous(context):
            return None, False  # it names nobody: the operator's own command line, say
        project = context.get("project_id") or context.get("project") or context.get("tenant")
        project = validation.name(project, "context.project_id") if project else None
        roles = validation.convert(context.get("roles") or [], list[str], "context.roles")
        if not self._allows(method, context, project, roles):
            raise Forbidden(f"{method}: the policy does not allow it; by default it needs admin")
        confined = not self._allows(ANY_PROJECT, context, project, roles)
        if confined and project is None:
            raise Forbidden(f"{method}: the request context names no project")
        return project, confined

    def check_priority(
        self, context: dict[str, Any], project: str | None, arguments: dict[str, Any]
    ) -> None:
        """A priority above 0 puts a request before other projects', so it has a rule of its own."""
        requests = arguments.get("requests") or [arguments.get("request")]
        given = (each.get("priority") for each in requests if isinstance(each, dict))
        if not any(isinstance(each, int) and each > 0 for each in given) or _is_anonymous(context):
            return
        if not self._allows(PRIORITY, context, project, context.get("roles") or []):
            raise Forbidden("priority: the policy allows none above 0; by default that needs admin")

    def _allows(
        self, rule: str, context: dict[str, Any], project: str | None, roles: list[str]
    ) -> bool:
        from oslo_context.context import RequestContext

        user = context.get("user_id") or context.get("user")
        caller = RequestContext(user_id=user, project_id=project, roles=roles, overwrite=False)
        credentials = dict(caller.to_policy_values(), is_admin=context.get("is_admin") is True)
        with self._lock, reading_policy():
            rule, target = f"reserver:{rule}", {"project_id": project}
            return self._enforcer.authorize(rule, target, credentials)

    def load(self) -> None:
        """Refuse a faulty policy file now, and not at the first call that needs it."""
        with self._lock, reading_policy():
            self._enforcer.load_rules()

    @functools.cached_property
    def _enforcer(self) -> Any:
        from oslo_policy import policy

        defaults = default_rules(self._methods)
        rules = [policy.RuleDefault(name, rule) for name, rule in defaults.items()]
        enforcer = open_enforcer(conf.read(self._files), rules)
        # oslo.policy passes over a misspelt rule, which would leave a call open.
        for name in sorted(map(str, enforcer.rules.keys() - defaults)):
            if name.startswith("reserver:"):
                raise ValueError(f"unknown rule {name}{validation.suggestion(name, defaults)}")
        return enforcer


def _is_anonymous(context: dict[str, Any]) -> bool:
    """A blank project is a service's mistake, and must not make its user the operator."""
    return all(context.get(each) in (None, []) for each in _IDENTITY)


def open_enforcer(options: cfg.ConfigOpts, defaults: Iterable[Any]) -> Any:
    from oslo_policy import policy

    enforcer = policy.Enforcer(options)
    enforcer.suppress_default_change_warnings = True
    enforcer.register_defaults(list(defaults))
    enforcer.load_rules()
    # oslo.policy passes over a missing file, which would leave a call open.
    if not enforcer.policy_path and enforcer.policy_file != "policy.yaml":
        raise ValueError(f"there is no file {enforcer.policy_file}")
    return enforcer


@contextlib.contextmanager
def reading_policy() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, AttributeError, cfg.Error) as error:
        # AttributeError is what oslo.policy makes of a file that holds no mapping.
        raise BadInput(f"[oslo_policy] policy_file: {validation.storable(str(error))}") from None


def scoped(
    arguments: dict[str, Any], takes_project: bool, project: str, confined: bool
) -> dict[str, Any]:
    """The arguments with the caller's project filled in. A confined caller may name no other."""

    def own(named: object) -> Any:
        if confined and named not in (None, project):
            raise Forbidden(
                f"project: the caller is of {project!r}, not of {validation.quoted(named)}"
            )
        return project if named is None else named

    def request(raw: Any) -> Any:
        return raw | {"project": own(raw.get("project"))} if isinstance(raw, dict) else raw

    arguments = dict(arguments)
    if takes_project and confined:
        arguments["project"] = own(arguments.get("project"))
    if "request" in arguments:
        arguments["request"] = request(arguments["request"])
    if "requests" in arguments:
        arguments["requests"] = [request(each) for each in arguments["requests"]]
    return arguments
