import copy
import pickle

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, hold_noise, no_noise

from helpers import (
    assert_all_close,
    assert_close,
    batch,
    chain,
    differ,
    execute,
    layer,
    noise_mode,
    outputs_and_gradients,
    sequential,
    values,
)


@pytest.mark.parametrize(
    ("kind", "sigma_init", "bound", "sigma"),
    [
        ("independent", None, np.sqrt(3) / 20, 0.017),
        ("independent", np.float32(0.25), np.sqrt(3) / 20, 0.25),
        ("FACTORISED", None, 1 / 20, 0.5 / 20),
        ("Factorized", 2, 1 / 20, 2 / 20),
        ("factorised", 0, 1 / 20, 0),
    ],
)
def test_initial_values_follow_the_paper(kind, sigma_init, bound, sigma):
    net = Noisy(
        np.int64(900), in_units=np.int32(400), noisy_distribution=kind, sigma_init=sigma_init
    )
    net.initialize(mx.init.Xavier())
    net.hybridize()
    net(batch(1, 400))
    weight, weight_sigma, bias, bias_sigma = values(net)
    for mean in (weight, bias):
        assert -bound <= mean.min() < -0.98 * bound
        assert 0.98 * bound < mean.max() <= bound
    assert_close(weight_sigma, np.full((900, 400), sigma), 1e-8)
    assert_close(bias_sigma, np.full(900, sigma), 1e-8)


def test_initialisers_set_the_means_only():
    net = Noisy(2, in_units=3, weight_initializer=mx.init.Constant(-1), bias_initializer="zeros")
    net.initialize()
    assert [float(v.mean()) for v in values(net)] == pytest.approx([-1, 0.017, 0, 0.017])


def test_a_sigma_pattern_finds_both_sigmas():
    found = Noisy(5, in_units=10).collect_params(".*sigma")
    assert [p.shape for p in found.values()] == [(5, 10), (5,)]


def test_no_bias_means_no_bias_even_after_another_layer(kind, execution):
    layer(kind)(batch(1, 4))
    net = execute(layer(kind, use_bias=False), execution)
    assert len(net.collect_params().keys()) == 2
    assert not net(mx.nd.zeros((2, 4))).asnumpy().any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_units": 0}, "in_units must be given.*to_noisy"),
        ({"in_units": None}, "in_units must be given"),
        *[({"in_units": bad}, "in_units must be a positive") for bad in (-1, 2.5, "3", True)],
        *[({"units": bad}, "^units must be a positive") for bad in (0, -1, 2.5, None)],
        *[({"noisy_distribution": bad}, "noisy_distribution") for bad in ("factorial", "", None)],
        *[({"sigma_init": bad}, "sigma_init") for bad in (-0.1, np.nan, np.inf, "0.5")],
        ({"activation": "rleu"}, "activation"),
        *[({"dtype": bad}, "dtype") for bad in ("int32", "flaot")],
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Noisy(**{"units": 2, "in_units": 3, **options})


@pytest.mark.parametrize("mode", ["fresh", "held", "off"])
@pytest.mark.parametrize("width", [1, 5])
def test_a_wrong_width_is_never_broadcast(kind, execution, mode, width):
    net = execute(chain(kind), execution)
    with noise_mode(net, mode):
        for _ in range(2):  # before the first trace, and after it
            with pytest.raises(ValueError, match=f"{net[0].name} .*in_units=4, got width {width}"):
                net(batch(2, width))
            assert net(batch(2, 4)).asnumpy().shape == (2, 3)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize(
    ("flatten", "shape", "in_units"),
    [
        (True, (5,), 1),
        (True, (5, 2, 3), 6),
        (True, (70, 1, 2, 3), 6),
        (False, (6,), 6),
        (False, (5, 2, 3), 3),
        (False, (9, 4, 2, 3), 3),
        (False, (2, 1, 2, 1, 2, 3), 3),
    ],
)
def test_takes_what_dense_takes(kind, execution, per_sample, flatten, shape, in_units):
    options = {"flatten": flatten, "in_units": in_units}
    net = Noisy(4, noisy_distribution=kind, per_sample=per_sample, sigma_init=0, **options)
    dense = nn.Dense(4, params=net.params, bias_initializer=None, **options)
    execute(net, execution).initialize()
    x = batch(*shape)
    for mode in ("fresh", "held", "off"):
        with noise_mode(net, mode):
            assert_close(net(x), dense(x))
            assert_all_close(outputs_and_gradients(net, x)[:3], outputs_and_gradients(dense, x)[:3])


