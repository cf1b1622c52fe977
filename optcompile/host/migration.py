"""Read a checkpoint that an earlier release wrote.

The leaves of a state are stored by name, and a name keeps its meaning for good. So a solver may change its
private state freely: a leaf that means something new gets a new name, and a leaf that is only renamed gets a
line in `_RENAMED`. A solve whose saved state lacks some of today's leaves begins afresh at the saved
unknowns, and then takes over every leaf that it does find.
"""

import re
from collections.abc import Collection
from typing import Any

import jax

from optcompile.problem.tracing import Domain

# In order, as patterns and their replacements. Each must leave today's names as they are.
_RENAMED = (
    (r"^state\.attempt\.", "state.solver."),
    (r"^state\.counts\.0$", "state.counts.fevals"),
    (r"^state\.counts\.1$", "state.counts.gevals"),
    (r"\.state\.attempts\.(?=\d)", ".state.stages."),
    (r"\.state\.round\.inner\.", ".state.inner."),
    (r"\.state\.(?:round|record)\.(start|first_optimality|largest)\b", r".state.outer.\1"),
    (r"\.state\.round\.over$", ".state.outer.due"),
    (r"\.state\.record\.gaps$", ".state.outer.residual"),
    (r"\.state\.round\.penalty\.", ".state.outer.subproblem."),
    (r"\.subproblem\.stiffness$", ".subproblem.penalty"),
    (r"\.subproblem\.scales\.units$", ".subproblem.scaling.unknowns"),
    (r"\.subproblem\.scales\.objective$", ".subproblem.scaling.objective"),
    (r"\.subproblem\.scales\.spans$", ".subproblem.scaling.constraints"),
    (r"\.(sample|inner\.point\.aux|outer\.start|subproblem)\.weights$", r".\1.multipliers"),
    (r"\.(sample|inner\.point\.aux|outer\.start)\.slope$", r".\1.gradient"),
    (r"\.watch\.calm\b", ".termination.small_steps"),
    (r"\.watch\.largest\b", ".termination.largest"),
    (r"\.state\.model\.target\b", ".state.model.qtr"),
    (r"\.state\.(memory|age)\b", r".state.model.\1"),
    (r"\.state\.course\.(gain|scale)$", r".state.model.\1"),
    (r"\.state\.course\.direction\b", ".course.direction"),
    (r"\.state\.course\.units\b", ".course.scaling"),
    (r"\.state\.units$", ".state.scaling"),
    (r"\.state\.stride$", ".state.relative_step"),
    (r"\.state\.course\.(scales|radius)$", r".state.\1"),
    (r"\.state\.largest\b", ".termination.monitor.largest"),
    (r"\.state\.(lowest|calm|idle|code)\b", r".retired.\1"),
    (r"\.state\.descent\.(search|margin)\b", r".state.\1"),
    (r"\.state\.search\.descent$", ".state.search.restarts"),
)


def renamed(saved: Collection[str], today: Collection[str]) -> dict[str, str]:
    """For each leaf that a checkpoint holds, by its name today, the name that it has there."""
    found = {}
    for old in saved:
        new = old
        for pattern, replacement in _RENAMED:
            new = new if new in today else re.sub(pattern, replacement, new)
        found[new] = old
    return found


def migrated_identity(saved: dict[str, Any], domain: Domain | None) -> dict[str, Any]:
    """Before a manifest had a trace, its data ended with the `domain` of a black box's differences."""
    if "trace" in saved or domain is None:
        return saved
    data = saved["exact"]["data in p"][: -len(jax.tree.leaves(domain))]
    return saved | {"exact": saved["exact"] | {"data in p": data}}
