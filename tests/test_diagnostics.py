import mxnet as mx
import pytest
from mxnet.gluon import nn

from gluon_noisy import Noisy, sigma_bar

from helpers import TwoHeads, sequential


def test_sigma_bar_is_the_mean_absolute_weight_sigma():
    net = TwoHeads(nn.Dense(2), sequential(Noisy(2, in_units=2)), Noisy(1, in_units=2))
    with pytest.raises(ValueError, match="not initialized"):
        sigma_bar(net)
    net.initialize()
    net.left[0].weight_sigma.set_data(mx.nd.array([[1, -2], [-3, 6]]))
    assert sigma_bar(net) == {"left.0": 3, "right": pytest.approx(0.017)}
    assert sigma_bar(net.left[0]) == {"": 3}
    assert sigma_bar(net.body) == {}