@pytest.mark.parametrize("mode", ["fresh", "per_sample", "held", "off"])
def test_numpy_mode_gives_the_same_results(kind, execution, mode, request):
    def results(net, x):
        mx.random.seed(1)
        with noise_mode(execute(net, execution), mode):
            assert type(net(x)) is type(x)
            return outputs_and_gradients(net, x)

    options = {"in_units": 4, "noisy_distribution": kind, "per_sample": mode == "per_sample"}
    legacy = sequential(Noisy(3, "relu", **options))
    legacy.initialize()
    expected, weights = results(legacy, batch(5, 4)), values(legacy)
    request.getfixturevalue("numpy_mode")
    net = sequential(Noisy(3, "relu", **options))
    net.initialize()
    for parameter, value in zip(net.collect_params().values(), weights):
        parameter.set_data(mx.np.array(value))
    assert_all_close(results(net, batch(5, 4).as_np_ndarray()), expected)


@pytest.mark.parametrize("mode", ["fresh", "held", "off"])
def test_checkpoints_hold_four_arrays_in_every_mode(kind, execution, mode, tmp_path):
    net, twin = execute(layer(kind), execution), Noisy(3, in_units=4, noisy_distribution=kind)
    file = str(tmp_path / "net.params")
    with noise_mode(net, mode):
        net(batch(2, 4))
        net.save_parameters(file)
        net.load_parameters(file)
        assert len(net.collect_params().keys()) == 4
    assert list(mx.nd.load(file)) == ["weight", "weight_sigma", "bias", "bias_sigma"]
    twin.load_parameters(file)
    assert_all_close(values(twin), values(net), 0)


def test_a_dense_checkpoint_loads_as_the_means(kind, tmp_path):
    dense = sequential(nn.Dense(5, "tanh", in_units=4), nn.Dense(3, in_units=5))
    dense.initialize()
    dense.save_parameters(str(tmp_path / "dense"))
    net = chain(kind)
    net.load_parameters(str(tmp_path / "dense"), allow_missing=True)
    with no_noise(net):
        assert_close(net(batch(2, 4)), dense(batch(2, 4)), 0)


@pytest.mark.parametrize("per_sample", [False, True])
def test_cast_keeps_the_held_draw(kind, execution, per_sample):
    net = execute(chain(kind, per_sample=per_sample), execution)
    net(batch(2, 4))
    with hold_noise(net):
        before = net(batch(2, 4))
        for child in net:  # the parent's graph is not told
            child.cast("float64")
        after = net(batch(2, 4, dtype="float64"))
    assert after.dtype == net(batch(2, 4, dtype="float64")).asnumpy().dtype == np.float64
    assert_close(after, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_does_not_inherit_the_held_draw(kind, clone):
    net = execute(chain(kind), "hybridized")
    with hold_noise(net):
        net(batch(2, 4))
        twin = clone(execute(net, "imperative"))
    assert differ(twin(batch(2, 4)), twin(batch(2, 4)))


def test_repr():
    net = Noisy(5, "relu", in_units=10, noisy_distribution="factorized", per_sample=True)
    assert repr(net) == "Noisy(10 -> 5, Activation(relu), factorised, per_sample)"


def test_it_replaces_a_dense_in_a_model_zoo_network(kind, execution):
    net, x = mx.gluon.model_zoo.vision.mobilenet0_25(), batch(2, 3, 32, 32)
    net.output = Noisy(3, in_units=256, noisy_distribution=kind)
    execute(net, execution).initialize()
    assert differ(net(x), net(x))
    weight, _, bias, _ = values(net.output)
    with no_noise(net):
        assert_close(net(x), net.features(x).asnumpy() @ weight.T + bias)
