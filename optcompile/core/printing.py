"""The message and the printed form of a solution."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from optcompile.base.arrays import PyTree, is_array, leaf_names
from optcompile.base.context import is_tracer
from optcompile.base.ordering import user_order
from optcompile.core.codes import MESSAGES, MISSED_ENTRY, NO_ROOT, ReturnCode
from optcompile.problem.names import element_names, element_order

if TYPE_CHECKING:
    from optcompile.core.solution import Solution

_MOST_LEAVES = 8  # that are listed one by one, unless most are printed in full
_MOST_ROWS = 40
_MOST_ELEMENTS = 10  # that are printed in full
AT_REST = (ReturnCode.Success, ReturnCode.Stalled)


def seconds(value: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if value >= size:
            return f"{value / size:.3g} {unit}" if value < 999.5 * size else f"{value / size:,.0f} {unit}"
    return f"{value * 1e6:.0f} µs"


def size_in_bytes(value: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if value >= size:
            return f"{value / size:.1f} {unit}"
    return f"{value:.0f} B"


def _array(value: Any) -> str:
    if not is_array(value) or is_tracer(value):
        return repr(value)
    if value.size > _MOST_ELEMENTS or (isinstance(value, jax.Array) and not value.is_fully_addressable):
        return f"{value.dtype}{list(value.shape)}"
    numbers = {"all": lambda x: f"{x:.8g}"}
    return " ".join(np.array2string(np.asarray(value), separator=", ", formatter=numbers).split())  # type: ignore[arg-type]


def _tree(name: str, tree: PyTree) -> list[tuple[str, str]]:
    pairs = list(zip(leaf_names(tree), jax.tree.leaves(tree), strict=True))
    leaves = [pairs[index] for index in user_order(tree) if is_array(pairs[index][1])]
    if len(leaves) > _MOST_LEAVES and 2 * sum(x.size > _MOST_ELEMENTS for _, x in leaves) >= len(leaves):
        return [(name, f"{sum(x.size for _, x in leaves):,} numbers in {len(leaves)} arrays")]
    rows = [(f"{name}.{path}" if path else name, _array(x)) for path, x in leaves[:_MOST_ROWS]]
    return rows + [("", f"and {len(leaves) - len(rows):,} more")] * (len(leaves) > len(rows))


def message(solution: "Solution") -> str:
    if is_tracer(solution.retcode):
        return "The return code is traced; read the message outside the JAX transformation."
    if np.ndim(solution.retcode):
        codes, counts = np.unique(np.asarray(solution.retcode), return_counts=True)
        text = ", ".join(f"{n:,} {ReturnCode(code)}" for code, n in zip(codes, counts, strict=True))
        return text + _batch_remarks(solution)
    code = ReturnCode(int(solution.retcode))
    notes = solution._notes
    if code == ReturnCode.Stalled and notes is not None and notes.missed:
        return MISSED_ENTRY
    if code == ReturnCode.Stalled and notes is not None and notes.rootless:
        return NO_ROOT + solution._remark
    if on_plateau(solution):
        return _plateau_message(solution) + solution._remark
    text = dict(solution._statics.messages).get(code, MESSAGES[code])
    if solution._cause:  # after the first sentence, and before the general advice
        text = text.replace(". ", f". {solution._cause} ", 1)
    return text + _remarks(solution) + solution._remark


def undetermined(solution: "Solution") -> list[str]:
    """The names of the unknowns that the data leave open at one solution, if it came to rest."""
    notes = solution._notes
    if notes is None or notes.undetermined is None or solution.retcode not in AT_REST:
        return []
    if notes.rootless is not None and notes.rootless:  # the Jacobian is singular at any such minimum
        return []
    flags = np.asarray(notes.undetermined)
    if not flags.any():
        return []
    tree = solution._statics.strip("u", solution.u)
    names = element_names(tree, parts=("", ""))
    return list(dict.fromkeys(names[place] for place in element_order(tree) if flags[place]))


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_LEAVES:,} more" if len(names) > _MOST_LEAVES else ""
    return ", ".join(names[:_MOST_LEAVES]) + rest


def on_plateau(solution: "Solution") -> bool:
    notes = solution._notes
    return solution.retcode == ReturnCode.Stalled and notes is not None and bool(notes.plateau)


def _plateau_message(solution: "Solution") -> str:
    return (
        f"This is a plateau, not a minimum: the data do not determine "
        f"{_listed(undetermined(solution) or ['some unknowns'])} here, though other values do change the "
        "objective. Start where they have an effect, such as with a peak among the data."
    )


def _remarks(solution: "Solution") -> str:
    """The sentences that follow the message of one solution."""
    text = ""
    if names := undetermined(solution):
        text += (
            f" The data do not determine {_listed(names)} here: other values fit as well. Try another start, "
            "or fix or remove what is redundant."
        )
    if solution._notes is not None and solution._notes.differences:
        text += " Some derivatives were not finite, and finite differences took their place."
    return text


def is_readable(array: Any) -> bool:
    """Whether there is such an array, and no part of it is on another host."""
    return array is not None and (getattr(array, "is_fully_addressable", True) or array.is_fully_replicated)


def _batch_remarks(solution: "Solution") -> str:
    """The same for a batch, in counts."""
    notes = solution._notes
    if notes is None:
        return ""
    differenced = np.count_nonzero(np.asarray(notes.differences))
    counts = {"with finite differences for derivatives that were not finite": differenced}
    if is_readable(notes.undetermined):
        open_ended = np.asarray(notes.undetermined).any(-1) & np.isin(solution.retcode, AT_REST)
        counts["with unknowns that the data do not determine"] = open_ended.sum()
    if is_readable(notes.missed):
        counts["with derivatives outside the sparsity pattern"] = np.count_nonzero(np.asarray(notes.missed))
    if is_readable(notes.rootless):
        counts["at rest where there is no root"] = np.count_nonzero(np.asarray(notes.rootless))
    if is_readable(notes.plateau):
        counts["on a plateau"] = np.count_nonzero(np.asarray(notes.plateau))
    return "".join(f"; {count:,} {what}" for what, count in counts.items() if count)


def describe(solution: "Solution") -> str:
    """A solution in a few lines."""
    code = solution.retcode
    stats = solution.stats
    solver = solution._statics.solver
    if not all(isinstance(x, int | float) or (is_array(x) and not is_tracer(x)) for x in (code, *stats)):
        return f"Solution by {solver}, with traced fields: u={solution.u!r}"
    rows = _tree("u", solution.u)
    if np.ndim(code):
        title = f"{np.size(code):,} solutions by {solver}: {solution.message}"
        if np.size(code):
            counts = np.asarray(stats.iterations)
            rows.append(("iterations", f"median {np.median(counts):g}, at most {counts.max():,}"))
    else:
        title = f"{ReturnCode(int(code))} ({solver}): {solution.message}"
        rows.append(("objective", f"{float(solution.objective):.10g}"))
        for name in ("optimality", "violation"):
            value = getattr(solution, name)
            if value is not None and not np.isnan(value):
                rows.append((name, f"{float(value):.3g}"))
        if (minima := solution.minima) is not None and len(minima):
            rows.append(("minima", f"{len(minima):,}, the best from {minima.count[0]:,} of the starts"))
        work = f"{int(stats.fevals):,} function and {int(stats.gevals):,} gradient evaluations"
        rows.append(("iterations", f"{int(stats.iterations):,}, with {work}"))
    time = float(np.max(np.asarray(stats.time), initial=0))
    compiling = float(np.max(np.asarray(stats.compile_time), initial=0))
    if not np.isnan(time):
        interpreted = "" if np.all(stats.compiled) else ", interpreted"
        how = f", after {seconds(compiling)} of compiling" if compiling else interpreted
        rows.append(("time", seconds(time) + how))
    width = max(len(name) for name, _ in rows)
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in rows)])
