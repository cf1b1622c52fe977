"""A reader for the nonlinear regression files of the NIST Statistical Reference Datasets (StRD).

The 27 files are not part of this package. NIST publishes them at
https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from optcompile.problem.problem import LeastSquaresProblem
from optcompile.problems.case import Floats

Model = Callable[[jax.Array, jax.Array], jax.Array]

_CERTIFIED_DIGITS = 11


@dataclass(frozen=True, eq=False)
class NistDataset:
    """One regression problem, with the answer that NIST certifies to 11 digits.

    Attributes:
        name: NIST's name, such as `"Misra1a"`.
        x: The predictor, with shape (m,); for Nelson, the two predictors, with shape (m, 2).
        y: What `model` predicts. For Nelson that is the logarithm of the file's response.
        starts: The two starting points, with shape (2, n): the far one, then the near one.
        certified: The parameters at the minimum.
        certified_stderr: Their standard deviations.
        certified_rss: The residual sum of squares, which is twice the objective of `problem`. Lanczos1's is
            at the rounding error of `float64`, so neither it nor its standard deviations can be matched.
        model: The function `model(b, x)` of parameters and predictors.
    """

    name: str
    x: Floats = field(repr=False)
    y: Floats = field(repr=False)
    starts: Floats = field(repr=False)
    certified: Floats
    certified_stderr: Floats = field(repr=False)
    certified_rss: float
    model: Model = field(repr=False)

    @property
    def dof(self) -> int:
        """The degrees of freedom. They are counted, since Rat43's header gives 9 where there are 11."""
        return self.y.size - self.certified.size

    def residual(self, b: jax.Array, p: tuple[jax.Array, jax.Array]) -> jax.Array:
        """The model less the data, for `p = (x, y)`."""
        x, y = p
        return self.model(b, x) - y

    def problem(self, start: int = 0) -> LeastSquaresProblem:
        """The fit from `starts[start]`: 0 is NIST's "Start 1", and 1 its "Start 2"."""
        if start not in (0, 1):
            raise ValueError(f"start must be 0 (the far start) or 1 (the near one), got {start!r}.")
        return LeastSquaresProblem(self.residual, self.starts[start], (self.x, self.y))


def read_nist(path: str | PathLike[str]) -> NistDataset:
    """Read one `.dat` file, in the form in which NIST publishes it."""
    text = Path(path).read_text(encoding="latin-1")

    def find(label: str, pattern: str = r"(\S+)") -> str:
        match = re.search(rf"^{label}:\s*{pattern}", text, re.MULTILINE | re.DOTALL)
        if match is None:
            raise ValueError(f"{path} is not a NIST nonlinear regression file: it has no {label!r} section.")
        return match[1]

    name = find("Dataset Name")
    if name not in _MODELS:
        raise ValueError(f"{path} holds the dataset {name!r}, which is not one of {sorted(_MODELS)}.")

    # A row reads "b1 = <start 1> <start 2> <certified value> <standard deviation>".
    parameters = np.loadtxt(re.findall(r"^ *b\d+ *=(.+)$", text, re.MULTILINE), ndmin=2).T
    table = np.loadtxt(find("Data", r"y +x[^\n]*\n(.+)").splitlines(), ndmin=2)
    observations = int(find("Number of Observations"))
    if len(table) != observations:
        raise ValueError(f"{path} has {len(table)} rows of data, but its header promises {observations}.")

    return NistDataset(
        name=name,
        x=table[:, 1] if table.shape[1] == 2 else table[:, 1:],
        y=np.log(table[:, 0]) if name == "Nelson" else table[:, 0],
        starts=parameters[:2],
        certified=parameters[2],
        certified_stderr=parameters[3],
        certified_rss=float(find("Residual Sum of Squares")),
        model=_MODELS[name],
    )


def nist_datasets(folder: str | PathLike[str]) -> list[NistDataset]:
    """Read every `.dat` file in `folder`, in the order of their names."""
    paths = sorted(Path(folder).glob("*.dat"))
    if not paths:
        raise FileNotFoundError(f"There is no .dat file in {folder}: pass the folder of NIST's files.")
    return [read_nist(path) for path in paths]


def digits(found: ArrayLike, certified: ArrayLike) -> float:
    """The fewest correct digits over the parameters: the least `-log10(|found - certified| / |certified|)`.

    The score lies between 0, which is also that of a NaN, and the 11 digits that NIST certifies.
    """
    found, certified = np.asarray(found, dtype=np.float64), np.asarray(certified, dtype=np.float64)
    if found.shape != certified.shape:
        raise ValueError(f"found has shape {found.shape}, but certified has shape {certified.shape}.")
    error = np.max(np.abs(found - certified) / np.abs(certified))
    return float(-np.log10(max(error, 10.0**-_CERTIFIED_DIGITS))) if error < 1 else 0.0


def _saturation(b: jax.Array, x: jax.Array) -> jax.Array:
    return b[0] * (1 - jnp.exp(-b[1] * x))


def _chwirut(b: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def _three_decays(b: jax.Array, x: jax.Array) -> jax.Array:
    return b[0] * jnp.exp(-b[1] * x) + b[2] * jnp.exp(-b[3] * x) + b[4] * jnp.exp(-b[5] * x)


def _two_peaks(b: jax.Array, x: jax.Array) -> jax.Array:
    first = b[2] * jnp.exp(-(((x - b[3]) / b[4]) ** 2))
    second = b[5] * jnp.exp(-(((x - b[6]) / b[7]) ** 2))
    return b[0] * jnp.exp(-b[1] * x) + first + second


def _cubic_ratio(b: jax.Array, x: jax.Array) -> jax.Array:
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)


def _three_cycles(b: jax.Array, x: jax.Array) -> jax.Array:
    def cycle(months: jax.Array | float, cosine: jax.Array, sine: jax.Array) -> jax.Array:
        angle = 2 * jnp.pi * x / months
        return cosine * jnp.cos(angle) + sine * jnp.sin(angle)

    return b[0] + cycle(12.0, b[1], b[2]) + cycle(b[3], b[4], b[5]) + cycle(b[6], b[7], b[8])


_MODELS: dict[str, Model] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _three_cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _two_peaks,
    "Gauss2": _two_peaks,
    "Gauss3": _two_peaks,
    "Hahn1": _cubic_ratio,
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos1": _three_decays,
    "Lanczos2": _three_decays,
    "Lanczos3": _three_decays,
    "MGH09": lambda b, x: b[0] * (x**2 + b[1] * x) / (x**2 + b[2] * x + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-b[3] * x) + b[2] * jnp.exp(-b[4] * x),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - 1 / jnp.sqrt(1 + 2 * b[1] * x)),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * jnp.exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / jnp.pi,
    "Thurber": _cubic_ratio,
}
