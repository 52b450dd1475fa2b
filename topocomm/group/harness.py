"""Drives either kind of communicator in the same way, for benchmarks and self-tests."""

from topocomm.group.world import World
from topocomm.tuning.measure import Case, Harness
from topocomm.tuning.selector import Choice


def harness_of(world: World) -> Harness:
    group = world.group

    def settle() -> None:
        world.synchronize()
        group.barrier()

    return Harness(group.devices, group.bind, settle, world.config.wire)


def obstacle_to_nccl(world: World, case: Case) -> str | None:
    return world.machine_group.selector.no_nccl_for(case.key(False))


def choice_for(world: World, case: Case) -> Choice:
    """Across machines, that inside this one."""
    group, key = world.machine_group, case.key(world.config.deterministic)
    return group.selector.choose(key._replace(root=key.root and key.root % group.size))
