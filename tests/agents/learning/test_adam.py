import mxnet as mx
import numpy as np
from mxnet.gluon import Trainer, nn

from gluon_noisy.agents.learning.adam import FusedAdam

from helpers import assert_all_close, batch, randomise, sequential, values


def test_it_takes_the_steps_of_gluons_adam():
    results = []
    for is_fused in (True, False):
        # More parameters than one call of the operator takes.
        net = randomise(sequential(*(nn.Dense(3, in_units=3) for _ in range(30))))
        optimiser = (
            FusedAdam([p.data() for p in net.collect_params().values()]) if is_fused else "adam"
        )
        before, trainer = values(net), Trainer(net.collect_params(), optimiser)
        for rate, size in [(0.1, 1), (0.03, 8), (0.01, 2)]:
            with mx.autograd.record():
                loss = sum(layer(batch(5, 3, seed=size)).square() for layer in net)
            loss.backward()
            trainer.set_learning_rate(rate)
            trainer.step(size)
        results.append(values(net))
        assert np.abs(results[-1][-1] - before[-1]).min() > 0.01
    assert_all_close(*results)
