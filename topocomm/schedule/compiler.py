"""From a plan to a verified program."""

from topocomm.planning.plan import Plan
from topocomm.schedule import order
from topocomm.schedule.lower import lower
from topocomm.schedule.placement import Placement
from topocomm.schedule.program import Program
from topocomm.schedule.transport import Transport
from topocomm.schedule.verify import verify


def draft(plan: Plan, placement: Placement, transport: Transport) -> Program:
    """Not verified yet: good for the simulator, but never for an engine."""
    chunks, steps = lower(plan, placement, transport)
    steps = order.staged(steps)
    # Where data flows one way, a spare copy of the scratch lets a process run ahead of one that is held up.
    waits, ring = order.derive_waits(steps, slack=int(transport is Transport.PULL and plan.collective.rooted))
    return Program(
        plan.collective,
        len(placement.gpus),
        placement.root,
        plan.demand.unreduced,
        tuple(chunks),
        tuple(steps),
        () if transport is Transport.SHARED else waits,
        ring,
    )


def compile_plan(plan: Plan, placement: Placement, transport: Transport) -> Program:
    program = draft(plan, placement, transport)
    verify(program, lanes_run_at_once=transport is not Transport.SHARED)
    return program
