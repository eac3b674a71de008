"""Threads and child processes draw their own noise, unless they seed it themselves."""

import json
import threading

import mxnet as mx
import numpy as np
import pytest

from gluon_noisy import hold_noise

from helpers import ROOT, assert_close, batch, execute, layer, run_python

X = batch(2, 4)


def in_new_thread(function):
    found = []
    thread = threading.Thread(target=lambda: found.append(function()))
    thread.start()
    thread.join()
    return found[0]


@pytest.mark.parametrize("draw", ["fresh", "per_sample", "held"])
def test_each_thread_has_a_stream_that_follows_the_last_seed(kind, execution, draw, sampler):
    net = execute(layer(kind, per_sample=draw == "per_sample"), execution)

    def request():
        return (hold_noise(net)(net.forward) if draw == "held" else net)(X).asnumpy()[0, 0]

    def requests(seed):
        mx.random.seed(seed)
        return [request(), in_new_thread(request), in_new_thread(request), request()]

    first = requests(1)
    assert requests(1) == first
    assert len({*first, *requests(2)}) == 8


@pytest.mark.parametrize("seed", [mx.random.seed, mx.npx.random.seed])
def test_a_thread_that_seeds_gets_the_numbers_of_that_seed(kind, execution, seed, sampler):
    net = execute(layer(kind), execution)

    def seeded():
        seed(5)
        return net(X).asnumpy()

    assert_close(seeded(), in_new_thread(seeded))


def test_threads_that_seed_do_not_make_the_others_repeat():
    net, outputs = layer("factorised"), []
    for _ in range(3):
        in_new_thread(lambda: mx.random.seed(5))
        outputs.append(in_new_thread(lambda: net(X).asnumpy()[0, 0]))
    assert len(set(outputs)) == 3


FAMILY = """
import json, multiprocessing, os, sys
import gluon_noisy, helpers
import mxnet as mx

nets = [helpers.layer("factorised"), helpers.layer("independent", 2**14)]  # the second is wide
nets = [helpers.execute(net, "static") for net in nets]

def draw():
    return [float(net(helpers.batch(2, 4)).asnumpy()[0, 0]) for net in nets]

def work(results, seed):
    if seed is not None:
        mx.random.seed(seed)
    results.put(draw())

def child(method, seed=None):
    context = multiprocessing.get_context(method)
    results = context.SimpleQueue()
    process = context.Process(target=work, args=(results, seed))
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()

def bare_fork():
    results = multiprocessing.SimpleQueue()
    if not os.fork():
        work(results, None)
        os._exit(0)
    assert os.wait()[1] == 0
    return results.get()

draw()  # a spawned child repeats this before it knows that it is one
if __name__ == "__main__":
    mx.random.seed(int(sys.argv[1]))
    mx.nd.waitall()
    children = [child(method) for method in sys.argv[2:]] + [bare_fork(), bare_fork()]
    print(json.dumps([children, child("fork", int(sys.argv[1])), draw()]))
"""


def test_each_child_process_has_a_stream_that_follows_the_seed(tmp_path):
    (script := tmp_path / "family.py").write_text(
        f"import sys; sys.path += [{str(ROOT / 'tests')!r}]{FAMILY}"
    )

    def family(seed, *methods):
        code = (
            "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
        )
        return json.loads(run_python(code, script, seed, *methods).stdout)

    children, seeded_child, parent = family(1, "spawn", "spawn", "fork", "fork")
    assert len(np.unique([*children, parent])) == 2 * 7
    assert seeded_child == parent
    assert family(1, "spawn")[0][0] == children[0]
    assert not np.isin(family(2, "spawn")[0], children).any()


def test_the_main_thread_keeps_the_numbers_of_mxnet():
    code = """
import gluon_noisy, mxnet as mx
net = gluon_noisy.Noisy(3, in_units=1, use_bias=False, weight_initializer="zeros", sigma_init=1)
net.initialize()
print(*net(mx.nd.ones((2, 1))).asnumpy()[0])
"""
    mx.random.seed(0)  # where MXNet starts
    expected = mx.np.random.normal(size=3).asnumpy()
    assert_close(np.array(run_python(code).stdout.split(), float), expected)
