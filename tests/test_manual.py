"""The manual, the quickstart and the notebooks run as written."""

import os
import re
import shutil
import socket
import subprocess
import sys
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


@pages_with("sh")
def test_shell_blocks(page, tmp_path):
    """Installs are left to scripts/install-matrix, and training is cut short."""
    (tmp_path / ".venv").symlink_to(Path(sys.executable).parent.parent)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for block in code_blocks(page, "python"):
        if module := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / module[1]).write_text(block)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = "\n".join(code_blocks(page, "sh"))
    for name in re.findall(r"^(scripts/\S+)", script, re.M):
        assert os.access(ROOT / name, os.X_OK)
    script = re.sub(r"^(scripts/|pip install).*", "", script, flags=re.M)
    script = re.sub(r"(gluon-noisy train .*)", r"\1 --steps 50", script)
    script = re.sub(r"(?<=ROOT_PORT=)\d+", str(port), script)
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
    nbclient.execute(notebook, cwd=tmp_path)
    assert plots() == saved > 0
