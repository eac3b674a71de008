import mxnet as mx
import numpy as np
from mxnet.gluon import Trainer, nn

from gluon_noisy.agents.learning.adam import FusedAdam

from helpers import assert_all_close, batch, randomise, sequential, values


def test_it_takes_the_steps_of_gluons_adam():
    results = []
    for is_fused in (True, False):
        # A large parameter, and more small ones than one call of the operator takes.
        net = randomise(sequential(*(nn.Dense(units, in_units=3) for units in [3000] + [3] * 30)))
        before, trainer = values(net), Trainer(net.collect_params(), "adam")
        fused = FusedAdam(list(net.collect_params().values()), batch_size=5)
        for seed, rate in enumerate([0.1, 0.03, 0.01]):
            with mx.autograd.record():
                loss = sum(layer(batch(5, 3, seed=seed)).square().sum() for layer in net)
            loss.backward()
            trainer.set_learning_rate(rate)
            fused.step(rate) if is_fused else trainer.step(5)
        results.append(values(net))
        assert np.abs(results[-1][-1] - before[-1]).min() > 0.01
    assert_all_close(*results)


def test_the_fused_operator_gets_no_large_array(monkeypatch):
    """It would loop over that size for every other array too."""
    sizes, net = [], randomise(nn.Dense(100, in_units=100))
    monkeypatch.setattr(
        mx.nd.contrib, "multi_adamw_update", lambda weights, *_, out: sizes.append(weights[0].size)
    )
    FusedAdam(list(net.params.values()), 1).step(0.1)
    assert sizes == [100]
