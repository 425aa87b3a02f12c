"""Every name that a user's program may rely on, as lines of text."""

import importlib.metadata
import inspect
import typing

import msgspec

from reserver import client, conf, errors
from reserver.cmd.app import COMMANDS
from reserver.ganeti import main as ganeti
from reserver.model.specs.request import Request
from reserver.scheduler.candidates import Candidates
from reserver.worker.api import methods, policy


def lines():
    found = {*_calls(), *_commands(), *_allocator(), *_keys()}
    found |= {f"setting [{group}] {each.dest}" for group, opts in conf.list_opts() for each in opts}
    found |= {f"policy {rule}" for rule in policy.default_rules(methods.METHODS)}
    found |= {f"python reserver.client.{name}" for name in client.__all__}
    found |= {f"plug-in hosts.{name}" for name in dir(Candidates) if not name.startswith("_")}
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        found.add(f"python reserver.errors.{name}, exit {kind.exit_code}")
    for point in importlib.metadata.distribution("reserver").entry_points:
        found.add(f"{point.group} {point.name}")
    return sorted(found)


def _calls():
    own = [name for name in vars(client.Client) if name == "__init__" or name[0] != "_"]
    calls = {f"python Client.{name}": getattr(client.Client, name) for name in own}
    calls |= {f"rpc {name}": getattr(methods.Api, name) for name in methods.METHODS}
    for name, function in calls.items():
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name != "self"
        ]
        needed = [p.name for p in parameters if p.default is p.empty]
        # A new argument must have a default, and one that was required may have gained one.
        names = [each.name for each in parameters]
        for count in range(len(needed), len(names) + 1):
            yield f"{name}({', '.join(names[:count])})"
        for position, each in enumerate(parameters):
            by_position = name.startswith("python") and each.kind is each.POSITIONAL_OR_KEYWORD
            if each.default is not each.empty:
                yield f"{name} {each.name}={each.default}" + f" at {position}" * by_position


def _commands():
    for name, target in COMMANDS.items():
        command = importlib.metadata.EntryPoint(name, f"reserver.cmd.commands.{target}", "").load()
        yield f"reserver {name}"
        for action in command(None, None).get_parser(name)._actions:
            for flag in set(action.option_strings) - {"-h", "--help", "--config-file", "--debug"}:
                yield f"reserver {name} {flag}"
        if command.view:
            yield from _fields(command.view)


def _allocator():
    for action in ganeti.parser()._actions:
        yield from (f"reserver-iallocator {flag}" for flag in action.option_strings)


def _keys():
    for kind in (Request, *(getattr(client, name) for name in client.__all__)):
        yield from _fields(kind)


def _fields(kind):
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        for field in msgspec.structs.fields(kind):
            yield f"key {kind.__name__}.{field.encode_name}"
            yield from _fields(field.type)
    for each in typing.get_args(kind):
        yield from _fields(each)
