"""The law of the noise. Every test is seeded; the bounds are four to five standard errors."""

import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import Noisy, hold_noise, resample_noise
from gluon_noisy._noise.laws import signed_sqrt

from helpers import (
    Program,
    assert_close,
    assert_standard_normal,
    assert_uncorrelated,
    batch,
    execute,
    f,
    layer,
    output_variance,
    values,
)

DRAWS = 2500


def pure_noise(kind, **options):
    """A square layer with μ = 0 and σ = 1."""
    net = Noisy(3, in_units=3, noisy_distribution=kind, **options)
    net.initialize()
    for name, parameter in net.params.items():
        parameter.data()[:] = name.endswith("sigma")
    return net


def assert_noise_law(kind, outputs):
    """`outputs[draw]` are those of `pure_noise` for a zero vector, then for each unit vector."""
    bias_noise = outputs[:, 0]
    weight_noise = (outputs[:, 1:] - outputs[:, :1]).transpose(0, 2, 1)
    if kind == "independent":
        normals = np.hstack([bias_noise, weight_noise.reshape(len(outputs), -1)])
    else:
        inputs = np.einsum("nqp,nq->np", weight_noise, bias_noise)
        inputs /= (bias_noise**2).sum(1, keepdims=True)
        assert_close(weight_noise, bias_noise[:, :, None] * inputs[:, None, :])
        factors = np.hstack([bias_noise, inputs])
        normals = factors * np.abs(factors)  # the inverse of f
        assert_standard_normal(normals[:, 3:])
    assert_standard_normal(normals[:, :3])
    assert_standard_normal(normals)
    assert_uncorrelated(np.hstack([normals[1:], normals[:-1]]))  # also from draw to draw


PROBES = np.vstack([np.zeros(3), np.eye(3)])


def test_fresh_noise_has_the_law(kind, execution):
    net = execute(pure_noise(kind), execution)
    x = mx.nd.array(PROBES)
    assert_noise_law(kind, np.stack([net(x).asnumpy() for _ in range(DRAWS)]))


@pytest.mark.parametrize("seeded", [False, True])
def test_held_noise_has_the_law(kind, seeded):
    net = execute(pure_noise(kind), "static")
    x = mx.nd.array(PROBES)
    outputs = []
    with hold_noise(net):
        for seed in range(DRAWS):
            resample_noise(net, seed if seeded else None)
            outputs.append(net(x).asnumpy())
    assert_noise_law(kind, np.stack(outputs))


@pytest.mark.parametrize("seed", [None, 1])
def test_each_held_row_has_the_law_of_one_draw(execution, seed):
    net = execute(pure_noise("factorised"), execution)
    with hold_noise(net, seed, rows=DRAWS):
        resample_noise(net, seed and seed + 1, rows=np.arange(DRAWS) % 2 == 0)
        outputs = [net(mx.nd.array(np.tile(probe, (DRAWS, 1)))).asnumpy() for probe in PROBES]
    assert_noise_law("factorised", np.stack(outputs, axis=1))


@pytest.mark.parametrize("use_bias", [True, False])
def test_per_sample_rows_have_the_analytic_moments(kind, execution, use_bias):
    net = execute(layer(kind, per_sample=True, use_bias=use_bias), execution)
    x = batch(1, 4)
    y = net(x.tile((40_000, 1))).asnumpy()
    mean = x.asnumpy() @ net.weight.data().asnumpy().T
    if use_bias:
        mean += net.bias.data().asnumpy()
    standardised = (y - mean) / np.sqrt(output_variance(kind, net, x))
    assert np.abs(standardised.mean(0)).max() < 0.025
    assert np.abs(standardised.var(0) - 1).max() < 0.04
    assert_uncorrelated(np.hstack([standardised[1:], standardised[:-1]]))
    if kind == "independent":
        assert_standard_normal(standardised[:4000])


def test_per_sample_factors_pass_through_f(execution):
    net = execute(pure_noise("factorised", per_sample=True), execution)
    y = net(mx.nd.zeros((4000, 3))).asnumpy()
    assert_standard_normal(y * np.abs(y))


def test_one_vector_has_the_law_of_independent_weights(execution):
    net, x = execute(layer("independent"), execution), batch(1, 4)
    mean, _, bias, _ = values(net)
    y = np.vstack([net(x).asnumpy() for _ in range(DRAWS)]) - x.asnumpy() @ mean.T - bias
    standardised = y / np.sqrt(output_variance("independent", net, x))
    assert_standard_normal(standardised)
    assert_uncorrelated(np.hstack([standardised[1:], standardised[:-1]]))


@pytest.mark.parametrize("rows", [2, 100])
def test_rows_share_a_fresh_draw_by_default(kind, execution, rows):
    y = execute(layer(kind), execution)(batch(1, 4).tile((rows, 1))).asnumpy()
    assert_close(y, np.tile(y[0], (rows, 1)))


def test_the_vectors_of_one_sequence_share_a_fresh_draw(execution):
    net = Program(
        lambda F, n, x: n(x.tile((3, 1)).expand_dims(0)), layer("independent", flatten=False)
    )
    y = execute(net, execution)(batch(1, 4)).asnumpy()[0]
    assert_close(y, np.tile(y[0], (3, 1)))


def test_f_is_exact_and_finite_at_zero():
    x = np.array([-4, -1e-12, 0, 1e-12, 0.25])
    actual = signed_sqrt(mx.nd, mx.nd.array(x), "float32").asnumpy()
    np.testing.assert_allclose(actual, f(x), rtol=1e-6)
