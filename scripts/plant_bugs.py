"""Plants plausible bugs in a copy of the package, one at a time. The tests must catch every one."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

LAWS, FORMULAS, CHOICE, MODES = (f"_noise/{x}" for x in ("laws", "formulas", "choice", "modes"))
CACHE, STREAMS, ONNX = "_gluon/graph_cache", "_noise/streams", "serving/onnx_checks"
SAMPLERS, TRACING = "_noise/samplers", "serving/tracing"

# For each test file, the bugs that it must catch: (what goes wrong, module, right code, wrong code)
BUGS = {
    "_noise/test_laws": [
        ("noise of scale 0.9", SAMPLERS, "scale=1.0", "scale=0.9"),
        ("no f", LAWS, "return x * F.rsqrt(F.abs(x) + tiny(dtype))", "return x"),
        ("shared input and output factors", LAWS, "(spec.in_units, None)", "(0, spec.units)"),
    ],
    "test_control": [
        ("recordings share held arrays", MODES, "draw[index].detach()", "draw[index]"),
        ("a stale graph", CACHE, "_LayerKey(x._modes.current.kind,", "_LayerKey(None,"),
        ("leaving a block forgets the outer mode", MODES, ".pop(owner, None)", ".clear()"),
        ("a mask picks the other rows", "_held", "flatnonzero(mask)", "flatnonzero(mask == 0)"),
    ],
    "test_conformance": [
        ("σ reads μ's gradient array", FORMULAS, "broadcast_add(F.elem", "elemwise_add(F.elem"),
        ("large batches take two products", CHOICE, "rows >= many", "False"),
        (
            "Gluon exports a stale graph",
            CACHE,
            "if example := self._example:",
            "if example := None:",
        ),
        (
            "fresh_noise turns noise off",
            "control",
            "_switch_to(FRESH, net)",
            "_switch_to(OFF, net)",
        ),
        ("two rows get separate draws", CHOICE, "rows == 1", "rows in (1, 2)"),
        (
            "a frozen weight silences its bias",
            FORMULAS,
            "None or not plan.training",
            "None or True",
        ),
    ],
    "_noise/test_formulas": [
        ("NaN gradient at a zero row", FORMULAS, "variance + tiny(wide)", "variance"),
        (
            "half-precision x under AMP",
            FORMULAS,
            "F.cast(_features_last(F, plan, x), wide)",
            "widened(_features_last(F, plan, x))",
        ),
        ("no σ gradient under no_noise", FORMULAS, "if not plan.training:", "if True:"),
    ],
    "_gluon/test_graph_cache": [
        ("exports freeze weight noise", FORMULAS, "if not plan.portable:", "if True:")
    ],
    "test_layer": [
        (
            "bias σ divided by √q",
            "layer",
            "(units,), sigma)",
            "(units,), mx.init.Constant(0.5 / units**0.5))",
        )
    ],
    "_noise/test_streams": [
        ("every thread has the same stream", STREAMS, "*_forks, next(_tickets))", "*_forks)"),
        ("threads share a static graph", CACHE, "key.is_by_owner and", ""),
    ],
    "test_convert": [
        ("copies share storage", "_gluon/copying", "[array.copy() for", "[array.detach() for"),
        ("tied layers bake one draw", "convert", "owners[source] > 1", "False"),
    ],
    "_gluon/test_copying": [
        (
            "a copy is taken before BatchNorm is done",
            "convert",
            "blocks.wait_for_statistics(net)",
            "pass",
        ),
        ("a copy keeps the original's closures", "_gluon/references", "leads_in(x)]", "False]"),
        (
            "a copy overlooks properties",
            "_gluon/references",
            "names |= _names(value.__code__)",
            "pass",
        ),
    ],
    "serving/test_exports": [
        (
            "ONNX sees the example alone",
            ONNX,
            'yield "random inputs", random_inputs(resize)',
            "pass",
        )
    ],
    "serving/test_checks": [
        ("an export is never run", TRACING, "check_same_outputs(compared, net, arguments)", "pass"),
        ("the largest output sets the tolerance", "serving/graph", "1e-6, 1e-4)", "1e-6, None)"),
        ("a random mask hides ONNX's faults", ONNX, "len(example) > 1", "False"),
    ],
    "serving/test_noise_input": [
        (
            "layers share their columns",
            "serving/noise_input",
            "columns = noise.slice_axis(1, start, end if end < width else None)",
            "columns = noise.slice_axis(1, 0, end - start)",
        )
    ],
    "generated/test_networks": [
        ("branches draw depth first", SAMPLERS, "run_after(sample, self._last)", "pass"),
        ("a dropped output draws nothing", SAMPLERS, "run_after(first, self._last)", "pass"),
    ],
    "_noise/test_box_muller": [
        ("a seed leaves NumPy's bits alone", STREAMS, "True, None", "True, _thread.bits"),
        ("half of the angles", "_noise/box_muller", "np.pi * 2.0**-31", "np.pi * 2.0**-32"),
    ],
    "test_held": [
        (
            "a scale reaches both factors",
            LAWS,
            "draw[0], draw[1] * scale",
            "draw[0] * scale, draw[1] * scale",
        ),
        (
            "rows take sorted seeds",
            "_noise/draws",
            "enumerate(dict.fromkeys(seeds))",
            "enumerate(sorted(set(seeds)))",
        ),
    ],
    "agents/test_stops": [
        (
            "a forked simulator keeps our handlers",
            "agents/stops",
            "    _install(_first_handlers)\n",
            "",
        ),
        (
            "simulators outlive A3C",
            "agents/learning/workers",
            "os.killpg(process.pid, signal.SIGKILL)",
            "pass",
        ),
    ],
    "agents/learning/test_rewards": [
        (
            "an outlier sets the scale",
            "agents/learning/rewards",
            "_OUTLIER_RATIO = 4",
            "_OUTLIER_RATIO = 1e99",
        ),
        (
            "a score that is paid once counts as a steady prize",
            "agents/learning/rewards",
            "step.reward == self._last_reward > 0",
            "step.reward > 0",
        ),
    ],
    "agents/learning/test_explorer": [
        (
            "the explorer's σ never learns",
            "agents/learning/explorer",
            "self._sigma_adam.step(rate)",
            "pass",
        ),
    ],
    "test_article": [
        ("the article's factorised bias σ", "article", "math.sqrt(_ARTICLE_NOISE_SCALE)", "0.1")
    ],
}


def first_failure(tests: str, module: str, right: str, wrong: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("gluon_noisy", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "setup.cfg", folder)
        file = Path(folder, "gluon_noisy", f"{module}.py")
        source = file.read_text("utf-8")
        assert source.count(right) == 1, f"{module}.py no longer has {right!r} exactly once"
        file.write_text(source.replace(right, wrong), "utf-8")
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", f"tests/{tests}.py"]
        environment = {**os.environ, "PYTHONPATH": folder}  # for the tests' own subprocesses
        output = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True
        ).stdout
    return next((line.split()[1] for line in output.splitlines() if line.startswith("FAILED")), "")


if __name__ == "__main__":
    bugs, caught = [(tests, *bug) for tests in BUGS for bug in BUGS[tests]], 0
    for tests, description, *change in bugs:
        failure = first_failure(tests, *change)
        caught += bool(failure)
        print(f"{description}: {failure or 'MISSED'}", flush=True)
    print(f"{caught} of {len(bugs)} caught")
    sys.exit(caught < len(bugs))
