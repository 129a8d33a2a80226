"""Products, convolutions and pointwise chains. Each function yields its trials, each after its description."""

import cudnn
import torch
from torch.nn import functional

from benchmarks.frontend_graphs.trial import Trial, normal

CHANNELS_LAST = (0, 2, 3, 1)
ACTIVATIONS = {
    "relu": torch.relu, "tanh": torch.tanh, "sigmoid": torch.sigmoid, "elu": functional.elu, "gelu": functional.gelu,
    "gelu_approx_tanh": lambda x: functional.gelu(x, approximate="tanh"), "softplus": functional.softplus,
}  # fmt: skip
UNARY = ACTIVATIONS | {name: getattr(torch, name) for name in ("abs", "cos", "sin", "erf", "exp", "neg")}
OF_POSITIVES = {name: getattr(torch, name) for name in ("log", "sqrt", "rsqrt", "reciprocal", "ceil", "floor", "tan")}
BINARY = {
    "add": torch.add, "sub": torch.sub, "mul": torch.mul, "max": torch.maximum, "min": torch.minimum,
    "add_square": lambda a, b: a + b * b,
}  # fmt: skip
BY_POSITIVES = {"div": torch.div, "mod": torch.fmod, "pow": torch.pow}
COMPARISONS = {f"cmp_{name}": getattr(torch, name.removesuffix("q") if name == "neq" else name)
               for name in ("eq", "neq", "gt", "ge", "lt", "le")}  # fmt: skip
REDUCTIONS = {
    "ADD": torch.sum, "MAX": torch.amax, "MIN": torch.amin, "AMAX": lambda x, *more: x.abs().amax(*more),
}  # fmt: skip


def _positive(shape, dtype, order):
    return normal(shape, dtype, order).abs_().clamp_(max=1).add_(0.25)


def _backward(trial, name, gradient, of_gradient, x):
    wide = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(ACTIVATIONS[name](wide), wide, of_gradient)
    return getattr(trial.graph, f"{name}_backward")(gradient, trial.given(x)), expected


def _chain(random, trial, tensor, expected, dtype, order, steps):
    """Gives the last tensor, its expected values, and the names of the steps."""
    names = []
    for _ in range(steps):
        kind = random.choice(("unary", "unary", "binary", "binary", "backward", "leaky", "select"))
        shape = [size if random.random() < 0.7 else 1 for size in expected.shape]
        if kind == "unary":
            name = random.choice([name for name in UNARY if name != "exp" or not names])
            tensor, expected = getattr(trial.graph, name)(tensor), UNARY[name](expected)
        elif kind == "binary":
            name, other = random.choice(list(BINARY)), normal(shape, random.choice((dtype, "f32")), order)
            tensor, expected = (
                getattr(trial.graph, name)(tensor, trial.given(other)),
                BINARY[name](expected, other.double()),
            )
        elif kind == "backward":
            name = random.choice(list(ACTIVATIONS))
            tensor, expected = _backward(trial, name, tensor, expected, normal(expected.shape, dtype, order))
            name += "_backward"
        elif kind == "leaky":
            name = "leaky_relu"
            tensor, expected = trial.graph.leaky_relu(tensor, 0.25), functional.leaky_relu(expected, 0.25)
        else:
            name = random.choice(list(COMPARISONS))
            a, b, other = (normal(expected.shape, dtype, order).round_() for _ in range(3))
            mask = getattr(trial.graph, name)(trial.given(a), trial.given(b)).set_data_type(cudnn.data_type.BOOLEAN)
            tensor = trial.graph.binary_select(tensor, trial.given(other), mask)
            expected = torch.where(COMPARISONS[name](a, b), expected, other.double())
        names.append(name)
    return tensor, expected, names


