"""Figures, drawn with Matplotlib: `pip install "optcompile[plot]"`."""

from optcompile.plot.fits import fit
from optcompile.plot.histories import convergence
from optcompile.plot.intervals import contour, profile

__all__ = ["contour", "convergence", "fit", "profile"]
