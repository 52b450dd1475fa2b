"""From a plan to a verified program."""

from topocomm.planning.plan import Plan
from topocomm.schedule import order
from topocomm.schedule.lower import lower
from topocomm.schedule.placement import Placement
from topocomm.schedule.program import Program, Wait
from topocomm.schedule.staging import Staging
from topocomm.schedule.verify import verify


def draft(plan: Plan, placement: Placement, staging: Staging, is_narrow: bool = False) -> Program:
    """A program that is not verified yet: good for the simulator, but never for an engine."""
    # Ranks that share their memory would need no wire, but are given one, so that they get the same results.
    chunks, steps = lower(
        plan, placement, Staging.HOST_PULL if is_narrow and staging is Staging.SHARED else staging, is_narrow
    )
    steps = order.staged(steps, staging)
    waits: tuple[Wait, ...] = ()
    ring = 1
    if staging is not Staging.LOW_LATENCY:
        # Where data flows one way, a spare copy of the scratch lets a process run ahead of one that is held up.
        slack = staging is Staging.HOST_PULL and plan.collective.rooted
        waits, ring = order.derive_waits(steps, staging.lag + slack)
    return Program(
        plan.collective,
        len(placement.gpus),
        placement.root,
        plan.demand.unreduced,
        staging,
        tuple(chunks),
        tuple(steps),
        () if staging is Staging.SHARED else waits,
        ring,
        has_handshake=staging.on_gpus,
        is_narrow=is_narrow,
    )


def compile_plan(plan: Plan, placement: Placement, staging: Staging, is_narrow: bool = False) -> Program:
    verify(program := draft(plan, placement, staging, is_narrow))
    return program
