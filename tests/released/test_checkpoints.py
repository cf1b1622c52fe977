"""Checkpoints of the releases (formats 1 and 2) resume, and go on as their uninterrupted runs did."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optcompile as oc
from tests.released.definitions import (
    CHECKPOINTS,
    FIRST,
    FOLLOWED,
    HALTED,
    SECOND,
    flat,
    run_until,
    unpack,
    wide_bowl,
)

orbax = pytest.importorskip("orbax.checkpoint")

CASES = {f"{release}/{name}": case for release, cases in CHECKPOINTS.items() for name, case in cases.items()}
QUICK = (f"{FIRST}/LBFGS", f"{FIRST}/Adam-minibatches", f"{FIRST}/constrained-default", f"{SECOND}/curve")
TOLERANCE = {"rtol": 1e-6, "atol": 1e-9}  # for rounding, over the few iterations that are followed
# This one's subproblem ends among those iterations, and the next subproblem is not the release's.
SHARED_ITERATES = {f"{FIRST}/AugmentedLagrangian": 2}
SHARED_ITERATES[f"{SECOND}/InteriorPoint"] = 1  # the release did not limit the length of a step
SHARED_ITERATES[f"{SECOND}/blackbox"] = 1  # its differences took other steps


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in CHECKPOINTS:
        unpack(release, "checkpoints.tar.xz", folder / release)
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in CASES]
)
def test_a_checkpoint_resumes(name, released, tmp_path):
    case, record = CASES[name], json.loads((released / f"{name}.json").read_text())
    folder, saved = shutil.copytree(released / name, tmp_path / "run"), case.iteration

    sol, seen = run_until(case, saved + FOLLOWED, checkpoint=folder)
    assert [row[0] for row in seen] == list(range(saved + 1, saved + FOLLOWED + 1))
    shared = SHARED_ITERATES.get(name, FOLLOWED)
    assert_allclose(seen[:shared], record["iterates"][:shared], **TOLERANCE)
    if shared == FOLLOWED:
        assert list(sol.stats[:3]) == record["counts"]
        assert_allclose(flat(sol.multipliers), record["multipliers"], **TOLERANCE)
    if record["history"]:
        history, expected = np.array(sol.history), np.array(record["history"])
        assert_array_equal(history[:, : saved + 1], expected[:, : saved + 1])
        assert_allclose(history, expected, **TOLERANCE)

    sol = oc.solve(case.problem(), case.solver, checkpoint=folder, **dict(case.options))
    assert sol.retcode == (
        oc.ReturnCode.MaxIters if "epochs" in dict(case.options) else oc.ReturnCode.Success
    )
    assert_allclose(flat(sol.u), case.minimum or record["end"], rtol=1e-5)
    if sol.multipliers is not None:
        assert_allclose(flat(sol.multipliers), [-1, 0], atol=1e-5)


# In one that is left out, the saved point is the minimum, which an earlier start found and the run must keep.
# The other takes full Newton steps, which need no state.
@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith(("best-found", "root"))])
def test_a_restart_would_not_pass_for_a_resumption(name, released):
    """The release also ran each solver afresh from the saved point, without the state of the checkpoint."""
    record = json.loads((released / f"{name}.json").read_text())
    columns = slice(1, 1 + len(CASES[name].minimum or record["end"]))
    resumed, afresh = (np.array(rows)[:, columns] for rows in (record["iterates"], record["afresh"]))
    assert np.abs(resumed[: len(afresh)] - afresh).max() > 1000 * TOLERANCE["rtol"]


def test_a_checkpoint_that_the_release_could_not_resume_for_its_folders_name(tmp_path):
    folder = unpack(SECOND, "brackets.tar.xz", tmp_path) / "run[1]"
    case = HALTED["HeavyBall"]
    last = case.iteration + FOLLOWED
    assert_allclose(run_until(case, last, checkpoint=folder)[1], run_until(case, last)[1][-FOLLOWED:])


def test_magnitudes_that_were_stored_as_integers_are_taken_over(tmp_path):
    folder = unpack(SECOND, "wide.tar.xz", tmp_path) / "run"
    resumed = oc.solve(wide_bowl(), oc.LBFGS(2), maxiters=6, checkpoint=folder)
    assert_allclose(resumed.u, oc.solve(wide_bowl(), oc.LBFGS(2), maxiters=6).u, **TOLERANCE)
    saved = orbax.PyTreeCheckpointer().restore(max(folder.iterdir()) / "arrays")
    assert resumed.u.max() < 7
    assert_array_equal(saved["state.solver.termination.monitor.largest"], 8.0)
