"""Runs the examples in the README, the manual and the notebooks, as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def name(path):
    return path.name


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=name)
def test_notebook_runs(notebook, tmp_path):
    nbclient.execute(nbformat.read(notebook, as_version=4), cwd=tmp_path)


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name)
def test_examples_run(page, tmp_path):
    """A page's blocks run in order in one process, which starts with JAX's defaults."""
    script = tmp_path / "example.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    environment = os.environ | {"MPLBACKEND": "Agg"}
    assert subprocess.call([sys.executable, script], cwd=tmp_path, env=environment) == 0


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_in_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = re.findall(r" as (\w+)", (ROOT / "lqrkhs_jax" / "__init__.py").read_text("utf-8"))
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []
