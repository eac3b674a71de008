import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, clone, export, hold_noise, no_noise, sigma_bar, to_dense, to_noisy

from helpers import (
    CONTROL_FLOW,
    Program,
    TwoHeads,
    as_list,
    assert_all_close,
    assert_close,
    batch,
    chain,
    differ,
    execute,
    imported,
    layer,
    outputs_and_gradients,
    randomise,
    sequential,
    values,
)


class Tangled(nn.HybridBlock):
    """Has everything that makes a network hard to copy."""

    def __init__(self):
        super().__init__()
        with self.name_scope():
            self.torso = sequential(
                nn.Conv2D(2, 3, in_channels=1),
                nn.BatchNorm(in_channels=2),
                sequential(
                    nn.Dense(4, "tanh", flatten=False, in_units=3), nn.Dense(4, in_units=24)
                ),
            )
            self.twice = nn.Dense(4, "relu", use_bias=False, in_units=4)
            self.again = self.twice
            self.head = nn.Dense(3, in_units=4)
            self.tied = nn.Dense(3, in_units=4, params=self.head.params)
            self.steps = [self.twice, self.again]
            self.offset = self.params.get_constant("offset", [[1, 2, 3]])

    def hybrid_forward(self, F, x, offset):
        x = self.torso(x)
        for step in self.steps:
            x = step(x) + x
        return self.head(x), F.broadcast_add(self.tied(x), offset)


IMAGES = batch(3, 1, 5, 5)


def step(net, x):
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-3})
    with mx.autograd.record():
        loss = sum(y.square().mean() for y in as_list(net(x)))
    loss.backward()
    trainer.step(1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_round_trip_is_exact_and_shares_nothing(kind, execution, dtype):
    net, x = execute(randomise(Tangled()), execution), IMAGES.astype(dtype)
    net.cast(dtype)
    step(net, x)
    expected = net(x)
    noisy = to_noisy(net, noisy_distribution=kind)
    dense = to_dense(noisy)
    assert_all_close(dense(x), expected, 0)
    assert differ(noisy(x)[0], noisy(x)[0])
    with no_noise(noisy):
        assert_all_close(noisy(x), expected, 0)

    nets = [net, noisy, dense]
    for changed in nets:
        before = [values(other) for other in nets]
        step(changed, x)
        for other, old in zip(nets, before):
            same = all((a == b).all() for a, b in zip(values(other), old))
            assert same == (other is not changed)


def test_ties_and_reuse_survive(kind, tmp_path):
    noisy = to_noisy(randomise(Tangled()), noisy_distribution=kind)
    assert noisy.twice is noisy.again is noisy.steps[0]
    assert noisy.head.weight is noisy.tied.weight
    assert noisy.head.weight_sigma is noisy.tied.weight_sigma
    assert set(sigma_bar(noisy)) == {"torso.2.0", "torso.2.1", "twice", "again", "head", "tied"}
    with hold_noise(noisy):
        assert_all_close(to_dense(noisy, "held")(IMAGES), noisy(IMAGES))

    in_two_steps = to_noisy(to_noisy(randomise(Tangled()), "head"))
    assert in_two_steps.head.bias_sigma is in_two_steps.tied.bias_sigma
    noisy.save_parameters(str(tmp_path / "net"))
    in_two_steps.load_parameters(str(tmp_path / "net"))


def test_a_weight_tied_to_an_embedding_keeps_its_mean_there():
    embedding = nn.Embedding(5, 4)
    decoder = nn.Dense(5, use_bias=False, in_units=4, params=embedding.params)
    noisy = to_noisy(randomise(sequential(embedding, decoder)), sigma_init=1)
    assert noisy[0].weight is noisy[1].weight
    with hold_noise(noisy):
        assert_close(to_dense(noisy, "held")(mx.nd.arange(5)), noisy(mx.nd.arange(5)))


def test_the_copy_equals_a_network_built_by_hand(kind, execution, tmp_path):
    dense = execute(sequential(nn.Dense(5, "tanh"), nn.Dense(3)), execution)
    dense.initialize()
    x = batch(2, 4)
    dense(x)
    noisy, by_hand = to_noisy(dense, noisy_distribution=kind, sigma_init=0.3), chain(kind)
    assert sigma_bar(noisy)["0"] == pytest.approx(0.3 if kind == "independent" else 0.15)
    noisy.save_parameters(str(tmp_path / "net"))
    by_hand.load_parameters(str(tmp_path / "net"))
    with hold_noise(noisy, seed=1), hold_noise(by_hand, seed=1):
        assert_all_close(outputs_and_gradients(noisy, x), outputs_and_gradients(by_hand, x))
    if execution != "imperative":
        noisy.export(str(tmp_path / "net"))
    noisy.initialize(force_reinit=True)
    assert noisy[0].bias.data().asnumpy().any()


def test_frozen_layers_stay_frozen():
    net = randomise(sequential(nn.Dense(4, in_units=4), nn.Dense(2, in_units=4)))
    net[0].collect_params().setattr("grad_req", "null")
    net[1].weight.lr_mult = 0.5
    noisy = to_noisy(net)
    assert [p.grad_req for p in noisy.collect_params().values()] == ["null"] * 4 + ["write"] * 4
    assert noisy[1].weight.lr_mult == noisy[1].weight_sigma.lr_mult == 0.5
    assert (noisy[1].weight.wd_mult, noisy[1].weight_sigma.wd_mult) == (1, 0)
    assert noisy[1].bias_sigma.wd_mult == 0
    assert to_dense(noisy)[0].bias.grad_req == "null"


def test_select_matches_from_the_start_of_the_path():
    net = randomise(Tangled())
    assert list(sigma_bar(to_noisy(net, "torso"))) == ["torso.2.0", "torso.2.1"]
    assert list(sigma_bar(to_noisy(net, r".*\.1$|head"))) == ["torso.2.1", "head"]


def test_a_bare_layer_and_a_child_convert(kind):
    net = execute(randomise(Tangled()), "static")
    net(IMAGES)
    assert isinstance(to_noisy(net.head), Noisy)
    assert_close(to_dense(to_noisy(net.torso))(IMAGES), net.torso(IMAGES), 0)
    assert type(to_dense(layer(kind))) is nn.Dense


def test_a_copy_made_under_a_mode_is_not_stuck_in_it(kind):
    net = execute(TwoHeads(chain(kind), randomise(nn.Dense(2, in_units=3)), nn.Flatten()), "static")
    x = batch(2, 4)
    with hold_noise(net):
        held = net(x)
        twin = to_noisy(net)
        assert_all_close(net(x), held, 0)
    assert differ(twin(x)[1], twin(x)[1])


def test_an_imported_graph_beside_dense_layers_is_kept(tmp_path):
    torso, x = execute(randomise(sequential(nn.Dense(4, in_units=4))), "hybridized"), batch(2, 4)
    torso(x)
    net = sequential(
        imported(export(torso, tmp_path / "torso", x)), randomise(nn.Dense(2, in_units=4))
    )
    expected = net(x)
    assert_close(to_dense(to_noisy(net))(x), expected, 0)


def test_recurrent_layers_and_plain_attributes_are_copied():
    net = sequential(mx.gluon.rnn.LSTM(3), nn.Dense(2, flatten=False))
    net.export = net.flag = True
    net.initialize()
    expected = net(batch(4, 2, 5))
    noisy = to_noisy(net)
    assert noisy.export is noisy.flag is True
    assert_close(to_dense(noisy)(batch(4, 2, 5)), expected, 0)
    step(noisy, batch(4, 2, 5))


def test_conversion_in_numpy_mode(kind, numpy_mode):
    net, x = sequential(nn.Dense(3, "relu"), nn.Dense(2)), mx.np.ones((2, 4))
    net.initialize()
    expected = net(x)
    noisy = execute(to_noisy(net, noisy_distribution=kind), "hybridized")
    assert_close(to_dense(noisy)(x), expected, 0)
    with hold_noise(noisy):
        assert_close(to_dense(noisy, "held")(x), noisy(x))


def test_bad_conversions_name_the_way_out():
    net = sequential(nn.Dense(2))
    with pytest.raises(ValueError, match=r"net\.initialize"):
        to_noisy(net)
    net.initialize()
    with pytest.raises(ValueError, match="deferred: run one batch"):
        to_noisy(net)
    net(batch(1, 2))
    for options, message in [
        ({"select": "head"}, r"matches none.*\['0'\]"),
        ({"select": "("}, "not a regular expression"),
        ({"units": 3}, "option of to_noisy"),
        ({"sigma_init": np.nan}, "sigma_init"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_noisy(net, **options)
    noisy = chain("factorised")
    with pytest.raises(ValueError, match=r"no nn\.Dense"):
        to_noisy(noisy)
    with pytest.raises(ValueError, match="noise must be one of 'off', 'held'"):
        to_dense(noisy, "fresh")
    with hold_noise(noisy[0]), pytest.raises(ValueError, match="inside `with hold_noise"):
        to_dense(noisy, "held")
    with hold_noise(noisy, rows=2), pytest.raises(ValueError, match="without rows="):
        to_dense(noisy, "held")


def test_a_clone_of_a_network_that_ran_learns_on_its_own(kind, execution):
    net = execute(to_noisy(randomise(Tangled()), noisy_distribution=kind), execution)
    step(net, IMAGES)
    with hold_noise(net, seed=1):
        twin = clone(net)
        assert differ(twin(IMAGES)[0], twin(IMAGES)[0])
        with hold_noise(twin, seed=1):
            assert_all_close(twin(IMAGES), net(IMAGES), 0)
    assert twin.head.weight is twin.tied.weight
    before = values(net)
    step(twin, IMAGES)
    assert_all_close(values(net), before, 0)
    assert (values(twin)[-1] != before[-1]).any()


def with_an_imported_torso(kind, folder):
    return sequential(imported(export(layer(kind, 4), folder / "torso", batch(1, 4))), layer(kind))


@pytest.mark.parametrize(
    "build", [lambda kind, _: layer(kind), lambda kind, _: chain(kind), with_an_imported_torso]
)
def test_clones_share_a_parent_and_checkpoints(kind, execution, build, tmp_path):
    online, x, file = build(kind, tmp_path), batch(2, 4), str(tmp_path / "net")
    online(x)
    target = clone(online)
    both = execute(
        TwoHeads(nn.Flatten(), online, TwoHeads(nn.Flatten(), target, clone(target))), execution
    )
    assert len(both.collect_params().keys()) == 3 * len(online.collect_params().keys())
    for source, destination in [(online, target), (target, online)]:
        step(source, x)
        with no_noise(both):
            assert differ(both(x)[0], both(x)[1][0])
            source.save_parameters(file)
            destination.load_parameters(file)
            assert_close(both(x)[0], both(x)[1][0], 0)


def test_a_static_loop_stays_right_in_the_network_and_its_dense_copy():
    """In stock MXNet, static_shape spoils about one such network in three."""
    for seed in range(20):
        loop = Program(lambda F, n, x: CONTROL_FLOW["foreach"](F, n, x - 1), layer("factorised", 4))
        net, x = sequential(loop, layer("factorised")), batch(5, 4, seed=seed)
        with no_noise(net):
            expected = net(x)
            execute(net, "static")
            assert_all_close([net(x), to_dense(net)(x)], [expected] * 2)
