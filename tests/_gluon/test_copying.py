"""Each copy and export of an awkward network computes what it computes, or is refused."""

import importlib.util
import os
import tempfile
import types
import weakref
from functools import partial

import mxnet as mx
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from mxnet.gluon import nn, rnn

import gluon_noisy as gn

from helpers import (
    CONTROL_FLOW,
    EXECUTIONS,
    Program,
    as_list,
    assert_all_close,
    assert_close,
    batch,
    differ,
    execute,
    imported,
    noise_mode,
    randomise,
    sequential,
    served,
)

HAS_ONNX = importlib.util.find_spec("onnx") is not None
WIDTH = 4


class Indirect(nn.HybridBlock):
    """Reaches `head` only through what ``reach(self)`` returns."""

    def __init__(self, head, reach):
        super().__init__()
        self.head = head
        self.q = reach(self)

    def call_head(self, x):
        return self.head(x)

    def hybrid_forward(self, F, x):
        return self.q(x)


def through_a_global(block):
    return eval("lambda x: head(x)", {"head": block.head})


def through_a_helper(block):
    def helper(x, depth):
        return helper(x, depth - 1) if depth else block.head(x)

    return lambda x: helper(x, 1)


def through_a_holder(block):
    holder = types.SimpleNamespace(layers={"q": block.head})
    return lambda x: holder.layers["q"](x)


def through_a_property_of_self(block):
    class Holder:
        def __init__(self):
            self._head = block.head

        head = property(lambda self: self._head)

        def __call__(self, x):
            return self.head(x)

        def unused(self):
            return block

    return Holder()


def through_its_own_forward(block):
    caller = nn.HybridBlock()
    caller.forward = lambda x: block.head(x)
    return caller


def with_a_nonlocal_of_its_own(block):
    calls = 0

    def run(x):
        nonlocal calls
        calls += 1
        return block.head(x)

    return run


FOLLOWED = {
    "object": through_a_property_of_self,
    "own forward": through_its_own_forward,
    "own nonlocal": with_a_nonlocal_of_its_own,
    "self": lambda block: lambda x: block.head(x),
    "closure": lambda block: (lambda head: lambda x: head(x))(block.head),
    "default": lambda block: lambda x, head=block.head: head(x),
    "method": lambda block: block.call_head,
    "partial": lambda block: partial(lambda head, x: head(x), block.head),
    "sibling": lambda block: nn.HybridLambda(lambda F, x: block.head(x)),
    "global": through_a_global,
    "helper": through_a_helper,
    "holder": through_a_holder,
}


def through_a_module(block):
    module = types.ModuleType("models")
    module.head = block.head
    return lambda x: module.head(x)


def through_a_class(block):
    class Caller(nn.HybridBlock):
        def run(self, x):
            return block.head(x)

        def hybrid_forward(self, F, x):
            return self.run(x)

    return Caller()


def through_a_member(member, call):
    """The layer is in a closure of a class's `member`, where no copy can redirect it."""

    def reach(block):
        base = type("Base", (nn.HybridBlock,), {"member": member(block.head)})
        return type("Caller", (base,), {"hybrid_forward": lambda self, F, x: call(self, x)})()

    return reach


def through_an_object(block):
    class Caller:
        def __call__(self, x):
            return block.head(x)

    return Caller()


def through_a_static_helper(block):
    class Base:
        run = staticmethod(lambda x: block.head(x))

    class Helper(Base):
        pass

    return lambda x: Helper.run(x)


def through_its_own_call(block):
    class Caller(nn.HybridBlock):
        def __call__(self, x):
            return block.head(x)

    return Caller()


def through_a_method_that_the_parent_calls(block):
    class Caller(nn.HybridBlock):
        def run(self, x):
            return block.head(x)

    return Program(lambda F, body, x: body.run(x), Caller())


def sharing_a_nonlocal(block):
    hidden = None

    def remember(x):
        nonlocal hidden
        hidden = block.head(x)

    def recall(x):
        return x if hidden is None else hidden

    return lambda x: (remember(x), recall(x))[1]


