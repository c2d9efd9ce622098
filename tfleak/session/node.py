"""Finds out whether a rank shares its memory limit with the other ranks on its node."""

from collections.abc import Mapping

from tfleak.agent import ranks
from tfleak.supervisor.limits import MemoryLimit

# Hosts can have the same name, as containers do, so the launcher's number for the node counts too.
_NODE_NUMBERS = ("SLURM_NODEID", "GROUP_RANK")


def facts(environment: Mapping[str, str], pid: int | None = None) -> dict[str, object]:
    """Return the fields of a Launch that say who shares the limit. `pid` is a running job's."""
    rank = ranks.find(environment)
    if rank is None or rank.on_node == 1:
        return {}
    limit = MemoryLimit(pid=pid)
    if not limit.is_shared(rank.variable):
        return {}
    numbers = (environment.get(variable, "") for variable in _NODE_NUMBERS)
    node = next(filter(str.isdecimal, numbers), "0")
    return {"shared_limit": f"{limit.source} of node {node}", "ranks_on_node": rank.on_node}
