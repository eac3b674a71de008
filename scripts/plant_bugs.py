"""Plants plausible bugs in a copy of the core, one at a time. The tests must catch every one."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

# (what goes wrong, module, right code, wrong code)
LAWS, FORMULAS, CHOICE = "_noise/laws", "_noise/formulas", "_noise/choice"
CACHE, STREAMS = "_gluon/graph_cache", "_noise/streams"
BUGS = [
    ("noise of scale 0.9", LAWS, "scale=1.0", "scale=0.9"),
    ("no f", LAWS, "return x * F.rsqrt(F.abs(x) + tiny(dtype))", "return x"),
    ("shared input and output factors", LAWS, "(spec.in_units, None)", "(0, spec.units)"),
    ("recordings share held arrays", "_noise/modes", "x.detach() for x in draw", "x for x in draw"),
    ("σ reads μ's gradient array", FORMULAS, "broadcast_add(F.elem", "elemwise_add(F.elem"),
    ("a stale graph", CACHE, "(mode.kind, mode.rows,", "(None, mode.rows,"),
    ("exports freeze weight noise", FORMULAS, "if not plan.portable:", "if True:"),
    ("NaN gradient at a zero row", FORMULAS, "variance + tiny(wide)", "variance"),
    ("no σ gradient under no_noise", FORMULAS, "if not plan.training:", "if True:"),
    ("leaving a block forgets the outer mode", "_noise/modes", ".pop(owner, None)", ".clear()"),
    ("a mask picks the other rows", "control", "flatnonzero(mask)", "flatnonzero(mask == 0)"),
    (
        "bias σ divided by √q",
        "layer",
        "(units,), sigma)",
        "(units,), mx.init.Constant(0.5 / units**0.5))",
    ),
    ("copies share storage", "_gluon/copying", "[array.copy() for", "[array.detach() for"),
    ("tied layers bake one draw", "convert", "owners[source] > 1", "False"),
    ("the article's factorised bias σ", "article", "math.sqrt(_ARTICLE_NOISE_SCALE)", "0.1"),
    ("large batches take two products", CHOICE, "rows >= many", "False"),
    ("two rows get separate draws", CHOICE, "rows == 1", "rows in (1, 2)"),
    ("a frozen weight silences its bias", FORMULAS, "bias is None or not plan.training", "True"),
    ("every thread has the same stream", STREAMS, "*_forks, next(_tickets))", "*_forks)"),
    ("a copy is taken before BatchNorm is done", "convert", "mx.nd.waitall()", "pass"),
    ("a copy keeps the original's closures", "_gluon/references", "and leads_in(x)]", "and False]"),
    ("ONNX sees the example alone", "serving/onnx_checks", 'yield "random inputs", inputs', "pass"),
    ("threads share a static graph", CACHE, "current_thread() is not self._owner", "False"),
]


def first_failure(module: str, right: str, wrong: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("gluon_noisy", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "setup.cfg", folder)
        file = Path(folder, "gluon_noisy", f"{module}.py")
        source = file.read_text("utf-8")
        assert source.count(right) == 1, f"{module}.py no longer has {right!r} exactly once"
        file.write_text(source.replace(right, wrong), "utf-8")
        skipped = ("agents", "test_main.py", "test_manual.py", "test_distributed.py")
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no"]
        command += [f"--ignore=tests/{name}" for name in skipped]
        environment = {**os.environ, "PYTHONPATH": folder}  # for the tests' own subprocesses
        output = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True
        ).stdout
    return next((line.split()[1] for line in output.splitlines() if line.startswith("FAILED")), "")


if __name__ == "__main__":
    caught = 0
    for description, *change in BUGS:
        failure = first_failure(*change)
        caught += bool(failure)
        print(f"{description}: {failure or 'MISSED'}", flush=True)
    print(f"{caught} of {len(BUGS)} caught")
    sys.exit(caught < len(BUGS))
