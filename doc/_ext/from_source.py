"""Directives that write parts of the manual from the code, so that they cannot drift from it."""

import inspect
import shutil

from sphinx.util.docutils import SphinxDirective

from reserver.model import states
from reserver.worker.api import methods


class StateMachine(SphinxDirective):
    """``.. state-machine:: CLAIM`` gives the diagram; without Graphviz, a list of the moves."""

    required_arguments = 1

    def run(self):
        machine = getattr(states, self.arguments[0])
        moves = list(machine.automaton)
        if shutil.which(self.config.graphviz_dot):
            lines = [".. graphviz::", f"   :alt: The states of a {machine.name}", ""]
            lines += [f"   digraph {machine.name} {{", "   node [shape=box, style=rounded];"]
            lines += [f'   {start} -> {end} [label=" {event}"];' for start, event, end in moves]
            lines += ["   }"]
        else:
            lines = [f"- ``{start}`` → ``{end}`` ({event})" for start, event, end in moves]
        return self.parse_text_to_nodes("\n".join(lines))


class RpcMethods(SphinxDirective):
    def run(self):
        lines = ["::", ""]
        for name in methods.METHODS:
            _, *parameters = inspect.signature(getattr(methods.Api, name)).parameters.values()
            plain = (str(each.replace(annotation=each.empty)) for each in parameters)
            lines.append(f"    {name}({', '.join(plain)})")
        return self.parse_text_to_nodes("\n".join(lines))


def setup(app):
    app.add_directive("state-machine", StateMachine)
    app.add_directive("rpc-methods", RpcMethods)
    return {"parallel_read_safe": True}
