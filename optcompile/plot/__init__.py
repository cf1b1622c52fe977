"""Figures, drawn with Matplotlib: `pip install "optcompile[plot]"`."""

from optcompile.plot.diagnostics import contour, convergence, minima, profile
from optcompile.plot.fits import fit

__all__ = ["contour", "convergence", "fit", "minima", "profile"]
