"""What a problem says of its noise, and the parts of a fit's chi-squared: by data set, and by prior."""

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import Leaves
from optcompile.base.ordering import user_order
from optcompile.core import Objective
from optcompile.fitting.report import Noise, Parts
from optcompile.problem import Instance
from optcompile.problem.data_sets import DataSets
from optcompile.problem.noise import Observations
from optcompile.problem.priors import own_places


def noise_of(instance: Instance) -> Noise:
    model = instance.model
    priors = instance.inputs.data.priors
    noise = Noise(
        rows=model.residual_count,
        counts=model.traces.likelihood,
        priors=tuple(own_places(priors, model).tolist()) if priors else (),
    )
    p = model.places_in_p
    if not isinstance(p, Observations):
        return noise
    sets = DataSets.of(p.y)
    return noise._replace(
        weighted=p.sigma is not None or p.whitener is not None,
        sets=tuple(zip(sets.names, user_order(p.y), strict=True)) if sets.joint else (),
    )


def parts_needed(noise: Noise) -> list[str]:
    return ["chi2_by_set"] if noise.sets else []


def parts_of_chi2(objective: Objective, u: Leaves) -> Parts:
    priors = objective.data.priors
    parts = Parts(chi2=None, points=None, mean=priors and priors.mean, sd=priors and priors.sd)
    if "chi2_by_set" not in objective.functions:
        return parts
    likes = jax.tree.leaves(jax.eval_shape(lambda: objective.call("value", u).residual))
    pairs = zip(objective.data.masks, likes, strict=False)
    points = [mask.sum(dtype=np.int32) * (2 if like.dtype.kind == "c" else 1) for mask, like in pairs]
    return parts._replace(chi2=objective.call("chi2_by_set", u), points=jnp.stack(points))
