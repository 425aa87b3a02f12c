"""Arguments that several commands take: a request, ids, durations and points in time."""

import argparse
import os
import re
from collections.abc import Collection
from typing import Any, TypeVar

from reserver.errors import BadInput
from reserver.importers import files
from reserver.importers.formats.text import STDIN, label
from reserver.model import limits, validation
from reserver.model.specs import window
from reserver.model.specs.request import parse_request

T = TypeVar("T")

_DAY_SECONDS = 86400


def duration(text: str) -> float:
    if (seconds := window.duration(text)) is None:
        raise argparse.ArgumentTypeError(
            f"expected a duration such as 90, 90s, 2m, 1h or 1d, got {validation.quoted(text)}"
        )
    return seconds


def hold_time(text: str) -> float:
    if (seconds := duration(text)) > limits.SECONDS:
        most = limits.SECONDS // _DAY_SECONDS
        raise argparse.ArgumentTypeError(f"the limit is {most}d, got {validation.quoted(text)}")
    return seconds


def whole_number(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,100}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number, got {validation.quoted(text)}")
    return int(text)


def amount(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([^=]+)=(-?[0-9]{1,100})", text)
    if not match:
        raise argparse.ArgumentTypeError(
            f"expected one class and a whole number, as in VCPU=2, got {validation.quoted(text)}"
        )
    return match[1], int(match[2])


def existing_file(text: str) -> str:
    """The error leaves the text out, since it may be the secret that the file should hold."""
    if text != STDIN and not os.path.exists(text):
        raise argparse.ArgumentTypeError("no file has this name; give a file, and not its contents")
    return text


def tag(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {validation.quoted(text)}")
    return key, value


# Each flag sets the request's field of the same name.
_REQUEST_FLAGS: dict[str, tuple[Any, str, str]] = {
    "count": (whole_number, "N", "how many instances; the default is 1"),
    "min_count": (whole_number, "N", "the fewest instances to accept if not all of them fit"),
    "project": (str, "PROJECT", "the project that owns them; the default is 'default'"),
    "key": (str, "KEY", "a name for the request, which makes it safe to send again"),
    "name": (str, "NAME", "the instance's name; several instances get numbered names"),
    "image": (str, "IMAGE", "the image that the guests boot from"),
    "flavor": (str, "FLAVOR", "the flavor that gives the size of each instance"),
    "ttl": (hold_time, "TIME", "how long the hold lasts (such as 90, 90s, 2m, 1h or 1d)"),
    "queue_for": (hold_time, "TIME", "if there is no room, wait this long for some"),
    "host": (str, "HOST", "place them only on this host"),
    "cell": (str, "CELL", "place them only in this cell"),
    "zone": (str, "ZONE", "place them only in this zone"),
    "aggregate": (str, "AGGREGATE", "place them only in this aggregate"),
    "lifetime": (duration, "TIME", "evict them this long after the commit"),
    "priority": (whole_number, "N", "orders the queue and the evictions; the default is 0"),
    "booking": (str, "NAME", "take slots of this booking; the default size is a slot's"),
}


def add_request(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """`without` names the request's fields for which this command has no flag."""
    group = parser.add_argument_group("request")

    def add(field: str, flag: str = "", **options: Any) -> None:
        if field in without:
            parser.set_defaults(**{flag or field: None})
        else:
            group.add_argument(f"--{(flag or field).replace('_', '-')}", **options)

    group.add_argument(
        "--file",
        metavar="FILE",
        help="a request in JSON or YAML, or - for standard input; flags override it",
    )
    add_resources(group, "what each instance needs, as in VCPU=2; repeat it for each class")
    group.add_argument(
        "--trait",
        action="append",
        help="a trait that is required (X), forbidden ('!X') or one of several (in:X,Y); "
        "repeat it for more",
    )
    for field, (kind, metavar, text) in _REQUEST_FLAGS.items():
        add(field, type=kind, metavar=metavar, help=text)
    add(
        "at_end",
        choices=("keep", "release"),
        help="on eviction, keep the disk (the default) or release the instance",
    )
    add(
        "preemptible",
        action="store_const",
        const=True,
        help="let other work evict them, unless it is pre-emptible and has no higher priority",
    )
    add(
        "ssh_keys",
        "ssh_key",
        action="append",
        type=existing_file,
        metavar="FILE",
        help="a file of public keys with which to log in; repeat it for more",
    )
    add("user_data", type=existing_file, metavar="FILE", help="a text file for cloud-init")
    add_tags(group, "a label of your own; repeat it for more")
    policy = group.add_mutually_exclusive_group()
    policy.add_argument(
        "--anti-affinity", metavar="GROUP", help="share no host with the group's other members"
    )
    policy.add_argument("--affinity", metavar="GROUP", help="share one host with the whole group")


def request_flag_in(args: argparse.Namespace, without: Collection[str]) -> str | None:
    """One of the flags of `add_request` that was given, if any."""
    add_request(parser := argparse.ArgumentParser(), without)
    given = (k for k, v in vars(parser.parse_args([])).items() if getattr(args, k) != v)
    return next((f"--{each.replace('_', '-')}" for each in given if each not in without), None)


def request_from(args: argparse.Namespace) -> dict[str, Any]:
    """Merge the flags into the file's request, validate the result and return it."""
    flags = {field: getattr(args, field) for field in (*_REQUEST_FLAGS, "at_end", "preemptible")}
    flags["traits"] = args.trait
    for policy, name in (("anti-affinity", args.anti_affinity), ("affinity", args.affinity)):
        if name is not None:
            flags["group"] = {"name": name, "policy": policy}
    if [args.file, args.user_data, *(args.ssh_key or ())].count(STDIN) > 1:
        raise BadInput("only one of --file, --ssh-key and --user-data can read standard input")
    if args.ssh_key:
        flags["ssh_keys"] = [key for each in args.ssh_key for key in files.read_ssh_keys(each)]
    if args.user_data is not None:
        flags["user_data"] = files.read_user_data(args.user_data)
    request = {} if args.file is None else files.read_request(args.file)
    overrides = {field: value for field, value in flags.items() if value is not None}
    if args.resource:
        from_file = validation.mapping(
            request.get("resources") or {}, "request.resources", limits.CLASSES
        )
        overrides["resources"] = from_file | by_name(args.resource)
    if args.tag:
        from_file = validation.mapping(request.get("tags") or {}, "request.tags", limits.TAGS)
        overrides["tags"] = from_file | by_name(args.tag, "--tag")
    request |= overrides
    if args.file is None:
        parse_request(request)
    else:
        with files.prefix_errors(label(args.file) + (" with its flags" if overrides else "")):
            parse_request(request)
    return request


def by_name(pairs: list[tuple[str, T]], flag: str = "--resource") -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in pairs:
        if name in found:
            raise BadInput(f"{flag}: {validation.quoted(name)} is given twice")
        found[name] = value
    return found


def add_id(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    parser.add_argument(
        "ids" if nargs else "id",
        nargs=nargs,
        metavar="ID",
        help="a reservation's key, the name of an instance or a gang, an id, or a prefix of one "
        "(six characters or more, to change something)",
    )
    parser.add_argument("--project", help="look in this project only")


def add_resources(parser: argparse._ActionsContainer, help: str) -> None:
    parser.add_argument("--resource", action="append", type=amount, metavar="CLASS=N", help=help)


def add_tags(parser: argparse._ActionsContainer, help: str) -> None:
    parser.add_argument("--tag", action="append", type=tag, metavar="KEY=VALUE", help=help)


def add_duration(parser: argparse._ActionsContainer, flag: str, help: str, **options: Any) -> None:
    help += " (such as 90, 90s, 2m, 1h or 1d)"
    options.setdefault("type", duration)
    parser.add_argument(flag, metavar="TIME", help=help, **options)


def add_when(parser: argparse._ActionsContainer, flag: str, help: str, **options: Any) -> None:
    help += " (such as 2027-01-04T09:00, which is local time, 2027-01-04T09:00Z, now or +2h)"
    parser.add_argument(flag, metavar="WHEN", help=help, **options)


def add_window(parser: argparse.ArgumentParser, start_help: str) -> None:
    group = parser.add_argument_group("window")
    add_when(group, "--start", start_help, required=True)
    end = group.add_mutually_exclusive_group(required=True)
    add_when(end, "--end", "when it ends")
    add_duration(end, "--for", "how long it lasts", dest="duration")


def add_span(parser: argparse.ArgumentParser, default_from: str, default_to: str) -> None:
    add_when(parser, "--from", f"the start, which by default is {default_from}", dest="start")
    add_when(parser, "--to", f"the end, which by default is {default_to}", dest="end")


def span_from(args: argparse.Namespace) -> dict[str, Any]:
    """The client would check these too, but its errors would not name the flags."""
    given = (("start", "from", args.start), ("end", "to", args.end))
    return {key: window.with_offset(text, flag) for key, flag, text in given if text is not None}


def add_any_number(parser: argparse.ArgumentParser, name: str, **options: Any) -> None:
    """With nargs="*", argparse would refuse words that come after a flag."""
    parser.add_argument(name, nargs="+", default=[], **options).required = False


def add_no_wait(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-wait", dest="wait", action="store_false", help="do not wait for the outcome"
    )
