"""The manual, the quickstart and the notebooks run as written."""

import os
import re
import shutil
import socket
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import nbclient
import nbformat
import pytest

from helpers import ROOT, run_python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_blocks(page, tmp_path):
    shutil.copy(ROOT / "tests" / "data" / "article-factorised.params", tmp_path)
    run_python("\n".join(code_blocks(page, "python")), cwd=tmp_path)


def shell_script(page):
    """Installs are left to scripts/install-matrix, and training is cut short."""
    script = "\n".join(code_blocks(page, "sh"))
    script = re.sub(r"^(scripts/|pip install).*", "", script, flags=re.M)
    return re.sub(r"(gluon-noisy train .*)", r"\1 --steps 50", script).strip()


def test_the_install_pages_name_scripts_extras_and_bounds_that_exist():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    scripts = set(re.findall(r"\bscripts/[\w-]+(?![\w.-])", text))
    assert "scripts/quickstart" in scripts
    assert all(os.access(ROOT / name, os.X_OK) for name in scripts)

    setup, install = ConfigParser(), (ROOT / "docs" / "install.md").read_text("utf-8")
    setup.read(ROOT / "setup.cfg")
    first_column = " ".join(re.findall(r"^\| (`[a-z`, ]+`) \|", install, re.M))
    assert set(re.findall(r"\w+", first_column)) == set(setup["options.extras_require"])
    # The GPU install skips our requirements, so it must repeat their bounds.
    bounds = re.findall(r"numpy>=[\d.]+,(<[\d.]+)", setup["options"]["install_requires"])
    assert re.findall(r"'numpy(<[\d.]+)'", install) == bounds


@pytest.mark.parametrize("page", list(filter(shell_script, PAGES)), ids=lambda page: page.name)
def test_shell_blocks(page, tmp_path):
    (tmp_path / ".venv").symlink_to(Path(sys.executable).parent.parent)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for block in code_blocks(page, "python"):
        if module := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / module[1]).write_text(block)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = re.sub(r"(?<=ROOT_PORT=)\d+", str(port), shell_script(page))
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert b"Traceback" not in result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_quickstart_learns_and_agrees(tmp_path):
    output = run_python((ROOT / "examples" / "quickstart.py").read_text(), cwd=tmp_path).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 10
    assert output.count("agree") == 2


@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_notebooks_run_and_are_saved_with_their_plots(file, tmp_path):
    def plots():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(file, as_version=4)
    saved = plots()
    for cell in notebook.cells:  # training is cut short
        cell.source = re.sub(r"\b(7500|15_000)\b", "200", cell.source)
    nbclient.execute(notebook, cwd=tmp_path)
    assert plots() == saved > 0
