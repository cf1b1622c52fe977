"""Read the state in a checkpoint that an earlier release wrote.

The leaves of a state are stored by name, and a name keeps its meaning for good. So a solver may change its
private state freely: a leaf that means something new gets a new name, and a leaf that is only renamed gets a
line in `_RENAMED`. A solve whose saved state lacks some of today's leaves begins afresh at the saved
unknowns, and then takes over every leaf that it does find.
"""

import re
from collections.abc import Collection

# In order, as patterns and their replacements. Each must leave today's names as they are.
_RENAMED = (
    (r"^state\.attempt\.", "state.solver."),
    (r"^state\.counts\.0$", "state.counts.fevals"),
    (r"^state\.counts\.1$", "state.counts.gevals"),
    (r"\.state\.attempts\.(?=\d)", ".state.stages."),
    (r"\.watch\.calm\b", ".termination.small_steps"),
    (r"\.watch\.largest\b", ".termination.largest"),
    (r"\.state\.model\.target\b", ".state.model.qtr"),
    (r"\.state\.(memory|age)\b", r".state.model.\1"),
    (r"\.state\.course\.(gain|scale)$", r".state.model.\1"),
    (r"\.state\.course\.(direction|units)\b", r".course.\1"),
    (r"\.state\.course\.(scales|radius)$", r".state.\1"),
    (r"\.state\.largest\b", ".termination.watch.largest"),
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
