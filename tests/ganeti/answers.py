"""Short ways for tests to ask the allocator. The checker replays every answer."""

from tests.ganeti import checker, programs


def ask(message, *options):
    answer = programs.ours(message, *options)
    checker.check(message, answer, options)
    return answer


def result(message, *options):
    answer = ask(message, *options)
    assert answer["success"], answer["info"]
    return answer["result"]


def refusal(message, *options):
    answer = ask(message, *options)
    assert not answer["success"], answer["result"]
    return answer["info"]


def moved(message, *options):
    """The nodes of each instance, all of which must have moved."""
    rows, failed, _ = result(message, *options)
    assert not failed
    return {name: nodes for name, _, nodes in rows}


def failed(message, *options):
    return dict(result(message, *options)[1])


def steps(message, *options):
    """The only job, in words."""
    (job,) = result(message, *options)[2]
    return [
        f"replace {opcode['remote_node']}"
        if "remote_node" in opcode
        else f"migrate {opcode.get('target_node', '')}".strip()
        for opcode in job
    ]
