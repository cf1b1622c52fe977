"""The Poisson likelihood of counts, as least squares in the residuals of the deviance.

For a mean `m` and a count `y`, the deviance is `2 (m - y + y log(y / m))`: twice the negative log-likelihood,
less that of a perfect model (Baker and Cousins, 1984). A residual is its signed square root.
"""

import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, cast
from optcompile.problem.losses import LeastSquaresTraces
from optcompile.problem.tracing import Data

# The root for an empty bin, `sqrt(2 m)`, has no finite slope at zero, where Gauss-Newton steps would come to
# rest. So its residual, though not the objective, is that of a mean which is higher by this.
_OFFSET = 1e-4
_SERIES_BELOW = 0.05  # relative excess of the mean, below which the logarithm would cancel
_TERMS = 12  # which then reach the precision of float64


class CountTraces(LeastSquaresTraces):
    """The root gives the means. The counts are the last array of `p`."""

    likelihood = True

    def _terms(self, leaves: Leaves, data: Data) -> tuple[Leaves, Leaves]:
        (mean,), (counted,) = leaves, data.masks
        mean, counts = jnp.where(counted, mean, 1), jnp.where(counted, cast(data.p[-1], mean.dtype), 1)
        mean, empty = jnp.where(mean < 0, np.nan, mean), counts == 0
        residual = _signed_root(jnp.where(empty, 1, mean), jnp.where(empty, 1, counts))
        square = jnp.where(empty, 2 * mean, residual**2)
        return [jnp.where(empty, jnp.sqrt(2 * (mean + _OFFSET)), residual)], [square]


def _signed_root(mean: AnyArray, counts: AnyArray) -> AnyArray:
    """It is smooth where the two are equal."""
    excess = (mean - counts) / counts
    near = jnp.abs(excess) < _SERIES_BELOW
    small, large, ratio = (
        jnp.where(near, excess, 0),
        jnp.where(near, 1, excess),
        jnp.where(near, 2, mean / counts),
    )
    series: AnyArray = 0.0
    for power in reversed(range(_TERMS)):
        series = 2 / (power + 2) - small * series
    root = jnp.sqrt(counts * jnp.where(near, series, 2 * (large - jnp.log(ratio))))
    return root * jnp.where(near, small, jnp.sign(large))
