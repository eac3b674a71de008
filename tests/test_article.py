import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, load_article_parameters

from helpers import ROOT, assert_all_close, assert_close, batch, execute, layer, sequential, values

DATA = ROOT / "tests" / "data"


def test_checkpoints_reproduce_the_recorded_outputs(kind, ctx):
    net = Noisy(5, in_units=10, noisy_distribution=kind, per_sample=True)
    load_article_parameters(net, DATA / f"article-{kind}.params", ctx)
    recorded = np.load(DATA / f"article-{kind}.npz")
    x = mx.nd.array(recorded["x"], ctx)
    outputs = execute(net, "hybridized")(x.tile((20_000, 1))).asnumpy().reshape(20_000, -1, 5)
    assert (np.abs(outputs.mean(0) - recorded["mean"]) < 0.045 * recorded["std"]).all()
    np.testing.assert_allclose(outputs.std(0), recorded["std"], rtol=0.035)


def test_a_checkpoint_loads_in_numpy_mode(request):
    file = DATA / "article-independent.params"
    expected = mx.nd.load(str(file))["weight_sigma"].asnumpy() * 0.1
    request.getfixturevalue("numpy_mode")
    net = Noisy(5, in_units=10)
    load_article_parameters(net, file)
    assert_close(net.weight_sigma.data(), expected)
    assert net(mx.np.ones((2, 10))).shape == (2, 5)


def article_network(kind, path, **changes):
    saved = {f"1.{k}": v for k, v in mx.nd.load(str(DATA / f"article-{kind}.params")).items()}
    saved.update({"0.weight": batch(10, 7), "0.bias": batch(10), **changes})
    mx.nd.save(str(path), saved)
    return saved


def test_other_layers_load_unscaled(kind, tmp_path):
    saved = article_network(kind, tmp_path / "net")
    net = sequential(nn.Dense(10), Noisy(5, in_units=10, noisy_distribution=kind))
    net.cast("float64")
    load_article_parameters(net, tmp_path / "net")
    bias_scale = 0.1 if kind == "independent" else np.sqrt(0.1)
    expected = [saved[key] for key in ("0.weight", "0.bias", "1.weights")]
    expected += [
        saved["1.weight_sigma"] * 0.1,
        saved["1.bias"],
        saved["1.bias_noise"][0] * bias_scale,
    ]
    assert_all_close(values(net), expected)
    assert net[1].bias_sigma.data().dtype == np.float64


@pytest.mark.parametrize(
    ("changes", "ctx", "message"),
    [
        ({"1.bias_noise": mx.nd.ones((1, 6))}, None, r"'1.bias_noise' has shape \(1, 6\)"),
        ({"2.weight": mx.nd.ones(1)}, None, r"unexpected \['2.weight'\]"),
        ({}, mx.cpu(1), "ctx is"),
    ],
)
def test_a_misfit_changes_nothing(changes, ctx, message, tmp_path):
    article_network("independent", tmp_path / "net", **changes)
    net = sequential(nn.Dense(10, in_units=7), Noisy(5, in_units=10))
    net.initialize()
    before = values(net)
    with pytest.raises(ValueError, match=message):
        load_article_parameters(net, tmp_path / "net", ctx)
    assert_all_close(values(net), before, 0)


def test_the_two_formats_cannot_be_confused(tmp_path):
    net = layer("independent", 5, 10)
    net.save_parameters(str(tmp_path / "ours"))
    with pytest.raises(ValueError, match=r"net\.load_parameters"):
        load_article_parameters(net, tmp_path / "ours")
    before = net.weight_sigma.data().asnumpy()
    for allow_missing in (False, True):
        with pytest.raises(AssertionError, match="weight"):
            net.load_parameters(
                str(DATA / "article-independent.params"), allow_missing=allow_missing
            )
    assert_close(net.weight_sigma.data(), before, 0)


def test_unreadable_files_are_named(tmp_path):
    net = layer("independent", 5, 10)
    with pytest.raises(FileNotFoundError, match="absent"):
        load_article_parameters(net, tmp_path / "absent")
    (tmp_path / "cut").write_bytes((DATA / "article-independent.params").read_bytes()[:100])
    with pytest.raises(ValueError, match="not an MXNet parameter file"):
        load_article_parameters(net, tmp_path / "cut")
