"""Every example runs, and checks its own result."""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.running import Checks

QUICK = {"quick_start", "own_solver"}
EXAMPLES = [
    pytest.param(path, marks=[pytest.mark.slow] * (path.stem not in QUICK))
    for path in sorted((Path(__file__).parent.parent / "examples").glob("*.py"))
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.compiled
def test_example(example, tmp_path, monkeypatch, capfd):
    if example.stem not in QUICK:  # their error bars and plots need not all be compiled
        monkeypatch.setenv("OPTCOMPILE_COMPILE", "auto")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example)])
    source, checks = example.read_text(), Checks()
    for package in re.findall(r"^(?:import|from) (diffrax|equinox|flax|mlxtend)\b", source, re.MULTILINE):
        pytest.importorskip(package)
    checks.run(source, example, {})
    plt.close("all")
    assert checks.passed
    if example.stem == "two_processes":  # its other checks run in the processes that it starts
        assert capfd.readouterr().out.count("10,000 Success") == 2
    else:
        assert checks.passed == checks.written
    figures = {path.name: plt.imread(path).std() > 0 for path in tmp_path.glob("*.png")}
    assert figures == dict.fromkeys(re.findall(r'savefig\("(.+?)"', source), True)
