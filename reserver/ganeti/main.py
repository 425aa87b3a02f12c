"""The command line of `reserver-iallocator`, which is that of `hail`."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from reserver.errors import BadInput, Refused
from reserver.ganeti import message
from reserver.ganeti.cluster import Cluster

PROGRAM = "reserver-iallocator"
# hail takes these options' values only when they are attached, so the next word is never one.
_BARE = {"-p": "--print-nodes=", "--print-nodes": "--print-nodes=", "--mond": "--mond=yes"}


def main() -> int:
    # The process is short and makes no garbage worth finding, and it multiplies no matrices.
    gc.disable()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    return run(sys.argv[1:])


def run(words: Sequence[str]) -> int:
    try:
        print(json.dumps(_answer(parser().parse_args([_BARE.get(w, w) for w in words]))))
    except BadInput as error:
        print(f"{PROGRAM}: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return error.exit_code
    return 0


def _answer(arguments: argparse.Namespace) -> dict[str, object]:
    if arguments.text_data is not None or arguments.simulate is not None:
        raise BadInput("--text-data and --simulate are not supported: the cluster comes from FILE")
    if arguments.save is not None or arguments.mond == "yes":
        print(f"{PROGRAM}: warning: --save and --mond have no effect", file=sys.stderr)
    content = _read(arguments.file)
    # Imported late, because NumPy reads the environment, and a bad file need not wait for it.
    from reserver.ganeti.requests import Allocator, Options

    cluster = Cluster(content, max(0, arguments.static_kvm_node_memory))
    restrict_to = arguments.restrict_allocation_to
    options = Options(arguments.ignore_soft_errors, not arguments.no_capacity_checks, restrict_to)
    if arguments.print_nodes is not None:
        _print_nodes("Before", cluster)
    try:
        success, (info, result) = True, Allocator(content, cluster, options).answer()
    except Refused as refusal:
        success, info, result = False, str(refusal), []
    if arguments.print_nodes is not None:
        _print_nodes("After", cluster)
    if arguments.verbose:
        sizes = f"{len(content.nodes)} nodes and {len(content.instances)} instances"
        print(f"{PROGRAM}: read {sizes}; {info}", file=sys.stderr)
    return {"success": success, "info": info, "result": result}


def _read(path: str) -> message.Message:
    try:
        if path == "-":
            return message.parse(sys.stdin.buffer.read())
        with open(path, "rb") as file:
            return message.parse(file.read())
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except BadInput as error:
        raise BadInput(f"{'standard input' if path == '-' else path}: {error}") from None


def _print_nodes(title: str, cluster: Cluster) -> None:
    rows = [("node", "group", "state", "primaries", "free_memory", "n+1_memory", "free_disk")]
    for name, node in cluster.nodes.items():
        state = node.closed or ("fails N+1" if cluster.fails_n_plus_1(name) else "ok")
        figures = (
            cluster.free("memory", name),
            cluster.failover_memory(name),
            cluster.free("disk", name),
        )
        memory, kept, disk = (str(each) if node.is_live else "-" for each in figures)
        group, count = cluster.groups[node.group].name, str(len(cluster.primaries[name]))
        rows.append((name, group, state, count, memory, kept, disk))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    print(f"{title}:", *lines, sep="\n", file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(message)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # It is slow to import.

        print(PROGRAM, version("reserver"))
        parser.exit()


def parser() -> argparse.ArgumentParser:
    parser = _Parser(PROGRAM, description="Answer a request of Ganeti's master, as hail does.")
    add = parser.add_argument
    add("file", metavar="FILE", help="the request and the cluster in JSON, or - for standard input")
    add("--ignore-soft-errors", action="store_true", help="keep only the hard rules if need be")
    add("--no-capacity-checks", action="store_true", help="do not check shared-storage N+1")
    add(
        "--restrict-allocation-to",
        metavar="NODE,...",
        type=lambda names: names.split(","),
        help="put new instances only on these nodes, whatever the request allows",
    )
    add(
        "--static-kvm-node-memory",
        metavar="MIB",
        type=int,
        default=4096,
        help="the memory that a KVM node keeps for itself, or 0 for what it reports (default 4096)",
    )
    add(
        "-p",
        "--print-nodes",
        metavar="FIELDS",
        help="list the nodes before and after; the fields are optional, and ignored",
    )
    add("-v", "--verbose", action="count", help="also tell the outcome on standard error")
    add("-V", "--version", action=_Version, nargs=0, help="show the version and exit")
    add = parser.add_argument_group("options of hail that have no effect").add_argument
    add("--ignore-dynu", action="store_true")
    add("--mond", choices=("yes", "no"))
    add("--mond-xen", action="store_true")
    add("--mond-data", metavar="FILE")
    add("-S", "--save", "--save-cluster", metavar="FILE")
    add = parser.add_argument_group("options of hail that are refused").add_argument
    add("-t", "--text-data", metavar="FILE")
    add("--simulate", metavar="SPEC")
    return parser