def sharing_a_global(block):
    scope = {"head": block.head, "hidden": None}
    exec("def remember(x):\n global hidden\n hidden = head(x)", scope)
    exec("def recall(x):\n return x if hidden is None else hidden", scope)
    return eval("lambda x: (remember(x), recall(x))[1]", scope)


def call_member(block, x):
    return block.member(x)


NOT_FOLLOWED = {
    "property": through_a_member(lambda head: property(lambda _: head), call_member),
    "static method": through_a_member(lambda head: staticmethod(lambda x: head(x)), call_member),
    "class method": through_a_member(lambda head: classmethod(lambda _, x: head(x)), call_member),
    "class attribute": through_a_member(lambda head: head, call_member),
    "inner function": through_a_member(
        lambda head: lambda _, x: head(x), lambda self, x: (lambda: self.member(x))()
    ),
    "callable object": through_an_object,
    "static helper": through_a_static_helper,
    "own __call__": through_its_own_call,
    "parent's call": through_a_method_that_the_parent_calls,
    "nonlocal": sharing_a_nonlocal,
    "shared global": sharing_a_global,
    "weak reference": lambda block: (lambda head: lambda x: head()(x))(weakref.ref(block.head)),
    "weak proxy": lambda block: (lambda head: lambda x: head(x))(weakref.proxy(block.head)),
    "module": through_a_module,
    "class": through_a_class,
}


def tied(linear):
    first = linear()
    return sequential(first, nn.Activation("tanh"), linear(params=first.params))


def convolutions(linear):
    stages = [(nn.Conv2D(2, 1), nn.BatchNorm()) for _ in range(3)]
    image = nn.HybridLambda(lambda F, x: x.reshape((0, 1, 2, 2)))
    return sequential(image, *(block for stage in stages for block in stage), linear(in_units=8))


def recurrent(linear):
    def run(F, body, x):
        return body[1](body[0](F.concat(*[x.expand_dims(0)] * 2, dim=0)).mean(axis=0))

    return Program(run, sequential(rnn.GRU(WIDTH), linear()))


def partly_off(F, n, x):
    with gn.no_noise(n):
        means = n(x)
    return n(x) + 2 * means


def badly_converted(F, n, x):
    return F.broadcast_sub(n(x), n(x).mean(axis=0, exclude=True, keepdims=True))


PARTS = {
    "BatchNorm": convolutions,
    "tied": tied,
    "reused": lambda linear: Program(lambda F, n, x: n(F.tanh(n(x))), linear()),
    "recurrent": recurrent,
    "dueling": lambda linear: Program(badly_converted, linear()),
    "switch": lambda linear: Program(partly_off, linear(noisy=True)),
    **{name: lambda linear, f=f: Program(f, linear()) for name, f in CONTROL_FLOW.items()},
    **{
        name: lambda linear, reach=reach: Indirect(linear(), reach)
        for name, reach in (FOLLOWED | NOT_FOLLOWED).items()
    },
}


def may_be_refused(job, parts, noise):
    """Refusing everything would pass otherwise."""
    unsupported = set(NOT_FOLLOWED)
    if job == "export_onnx":
        unsupported |= {*CONTROL_FLOW, "dueling"}
    if noise == "held" and job not in ("clone", "to_noisy"):
        unsupported.add("switch")
    return bool(unsupported & set(parts)) or (job.startswith("export") and has_no_graph(parts))


def has_no_graph(parts):
    """MXNet cannot find the shape of the first recurrent state, with Dense either."""
    return "recurrent" in parts and bool({"while_loop", "cond"} & set(parts))


def build(parts, noisy, kind, inputs):
    def make(is_noisy):
        def linear(noisy=is_noisy, in_units=WIDTH, **options):
            base = partial(gn.Noisy, noisy_distribution=kind) if noisy else nn.Dense
            return base(WIDTH, in_units=in_units, **options)

        return linear

    blocks = [PARTS[name](make(is_noisy)) for name, is_noisy in zip(parts, noisy)]
    net = Program(
        lambda F, n, x, *more: (n(x - more[0] if more else x), x + 1)[: 1 + len(more)],
        sequential(*blocks, make(True)(), make(False)()),
    )
    net.initialize(mx.init.Xavier())
    net(*inputs)
    for seed, parameter in enumerate(net.collect_params(".*(bias|beta)$").values()):
        parameter.set_data(batch(*parameter.shape, seed=seed) / 3)
    return net


