"""Plants plausible bugs in a copy of the core, one at a time. The tests must catch every one."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

# (what goes wrong, module, right code, wrong code)
BUGS = [
    ("noise of scale 0.9", "noise", "normal(size=shape,", "normal(scale=0.9, size=shape,"),
    ("no f", "noise", "return x * F.rsqrt(F.abs(x) + tiny(dtype))", "return x"),
    (
        "shared input and output factors",
        "noise",
        "(spec.in_units, None)",
        "(0, spec.units)",
    ),
    ("recordings share held arrays", "noise", "x.detach() for x in draw", "x for x in draw"),
    ("σ reads μ's gradient array", "formulas", "broadcast_add(F.elem", "elemwise_add(F.elem"),
    ("a stale graph", "graphs", "(x.noise_state.mode, x.noise_state.rows,", "(x.noise_state.rows,"),
    ("exports freeze weight noise", "formulas", "if plan.portable:", "if False:"),
    ("NaN gradient at a zero row", "formulas", "variance + tiny(plan.dtype)", "variance"),
    ("no σ gradient under no_noise", "formulas", "if training or shape is None", "if False"),
    ("leaving a block forgets the outer mode", "control", "state = state\n", "state = FRESH\n"),
    ("a mask picks the other rows", "control", "flatnonzero(mask)", "flatnonzero(mask == 0)"),
    (
        "bias σ divided by √q",
        "layer",
        "(units,), sigma)",
        "(units,), mx.init.Constant(0.5 / units**0.5))",
    ),
    ("copies share storage", "_gluon", "[array.copy() for", "[array.detach() for"),
    ("tied layers bake one draw", "convert", "owners.count(source) > 1", "False"),
    ("the article's factorised bias σ", "article", "math.sqrt(_ARTICLE_NOISE_SCALE)", "0.1"),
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
