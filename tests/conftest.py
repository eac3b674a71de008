import gc
import os

# Tests run side by side, and their matrices are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# On a GPU, MXNet would multiply in TF32, which differs from the CPU by about 1e-3.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

import pytest
from hypothesis import HealthCheck, settings

import gluon_noisy  # noqa: F401  (before mxnet, for Python 3.12)

# isort: split
import mxnet as mx

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

NEEDS_GPU = pytest.mark.skipif(mx.context.num_gpus() == 0, reason="needs a GPU")


def pytest_collection_finish():
    # Or the garbage collector keeps walking every module and test case.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)


@pytest.fixture(params=[mx.cpu(1), pytest.param(mx.gpu(0), marks=NEEDS_GPU)], ids=str)
def ctx(request):
    """A context other than the default one."""
    return request.param


@pytest.fixture(params=["independent", "factorised"])
def kind(request):
    return request.param


@pytest.fixture(params=["imperative", "hybridized", "static"])
def execution(request):
    return request.param


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


@pytest.fixture(params=["MXNet", "NumPy"])
def sampler(request, monkeypatch):
    """Who draws independent noise. NumPy does so for wide layers, which would slow the tests."""
    if request.param == "NumPy":
        monkeypatch.setattr("gluon_noisy._noise.draws.NUMPY_FROM_NUMBERS", 0)