def train(net, inputs, steps=5):
    """It does not wait for the steps."""
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4})
    inputs[0].attach_grad()  # or MXNet's while_loop gives garbage gradients, with Dense too
    for _ in range(steps):
        with mx.autograd.record():
            loss = as_list(net(*inputs))[0].tanh().mean()
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)


def copier(job, net, noise, inputs, path):
    """Run the job, and return a function that computes with its result."""
    if job == "to_dense":
        return gn.to_dense(net, noise)
    if job == "export":
        names = ["data"] if len(inputs) == 1 else ["data0", "data1"]
        return imported(gn.export(net, path, inputs, noise), names)
    if job == "export_onnx":
        return partial(served, gn.export_onnx(net, path, inputs, noise))
    twin = gn.clone(net) if job == "clone" else gn.to_noisy(net, sigma_init=0)
    if job == "clone":
        return lambda *x: noise_mode(twin, noise)(twin)(*x)
    return gn.no_noise(twin)(twin)


@settings(
    max_examples=int(os.environ.get("GLUON_NOISY_NETWORKS", 40)),
    phases=[Phase.explicit, Phase.generate],
)
@given(
    parts=st.lists(st.sampled_from([*PARTS, *list(PARTS)[:6]]), min_size=1, max_size=3),
    noisy=st.lists(st.booleans(), min_size=3, max_size=3),
    kind=st.sampled_from(["factorised", "independent"]),
    execution=st.sampled_from(list(EXECUTIONS)),
    noise=st.sampled_from(["off", "held"]),
    count=st.integers(1, 2),
)
@example(["BatchNorm"], [True] * 3, "factorised", "static", "off", 1)
@example(["recurrent", "cond"], [True] * 3, "factorised", "imperative", "off", 1)
def test_each_copy_agrees_or_is_refused(parts, noisy, kind, execution, noise, count):
    inputs = tuple(batch(3, WIDTH, seed=seed) for seed in range(count))
    net = execute(
        build(parts, noisy, kind, inputs), "imperative" if has_no_graph(parts) else execution
    )
    for job in ["clone", "to_dense", "to_noisy", "export", *["export_onnx"] * HAS_ONNX]:
        train(net, inputs)
        mode = "off" if job == "to_noisy" else noise
        with tempfile.TemporaryDirectory() as folder, noise_mode(net, mode):
            try:
                run = copier(job, net, mode, tuple(x * 0 for x in inputs), f"{folder}/net")
                run(*inputs)
            except ValueError:
                if not may_be_refused(job, parts, mode):
                    raise
                assert not os.listdir(folder)
                continue
            for rows in (1, 5):
                new = [batch(rows, WIDTH, seed=seed + 5) for seed in range(count)]
                expected = [y.asnumpy() for y in as_list(net(*new))]
                assert_all_close(as_list(run(*new)), expected, 1e-4)


X = batch(2, WIDTH)


@pytest.mark.parametrize("reach", FOLLOWED)
def test_a_layer_behind_a_function_is_converted(reach, execution, tmp_path):
    dense = execute(randomise(Indirect(nn.Dense(3, in_units=WIDTH), FOLLOWED[reach])), execution)
    expected = dense(X)
    noisy = gn.to_noisy(dense, sigma_init=1)
    assert differ(noisy(X), noisy(X))
    plain, twin = gn.to_dense(noisy), gn.clone(dense)
    files = gn.export(noisy, tmp_path / "net", X)
    for original in (dense, noisy):
        original.head.weight.data()[:] = 0
    for block in (plain, twin, imported(files)):
        assert_close(block(X), expected)


@pytest.mark.parametrize("reach", NOT_FOLLOWED)
@pytest.mark.parametrize("head", [gn.Noisy, nn.Dense])
def test_a_reference_that_cannot_be_followed_is_refused(reach, head):
    net = randomise(Indirect(head(3, in_units=WIDTH), NOT_FOLLOWED[reach]))
    for job in (gn.clone, gn.to_dense):
        with pytest.raises(ValueError, match="attribute of a block in net"):
            job(net)