def product(random):
    dtype = random.choice(("f16", "bf16", "bf16", "f32", "e4m3"))
    side = dtype if dtype != "e4m3" else "bf16"
    batch, m = random.choice((1, 1, 2, 5)), random.choice((1, 7, 16, 64, 100, 200, 512))
    n, k = random.choice((16, 48, 64, 144, 256, 1008)), random.choice((16, 32, 80, 256, 1024, 4096))
    a = normal((batch, m, k), dtype)
    by_columns = dtype == "e4m3" or random.random() < 0.5
    b = normal((random.choice((1, batch)), k, n), dtype, (0, 2, 1) if by_columns else None, k**-0.5)
    trial = Trial(dtype)
    tensor, expected = trial.graph.matmul(trial.given(a), trial.given(b)), a.double() @ b.double()
    if dtype == "e4m3":
        tensor, expected = trial.graph.mul(tensor, trial.scalar(0.75, 3)), expected * 0.75
    tensor, expected, names = _chain(random, trial, tensor, expected, side, None, random.randint(0, 3))
    trial.result("c", tensor, expected, random.choice((side, side, "f32")))
    if random.random() < 0.25:
        mode, axes = random.choice(list(REDUCTIONS)), random.choice(((2,), (1,), (0, 1, 2)))
        reduced = trial.graph.reduction(tensor, getattr(cudnn.reduction_mode, mode))
        trial.result("reduced", reduced, REDUCTIONS[mode](expected, axes, True), "f32")
        names.append(f"{mode.lower()} over {axes}")
    yield " ".join([f"matmul {dtype} {batch}x{m}x{n}x{k}", *names]), trial


def pointwise(random):
    dtype, shape = random.choice(("f16", "bf16", "f32")), (random.randint(1, 4), random.choice((8, 64)), 9, 16)
    trial, name = Trial(dtype), random.choice([*OF_POSITIVES, *BY_POSITIVES])
    operands = [_positive(shape, dtype, CHANNELS_LAST) for _ in range(1 if name in OF_POSITIVES else 2)]
    tensor = getattr(trial.graph, name)(*map(trial.given, operands))
    expected = (OF_POSITIVES | BY_POSITIVES)[name](*(each.double() for each in operands))
    tensor, expected, names = _chain(random, trial, tensor, expected, dtype, CHANNELS_LAST, random.randint(0, 1))
    trial.result("y", tensor, expected, dtype, CHANNELS_LAST)
    yield " ".join([f"pointwise {dtype} {name}", *names]), trial


def convolution(random):
    dtype, pass_ = random.choice(("f16", "bf16")), random.choice(("fprop", "fprop", "dgrad", "wgrad"))
    channels, filters, size = random.choice((8, 32, 64)), random.choice((16, 32, 128)), random.choice((7, 16, 28))
    window, stride, dilation = random.choice((1, 3, 3)), random.choice((1, 1, 2)), random.choice((1, 1, 2))
    geometry = {
        "padding": [random.randint(window // 2, window - 1)] * 2,
        "stride": [stride] * 2,
        "dilation": [dilation] * 2,
    }
    x = normal((random.randint(1, 4), channels, size, size + 1), dtype, CHANNELS_LAST)
    w = normal((filters, channels, window, window), dtype, CHANNELS_LAST, (channels * window**2) ** -0.5)
    wide = [x.double().requires_grad_(), w.double().requires_grad_()]
    y = functional.conv2d(*wide, **geometry)
    dy = normal(y.shape, dtype, CHANNELS_LAST)
    dx, dw = torch.autograd.grad(y, wide, dy.double())
    trial = Trial(dtype)
    first, second, expected = {"fprop": (x, w, y.detach()), "dgrad": (dy, w, dx), "wgrad": (x, dy, dw)}[pass_]
    tensor = getattr(trial.graph, f"conv_{pass_}")(trial.given(first), trial.given(second), **geometry)
    tensor.set_dim(list(expected.shape))
    steps = 0 if pass_ == "wgrad" else random.randint(0, 3)
    tensor, expected, names = _chain(random, trial, tensor, expected, dtype, CHANNELS_LAST, steps)
    trial.result("y", tensor, expected, dtype, CHANNELS_LAST)
    if pass_ == "fprop" and not steps:
        for name, tensor_of_sums, power in zip(("sum", "squares"), trial.graph.genstats(tensor), (1, 2), strict=True):
            trial.result(name, tensor_of_sums, (expected**power).sum((0, 2, 3), True), "f32", CHANNELS_LAST)
        names.append("genstats")
    yield " ".join([f"conv {pass_} {dtype} {list(x.shape)} {list(w.shape)} {geometry}", *names]), trial
