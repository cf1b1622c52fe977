"""Installed outside the checkout, the package runs the README's first example."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind."""
    folder = tmp_path / "source"
    for name in ("optcompile", "solvers", "problems"):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def from_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of a source archive
    return next(source.glob("dist/*.whl"))


def from_git(source):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *arguments)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
@pytest.mark.slow
def test_first_example(requirement, source, tmp_path, python):
    site = tmp_path / "site"
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation")
    run(*pip, "--target", site, requirement(source))
    shutil.rmtree(source)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = python(example + "import optcompile.problems as p\nprint(p.__file__)", PYTHONPATH=str(site))
    assert "lifetime" in printed and str(site) in printed
    assert (site / "optcompile/py.typed").exists()
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == ["optcompile"]
