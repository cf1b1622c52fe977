"""Read `priors`: Gaussian terms, each of which adds the residual `(unknown - mean) / sd`, its *pull*."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, flatten_real, namespace, real_mask
from optcompile.problem.bounds import Stacking, spread
from optcompile.problem.conversion import Axes, any_visible
from optcompile.problem.model import Model
from optcompile.problem.names import element_names
from optcompile.problem.tracing import Priors
from optcompile.problem.unknowns import Raveling


def read_priors(
    given: PyTree, unknowns: Raveling, real: np.dtype, axes: Sequence[Axes], stacking: Stacking | None = None
) -> Priors | None:
    """None if there are none. In a batch, `mean` and `sd` get the leading axes of any that vary."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f'priors must be a dict such as {{"rate": (mean, sd)}}, not {given!r:.60}.')

    def part(pick: Callable[[Any], Any], default: Any) -> Leaves:
        return spread(_each_pair(pick, given), unknowns.tree, default, "priors", "u0", axes, stacking)

    places = np.flatnonzero(real_mask(part(lambda _: True, False), unknowns.likes, np))
    if not places.size:
        return None
    mean = _real_vector(part(lambda pair: pair[0], 0.0), unknowns, real, is_width=False)[..., places]
    sd = _real_vector(part(lambda pair: pair[1], 1.0), unknowns, real, is_width=True)[..., places]
    if any_visible(lambda x: ~np.isfinite(x), mean) or any_visible(lambda x: ~((x > 0) & (x < np.inf)), sd):
        raise ValueError(
            f"Each of priors needs a finite mean and a finite, positive sd, unlike some in {given!r:.80}. "
            "To hold an unknown use fixed; for no prior, leave its name out."
        )
    return Priors(places=places.astype(np.int32), mean=mean, sd=sd)


def placeholders(given: PyTree) -> PyTree:
    """Priors on the same unknowns, for the problem that stands for each fit of a batch."""
    return _each_pair(lambda _: (0.0, 1.0), given) if isinstance(given, Mapping) else given


def through_ties(priors: Priors | None, model: Model) -> Priors | None:
    """With the places of tied unknowns moved to where their computed values are."""
    if priors is None or model.ties is None:
        return priors
    places = np.arange(model.size, dtype=np.int32)
    places[model.ties.places] = model.size + np.arange(len(model.ties.places))
    return priors._replace(places=places[priors.places])


def check_counted_once(priors: Priors | None, model: Model) -> None:
    """Refuse priors on two unknowns that a tie makes equal, as one name with a star easily gives."""
    if priors is None or model.ties is None:
        return
    copies = model.ties.copies(priors.places)
    if copies.size:
        names = [element_names(model.unknowns.tree)[place] for place in copies[:2]]
        raise ValueError(
            f"priors has both {names[0]} and {names[1]}, which are tied to be equal, so that knowledge would "
            "count twice. Give the prior to only one of them."
        )


def own_places(priors: Priors, model: Model) -> np.ndarray:
    """The inverse of `through_ties`."""
    tied = model.ties.places if model.ties else np.zeros(0, int)
    return np.concatenate([np.arange(model.size), tied])[priors.places]


def _each_pair(fn: Callable[[Any], Any], given: Any, name: str = "priors") -> PyTree:
    if isinstance(given, Mapping):
        return {key: _each_pair(fn, value, f"{name}[{key!r}]") for key, value in given.items()}
    if given is None:
        return None
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not is_pair or any(x is None or isinstance(x, tuple | Mapping) for x in given):
        raise TypeError(
            f"{name} must be a tuple (mean, sd), not {given!r:.60}. For an array either may be an array; or "
            "name each entry, as in 'u[0]' or 'peaks[0].width'."
        )
    return fn(given)


def _real_vector(leaves: Leaves, unknowns: Raveling, real: np.dtype, is_width: bool) -> AnyArray:
    """As `flatten_real`. A real width serves both parts of a complex unknown."""
    xp = namespace(*leaves)
    pairs = list(zip(map(xp.asarray, leaves), unknowns.likes, strict=True))
    fits = max((x.shape[: x.ndim - like.ndim] for x, like in pairs), key=len)
    parts = []
    for x, like in pairs:
        x = xp.broadcast_to(x, fits + like.shape)
        if like.dtype.kind == "c":
            parts += [x, x] if is_width and x.dtype.kind != "c" else [x.real, x.imag]
        elif x.dtype.kind == "c":
            raise TypeError("priors has a complex number for a real unknown; give a real mean and sd.")
        else:
            parts.append(x)
    return flatten_real(parts, real, xp, len(fits))
