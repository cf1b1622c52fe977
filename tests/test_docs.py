"""Every code block of the manual runs, and so does every example in a docstring."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import optcompile as oc
from tests.running import Checks

ROOT = Path(__file__).parent.parent
SLOW = {
    "batches",
    "blackbox",
    "differentiation",
    "fitting",
    "kinks",
    "noise",
    "profiles",
    "roots",
    "solvers",
    "sparsity",
    "starts",
    "training",
}
COMPILED = {"README", "batches", "caching", "training"}
PAGES = [
    pytest.param(
        page,
        marks=[pytest.mark.slow] * (page.stem in SLOW) + [pytest.mark.compiled] * (page.stem in COMPILED),
    )
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, namespace, checks = page.read_text(), {}, Checks()
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        checks.run(lines_before + block[1], page, namespace)
    plt.close("all")
    assert checks.passed == checks.written
    if not checks.written:  # a page without a check of its own must print a solved problem
        assert "Success (" in capsys.readouterr().out


@pytest.mark.slow
def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(oc.__path__, "optcompile.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_reference_covers_every_export():
    listed = re.findall(r"^::: optcompile\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert set(oc.__all__) <= set(listed)
