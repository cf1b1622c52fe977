"""How well a model fits, and what the errors assume. All of it works on any leading axes."""

from typing import NamedTuple

import jax.scipy.special
import numpy as np
import scipy.special

from optcompile.base.arrays import AnyArray, namespace
from optcompile.fitting.curvature import Measured


class Noise(NamedTuple):
    """What the problem says of its data."""

    rows: int = 0  # real residuals, those that are left out included; 0 if that is not known
    counts: bool = False  # whether they are Poisson's
    weighted: bool = False  # whether it has their `sigma`


class Goodness(NamedTuple):
    measured: Measured
    absolute_sigma: bool
    noise: Noise

    @property
    def scaled(self) -> bool:
        """Whether the noise was estimated from the residuals."""
        return self.measured.dof is not None and not (self.absolute_sigma or self.noise.counts)

    @property
    def robust(self) -> bool:
        """Whether the loss discounts outliers, so that the fit does not minimise `chi2`."""
        return self.measured.chi2 is not None

    @property
    def chi2(self) -> AnyArray | None:
        if self.measured.dof is None:
            return None
        return self.measured.chi2 if self.robust else 2 * self.measured.value

    @property
    def redchi(self) -> AnyArray | None:
        dof = self.measured.dof
        if dof is None:
            return None
        return self.chi2 / namespace(dof).where(dof > 0, dof.astype(self.measured.value.dtype), np.nan)

    @property
    def variance(self) -> np.ndarray:
        """On the host: twice the rise of the objective at one standard error."""
        return np.asarray(self.measured.spread.sigma, float) ** 2

    @property
    def free(self) -> AnyArray:
        """The number of directions that the data determine."""
        return self.measured.spread.rank - (0 if self.measured.active is None else self.measured.active)

    @property
    def points(self) -> AnyArray:
        return (self.measured.dof + self.free).astype(self.measured.value.dtype)

    @property
    def log_likelihood(self) -> AnyArray:
        """But for a constant. It is that of the loss, since outliers would decide one from `chi2`."""
        value, sigma = self.measured.value, self.measured.spread.sigma
        with np.errstate(all="ignore"):
            if self.scaled:
                return -self.points / 2 * namespace(value).log(2 * value / self.points)
            return -value / sigma**2

    @property
    def aic(self) -> AnyArray:
        return 2 * (self.free.astype(self.measured.value.dtype) - self.log_likelihood)

    @property
    def bic(self) -> AnyArray | None:
        if self.measured.dof is None:
            return None
        with np.errstate(divide="ignore", invalid="ignore"):
            penalty = namespace(self.free).log(self.points) * self.free.astype(self.points.dtype)
            return penalty - 2 * self.log_likelihood

    @property
    def pvalue(self) -> AnyArray | None:
        value, dof = self.measured.value, self.measured.dof
        if dof is None or self.robust or (self.scaled and not self.noise.weighted):
            return None
        special = scipy.special if (xp := namespace(value, dof)) is np else jax.scipy.special
        return special.gammaincc(xp.where(dof > 0, dof.astype(value.dtype) / 2, np.nan), value)

    def rise(self, level: float, dimensions: int) -> np.ndarray:
        """Of the objective, at the edge of a confidence region.

        That is by Wilks's theorem, or by the F test where the noise was estimated (Bates and Watts, 1988).
        """
        quantile = scipy.special.chdtri(dimensions, 1 - level)
        if self.scaled:
            quantile = dimensions * scipy.special.fdtri(dimensions, np.asarray(self.measured.dof), level)
        return self.variance * quantile / 2

    def heading(self) -> list[str]:
        """Of one fit's report."""
        dof = self.measured.dof
        if dof is None:
            errordef = float(self.variance) / 2
            meaning = {
                "0.5": "a negative log-likelihood; for a chi-squared, pass errordef=1",
                "1": "a chi-squared",
            }
            kind = meaning.get(f"{errordef:.6g}")
            return [
                f"Errors from the Hessian, with errordef={errordef:.6g}"
                + (f", as for {kind}" if kind else "")
            ]
        statistic = "deviance" if self.noise.counts else "chi2"
        lines = [f"{statistic} {self.chi2:.6g} with {dof:,} degrees of freedom"]
        if dof > 0:
            lines[0] += f", reduced {self.redchi:.4g}"
        if dof > 0 and self.pvalue is not None:
            lines[0] += f", p = {self.pvalue:.3g}"
        if self.robust:
            lines.append("The loss is robust: the errors discount outliers, but chi2 counts them in full")
        if (missing := self.noise.rows - int(self.points)) > 0:
            lines.append(f"{missing:,} of {self.noise.rows:,} points left out")
        if self.noise.counts:
            lines.append("Errors from the Poisson likelihood; p is rough where means are below about 5")
        elif self.scaled and dof:
            advice = "; if sigma is exact, pass absolute_sigma=True" if self.noise.weighted else ""
            lines.append("Errors scaled to the scatter of the residuals" + advice)
        elif self.scaled:
            lines.append("No scatter is left to scale the errors to; add data, or pass absolute_sigma=True")
        return lines
