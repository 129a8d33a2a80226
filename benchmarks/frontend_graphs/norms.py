"""Norms in both directions."""

import math

import cudnn
import torch

from benchmarks.frontend_graphs.fusions import CHANNELS_LAST
from benchmarks.frontend_graphs.trial import Trial, normal

MOMENTUM = 0.1


def _shapes(random, kind):
    """Of x and of its scale, the axes that it is normalised over, and the order of all in memory."""
    if kind in ("batchnorm", "instancenorm"):
        shape = (random.choice((2, 4, 32)), random.choice((8, 32, 96)), *[random.choice((2, 7, 16))] * 2)
        return shape, (1, shape[1], 1, 1), (0, 2, 3) if kind == "batchnorm" else (2, 3), CHANNELS_LAST
    rows, width = random.choice((1, 3, 64, 300, 2000)), random.choice((8, 64, 100, 520, 768, 4096))
    if kind == "adalayernorm":
        return (3, rows, width), (3, 1, width), (2,), None
    return (rows, width, 1, 1), (1, width, 1, 1), (1, 2, 3), CHANNELS_LAST


def norm(random):
    kind = random.choice(("layernorm", "layernorm", "rmsnorm", "rmsnorm", "batchnorm", "instancenorm", "adalayernorm"))
    dtype, epsilon = random.choice(("f16", "bf16", "f32")), random.choice((1e-5, 1e-3))
    shape, of_scale, axes, order = _shapes(random, kind)
    parameters = "f32" if order and axes != (1, 2, 3) else random.choice((dtype, dtype, "f32"))
    x, dy = normal(shape, dtype, order, mean=0.5), normal(shape, dtype, order)
    scale, bias = (normal(of_scale, parameters, order) for _ in range(2))
    biased, centred = kind != "rmsnorm" or random.random() < 0.3, kind != "rmsnorm"
    wide = [each.double().requires_grad_() for each in (x, scale, bias)]
    mean = wide[0].mean(axes, True) * centred
    variance = (wide[0] - mean).square().mean(axes, True)
    inverse = (variance + epsilon).rsqrt()
    y = (wide[0] - mean) * inverse * wide[1] + wide[2] * biased
    statistics = ({"mean": mean} if centred else {}) | {"inverse": inverse}
    described = f"{kind} {dtype} {list(shape)} with {parameters} parameters"

    trial, trains = Trial(dtype), kind == "batchnorm" or random.random() < 0.7
    given = {"input": trial.given(x), "scale": trial.given(scale), "epsilon": trial.scalar(epsilon, len(shape), True)}
    given |= {"bias": trial.given(bias)} if biased else {}
    expected = dict(statistics) if trains else {}
    if kind == "batchnorm":
        before = normal(of_scale, "f32", order), normal(of_scale, "f32", order).abs_()
        given |= {"in_running_mean": trial.given(before[0]), "in_running_var": trial.given(before[1])}
        given["momentum"] = trial.scalar(MOMENTUM, 4, True)
        count = math.prod(shape[axis] for axis in axes)
        expected["running mean"] = before[0].double().lerp(mean, MOMENTUM)
        expected["running variance"] = before[1].double().lerp(variance * count / (count - 1), MOMENTUM)
    else:
        given["norm_forward_phase"] = getattr(cudnn.norm_forward_phase, "TRAINING" if trains else "INFERENCE")
    of_y, *others = getattr(trial.graph, kind)(**given)
    trial.result("y", of_y, y, dtype, order)
    for tensor, (name, values) in zip(others, expected.items(), strict=False):
        trial.result(name, tensor, values, "f32", order)
    yield f"{described}, {'training' if trains else 'inference'}", trial

    trial = Trial(dtype)
    given = {"grad": trial.given(dy), "input": trial.given(x), "scale": trial.given(scale)}
    given["inv_variance"] = trial.given(inverse.detach().float())
    given |= {"mean": trial.given(mean.detach().float())} if centred else {"has_dbias": biased}
    gradients = zip(
        getattr(trial.graph, f"{kind}_backward")(**given), torch.autograd.grad(y, wide, dy.double()), strict=True
    )
    for name, (tensor, values) in zip(("dx", "dscale", "dbias")[: 2 + biased], gradients, strict=False):
        trial.result(name, tensor, values, dtype if name == "dx" else parameters, order)
    yield f"{described}, backward", trial
