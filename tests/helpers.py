"""Networks for the tests, and the mathematics stated in NumPy alone."""

import csv
import importlib.util
import math
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, hold_noise, no_noise

ROOT = Path(__file__).parent.parent
FORMAT_1 = ROOT / "tests" / "data" / "run-format-1"
FORMAT_2 = ROOT / "tests" / "data" / "run-format-2"
EXECUTIONS = {
    "imperative": {"active": False},
    "hybridized": {},
    "static": {"static_alloc": True, "static_shape": True},
}
needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnx"), reason="needs onnx")
FACTOR_VARIANCE = np.sqrt(2 / np.pi)
# Settings with which the agents solve the toy environments in a second or two.
QUICK = {
    "steps": 600,
    "warmup_steps": 50,
    "evaluate_every": 300,
    "hidden_units": 16,
    "batch_size": 32,
    "discount": 0.5,
    "learning_rate": 0.01,
    "evaluation_episodes": 3,
    "workers": 1,  # so that A3C repeats
    "progress": False,
}


def read_progress(folder):
    with open(folder / "progress.csv") as file:
        return list(csv.DictReader(file))


def execute(net, execution):
    net.hybridize(**EXECUTIONS[execution])
    return net


def noise_mode(net, mode, seed=7):
    if mode == "held":
        return hold_noise(net, seed=seed)
    return no_noise(net) if mode == "off" else nullcontext()


def sequential(*blocks):
    net = nn.HybridSequential()
    net.add(*blocks)
    return net


class TwoHeads(nn.HybridBlock):
    def __init__(self, body, left, right):
        super().__init__()
        self.body, self.left, self.right = body, left, right

    def hybrid_forward(self, F, x):
        hidden = self.body(x)
        return self.left(hidden), self.right(hidden)


class Program(nn.HybridBlock):
    """Runs ``function(F, body, *inputs)``."""

    def __init__(self, function, body):
        super().__init__()
        self.function, self.body = function, body

    def hybrid_forward(self, F, *inputs):
        return self.function(F, self.body, *inputs)


class Counting(nn.HybridBlock):
    def __init__(self, body):
        super().__init__(prefix="")
        self.body, self.traces = body, 0

    def hybrid_forward(self, F, x):
        self.traces += 1
        return self.body(x)


def _twice_by_while_loop(F, n, x):
    def step(count, hidden):
        return [], [count + 1, F.tanh(n(hidden))]

    start = F.BlockGrad(x.sum() * 0)
    return F.contrib.while_loop(lambda count, _: count < 2, step, [start, x], 2)[1][1]


# Programs for a block `n` that keeps the width of its input.
CONTROL_FLOW = {
    "foreach": lambda F, n, x: F.contrib.foreach(
        lambda row, hidden: ([], F.tanh(n(row + hidden))), F.stack(x, -x), x
    )[1],
    "while_loop": _twice_by_while_loop,
    "cond": lambda F, n, x: F.contrib.cond(
        F.BlockGrad(x.square().sum()) > 0, lambda: n(x), lambda: n(-x)
    ),
}


def randomise(net, ctx=None, seed=0):
    """Initialise so that no two entries are equal: a constant σ would hide a transposition."""
    net.initialize(ctx=ctx)
    rng = np.random.default_rng(seed)
    for name, parameter in net.collect_params().items():
        low = 0.2 if name.endswith(("sigma", "var")) else -0.8
        parameter.set_data(mx.nd.array(rng.uniform(low, 0.8, parameter.shape), dtype="float64"))
    return net


def layer(kind, units=3, in_units=4, ctx=None, **options):
    return randomise(Noisy(units, in_units=in_units, noisy_distribution=kind, **options), ctx)


def chain(kind, ctx=None, **options):
    options["noisy_distribution"] = kind
    layers = Noisy(5, "tanh", in_units=4, **options), Noisy(3, in_units=5, **options)
    return randomise(sequential(*layers), ctx)


def batch(*shape, dtype="float32", ctx=None, seed=1):
    return mx.nd.array(np.random.default_rng(seed).normal(size=shape), ctx, dtype)


def as_list(outputs):
    return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]


def values(net):
    return [p.list_data()[0].asnumpy() for p in net.collect_params().values()]


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = (x.asnumpy() if hasattr(x, "asnumpy") else x for x in (actual, expected))
    assert actual.shape == expected.shape
    scale = max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_all_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected):
        assert_close(a, b, tolerance)


def assert_standard_normal(sample):
    sample = np.sort(sample.ravel())
    cdf = np.array([0.5 * math.erfc(-x / math.sqrt(2)) for x in sample])
    distance = np.abs(cdf - (np.arange(len(sample)) + 0.5) / len(sample)).max()
    assert distance < 2 / math.sqrt(len(sample))  # Kolmogorov-Smirnov, p < 0.001
    assert abs(sample.var() - 1) < 4.5 * math.sqrt(2 / len(sample))


def assert_uncorrelated(columns):
    correlation = np.corrcoef(columns.T) - np.eye(columns.shape[1])
    assert np.abs(correlation).max() < 4.5 / math.sqrt(len(columns))


def differ(a, b):
    return np.abs(a.asnumpy() - b.asnumpy()).max() > 1e-4


def outputs_and_gradients(net, x):
    """The outputs, then the gradients of half their sum of squares: input first."""
    x = x.copy()
    x.attach_grad()
    with mx.autograd.record():
        outputs = as_list(net(x))
        loss = sum((y * y).sum() for y in outputs) / 2
    loss.backward()
    gradients = [p.grad(x.ctx) for p in net.collect_params().values()]
    return [array.asnumpy() for array in (*outputs, x.grad, *gradients)]


def f(x):
    return np.sign(x) * np.sqrt(np.abs(x))


def seeded_noise(rng, kind, units, in_units, use_bias=True, rows=None):
    """(εw, εb) as `seed=` defines them: float32 normals from NumPy, inputs before outputs."""

    def normal(*shape):
        return rng.standard_normal(shape, dtype=np.float32).astype(np.float64)

    if kind == "independent":
        return normal(units, in_units), normal(units) if use_bias else np.zeros(units)
    factors = f(normal(*([rows] if rows else []), in_units + units))
    b, a = factors[..., :in_units], factors[..., in_units:]
    return a[..., :, None] * b[..., None, :], a


def output_variance(kind, noisy, x):
    """The variance of each output of a linear layer under fresh noise."""
    factor = FACTOR_VARIANCE if kind == "factorised" else 1
    variance = factor**2 * x.asnumpy() ** 2 @ noisy.weight_sigma.data().asnumpy().T ** 2
    if noisy.bias is not None:
        variance = variance + factor * noisy.bias_sigma.data().asnumpy() ** 2
    return variance


def imported(files, inputs="data"):
    return nn.SymbolBlock.imports(files[0], inputs, files[1])


def served(file, *inputs):
    import onnx
    import onnxruntime

    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, {name: x.asnumpy() for name, x in zip(names, inputs)})


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result


def run_stock_mxnet(code, *arguments):
    """Run `code` in a process that cannot import gluon_noisy."""
    prelude = "import sys, numpy as np; np.bool = bool; sys.modules['gluon_noisy'] = None\n"
    return run_python(f"{prelude}import mxnet as mx\n{code}", *arguments)