@pytest.mark.parametrize("how", ["__call__", "forward", "hybrid_forward", "instance"])
def test_a_layer_with_its_own_computation_is_never_replaced(how, tmp_path):
    def doubled(base):
        name = "forward" if how == "instance" else how

        def method(self, *args, **kwargs):
            return 2 * getattr(base, name)(self, *args, **kwargs)

        kind = base if how == "instance" else type("Doubled", (base,), {name: method})
        block = kind(WIDTH, in_units=WIDTH)
        if how == "instance":
            block.forward = types.MethodType(method, block)
        return randomise(sequential(block, nn.Dense(2, in_units=WIDTH)))

    dense, noisy = doubled(nn.Dense), doubled(gn.Noisy)
    converted, twin = gn.to_noisy(dense, sigma_init=0), gn.clone(noisy)
    assert list(gn.sigma_bar(converted)) == ["1"]
    assert_close(converted(X), dense(X))
    with gn.no_noise(noisy), gn.no_noise(twin):
        assert_close(twin(X), noisy(X))
    for job in (gn.to_dense, lambda net: gn.export(net, tmp_path / "net", X)):
        with pytest.raises(ValueError, match="own forward or __call__"):
            job(noisy)


def test_a_function_may_read_a_setting_from_outside_but_not_call_a_layer_there(tmp_path):
    parent = Indirect(gn.Noisy(WIDTH, in_units=WIDTH), lambda block: None)
    parent.scale, parent.dense = 2, nn.Dense(WIDTH, in_units=WIDTH)

    def body(function):
        return randomise(sequential(gn.Noisy(WIDTH, in_units=WIDTH), nn.HybridLambda(function)))

    net = body(lambda F, x: x * parent.scale)
    randomise(parent)
    with gn.no_noise(net):
        assert_close(gn.to_dense(net)(X), net(X))
    with pytest.raises(ValueError, match=f"reaches {parent.head.name}"):
        gn.to_dense(body(lambda F, x: parent.head(x)))
    with pytest.raises(ValueError, match="which it does not own"):
        gn.export(body(lambda F, x: parent.dense(x)), tmp_path / "net", X)


def test_a_copied_function_sees_the_live_globals_of_its_module():
    scope = {"scale": 1}

    def reach(block):
        scope["head"] = block.head
        return eval("lambda x: head(x) * abs(scale)", scope)

    net = randomise(Indirect(nn.Dense(3, in_units=WIDTH), reach))
    twin = gn.clone(net)
    scope["scale"] = 2
    assert_close(twin(X), 2 * net.head(X))


@pytest.mark.parametrize("job", ["clone", "to_dense", "gluon's export", "save_parameters"])
def test_batchnorm_statistics_are_current_just_after_training(job, tmp_path):
    stages = [block for _ in range(3) for block in (nn.Conv2D(16, 3), nn.BatchNorm())]
    net, x = sequential(*stages, gn.Noisy(2, in_units=16 * 18**2)), batch(16, 3, 24, 24)
    execute(net, "static").initialize()
    net(x)
    train(net, [x])
    prefix = str(tmp_path / "net")
    if job == "gluon's export":
        net.export(prefix)
        copied = mx.nd.load(f"{prefix}-0000.params")[f"aux:{net[5].running_var.name}"]
    elif job == "save_parameters":
        net.save_parameters(prefix)
        copied = mx.nd.load(prefix)["5.running_var"]
    else:
        copied = getattr(gn, job)(net)[5].running_var.data()
    mx.nd.waitall()
    assert_close(copied, net[5].running_var.data(), 0)


def test_saving_and_copying_never_wait_for_other_networks(tmp_path, monkeypatch):
    net = execute(
        randomise(sequential(nn.BatchNorm(in_channels=4), gn.Noisy(2, in_units=4))), "static"
    )
    net(X)
    # It may never return while other threads compute.
    monkeypatch.setattr(mx.base._LIB, "MXNDArrayWaitAll", lambda: pytest.fail("waited for all"))
    net.save_parameters(prefix := str(tmp_path / "net"))
    net.load_parameters(prefix)
    net.export(prefix)
    for job in (gn.clone, gn.to_dense, lambda net: gn.export(net, prefix, X)):
        job(net)
