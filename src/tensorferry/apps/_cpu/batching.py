"""Decides which loops can run many iterations in one pass over their body.

That is what makes the device fast: each kernel is then called on a strip of lines. A loop
qualifies only if the result is provably that of running its iterations one by one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorferry.apps._cpu.registry import HostKernel
from tensorferry.apps._formats import graph
from tensorferry.apps._formats.graph import Port


@dataclass
class Flow:
    """How one iteration uses a port, in elements from the first one not yet released."""

    reach: int = 0
    released: int = 0
    first_acquire: int = -1
    last_release: int = -1


@dataclass
class Plan:
    flows: dict[Port, Flow] = field(default_factory=dict)
    # The port and position of each element that the body names.
    elements: dict[str, tuple[Port, int]] = field(default_factory=dict)
    # The ports whose elements must come from elsewhere before an iteration can run.
    inputs: list[Port] = field(default_factory=list)


def plan_loop(loop: graph.Loop, kernels: dict[str, HostKernel]) -> Plan | None:
    """How to batch ``loop``, or None if its iterations may depend on each other."""
    plan = Plan()
    subviews: dict[str, tuple[Port, int]] = {}
    for position, statement in enumerate(loop.body):
        match statement:
            case graph.Acquire(result, port, count):
                flow = plan.flows.setdefault(port, Flow(first_acquire=position))
                flow.reach = max(flow.reach, flow.released + count)
                subviews[result] = (port, flow.released)
            case graph.Access(result, subview, index) if subview in subviews:
                port, start = subviews[subview]
                plan.elements[result] = (port, start + index)
            case graph.Release(port, count) if port in plan.flows:
                flow = plan.flows[port]
                flow.released += count
                flow.last_release = position
                if flow.released > flow.reach:
                    return None
            case _ if not _is_independent(statement, loop, plan, kernels):
                return None
    if not all(_is_steady(port, plan) for port in plan.flows):
        return None
    plan.inputs = [
        port for port in plan.flows if not port.produces and Port(port.fifo, True) not in plan.flows
    ]
    return plan if plan.inputs else None


def _is_independent(
    statement: graph.Statement, loop: graph.Loop, plan: Plan, kernels: dict[str, HostKernel]
) -> bool:
    """Whether a statement neither reads nor leaves anything that differs between iterations."""
    match statement:
        case graph.Constant():
            return True
        case graph.Truncate(_, source):
            return source != loop.counter
        case graph.Load(_, cell):
            return cell.memory not in plan.elements and loop.counter not in cell.indices
        case graph.Call(name, arguments, buffers):
            kernel = kernels[name]
            shared = {at for at in buffers if arguments[at] not in plan.elements}
            return kernel.batched and shared <= kernel.read_only and loop.counter not in arguments
    return False


def _is_steady(port: Port, plan: Plan) -> bool:
    flow = plan.flows[port]
    if port.produces:
        return flow.released == flow.reach
    own_output = plan.flows.get(Port(port.fifo, True))
    if own_output is None:
        return flow.released > 0
    # A core that feeds itself must consume just what the same iteration has finished making.
    return (
        own_output.last_release < flow.first_acquire
        and flow.reach == flow.released == own_output.released
    )


def _first_need(loop: graph.Loop, constants: Mapping[str, int]) -> graph.Acquire | None:
    """The input without which an iteration could have no effect on another tile."""
    known = dict(constants)
    for statement in loop.body:
        match statement:
            case graph.Constant(result, value):
                known[result] = value
            case graph.Acquire(_, port) if not port.produces:
                return statement
            case graph.Loop(_, start, stop):
                surely_runs = start in known and stop in known and known[start] < known[stop]
                return _first_need(statement, known) if surely_runs else None
            case graph.Release():
                break
    return None


def first_needs(
    body: tuple[graph.Statement, ...], constants: Mapping[str, int]
) -> dict[graph.Loop, graph.Acquire | None]:
    """The first need of every loop in ``body``."""
    known = dict(constants)
    needs = {}
    for statement in body:
        if isinstance(statement, graph.Constant):
            known[statement.result] = statement.value
        elif isinstance(statement, graph.Loop):
            needs[statement] = _first_need(statement, known)
            needs |= first_needs(statement.body, known)
    return needs
