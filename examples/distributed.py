"""Data-parallel training through MXNet's kvstore. Start it once for each node of the cluster."""

import sys

from gluon_noisy import Noisy

# isort: split
import mxnet as mx  # a scheduler or a server stays inside the first import of MXNet

store = mx.kv.create("dist_sync")
mx.random.seed(store.rank)  # without a seed of its own, each worker would draw the same noise

net = Noisy(1, in_units=4, noisy_distribution="factorised")
net.initialize()  # the kvstore gives every worker the first one's values
net.hybridize()
trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1}, kvstore=store)

for _ in range(40):
    x = mx.nd.random.normal(shape=(16, 4))
    with mx.autograd.record():
        loss = (net(x) - x.sum(axis=1, keepdims=True)).square()
    loss.backward()
    trainer.step(16 * store.num_workers)

net.save_parameters(f"{sys.argv[1]}-{store.rank}.params")
print(net(mx.nd.ones((1, 4))).asnumpy().item())
