"""What "simpler" means for a convolution: sizes that can shrink, and settings that can go. See `Simplifier`."""

from typing import Any

from cudnndiag.core.dtypes import default_compute
from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.ops.conv.conv import AXIS_NAMES, Conv
from cudnndiag.ops.interface import Size


def _put(numbers: Shape, axis: int, value: int) -> Shape:
    return (*numbers[:axis], value, *numbers[axis + 1 :])


def _restrided(old: Tensor, shape: Shape) -> Shape:
    """Strides for another shape, with the same order of axes and the same gaps."""
    strides, old_reach, reach = list(old.strides), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (old.strides[axis], -axis)):
        if old.strides[axis] > 0:
            strides[axis] = max(1, reach + old.strides[axis] - old_reach)
            old_reach, reach = old.strides[axis] * old.shape[axis], strides[axis] * shape[axis]
    return tuple(strides)


def _changed(conv: Conv, **changes: Any) -> Conv:
    """A y that was off the formula stays off by as much, and unusual strides stay unusual."""
    new, y = conv.resized(**changes), conv.y
    if len(y) == len(new.y):
        y = tuple(size + given - formula for size, given, formula in zip(new.y, y, conv.formula_y, strict=True))
    new = new.but(y=y)
    strided = [name for name in "xwy" if getattr(conv, f"{name}_strides")]
    return new.but(**{f"{name}_strides": _restrided(conv.tensor(name), getattr(new, name)) for name in strided})


def _groups(conv: Conv) -> int:
    return max(conv.groups, 1)


def _with_channels(conv: Conv, groups: int, inputs: int, outputs: int) -> Conv:
    """What does not divide evenly is kept, since it may be the fault."""
    spare_inputs, spare_outputs = conv.x[1] - conv.w[1] * _groups(conv), conv.w[0] % _groups(conv)
    return _changed(
        conv,
        x=_put(conv.x, 1, inputs * groups + spare_inputs),
        w=(outputs * groups + spare_outputs, inputs, *conv.w[2:]),
        groups=groups if conv.groups > 0 else conv.groups,
    )


def _of_axis(name: str, field: str, axis: int, simplest: int = 1) -> Size:
    def set_value(conv: Conv, value: int) -> Conv:
        changes = {field: _put(getattr(conv, field), axis, value)}
        if field == "pad":
            changes["post_pad"] = _put(conv.post_pad, axis, max(0, conv.post_pad[axis] - conv.pad[axis]) + value)
        return _changed(conv, **changes)

    return Size(name, simplest, lambda conv: int(getattr(conv, field)[axis]), set_value)


def sizes(conv: Conv) -> list[Size]:
    def outputs(conv: Conv) -> int:
        return conv.w[0] // _groups(conv)

    per_group = " per group" if conv.groups > 1 else ""
    axes = list(enumerate(AXIS_NAMES[len(conv.pad)]))
    inputs = [
        Size(
            "input channels" + per_group, 1, lambda c: c.w[1], lambda c, v: _with_channels(c, _groups(c), v, outputs(c))
        )
    ]
    if conv.x[1] != conv.w[1] * _groups(conv):
        inputs = [_of_axis("input channels", "x", 1), _of_axis("filter channels", "w", 1)]
    return [
        *(size._replace(paired=True) for size in inputs),
        _of_axis("batch", "x", 0),
        Size("groups", 1, _groups, lambda c, v: _with_channels(c, v, c.w[1], outputs(c))),
        *(_of_axis(f"input {name}", "x", axis + 2) for axis, name in axes),
        Size("output channels" + per_group, 1, outputs, lambda c, v: _with_channels(c, _groups(c), c.w[1], v), True),
        *(_of_axis(f"filter {name}", "w", axis + 2) for axis, name in axes if axis + 2 < len(conv.w)),
        *(_of_axis(f"{name} {field}", field, axis) for field in ("dilation", "stride") for axis, name in axes),
        *(_of_axis(f"{name} pad", "pad", axis, 0) for axis, name in axes),
    ]


def plainer(conv: Conv) -> dict[str, Conv]:
    options = {
        "knobs": conv.but(knobs=()),
        "being transposed": conv.but(transposed=False, bias=False) if conv.transposed else conv,
        "bias and activation": conv.but(bias=False, activation=None),
        "alpha and beta": conv.but(alpha=1.0, beta=0.0),
        "strides": conv.but(x_strides=None, w_strides=None, y_strides=None),
        "alignment": conv.but(offset=0, alignment=None),
        "workspace": conv.but(workspace=None, workspace_limit=None),
        "math type": conv.but(math="default"),
        "determinism": conv.but(deterministic=False),
        "mode": conv.but(mode="cross-correlation"),
        "uneven padding": _changed(conv, post_pad=conv.pad) if conv.post_pad != conv.pad else conv,
        "compute type": conv.but(compute=default_compute(conv.dtype)),
    }
    if len(conv.x) == len(conv.w) == len(conv.y) == 5 and not (conv.x_strides or conv.w_strides or conv.y_strides):
        flat = {name: getattr(conv, name)[:2] + getattr(conv, name)[3:] for name in "xwy"}
        flat |= {name: getattr(conv, name)[1:] for name in ("pad", "post_pad", "stride", "dilation")}
        options["being 3-D"] = conv.but(**flat)
    return {name: option for name, option in options.items() if option != conv}


def swapped(conv: Conv) -> dict[str, Conv]:
    return {
        "type": conv.typed("f16" if conv.dtype == "f32" else "f32", "f32"),
        "layout": conv.laid_out("nchw" if conv.layout == "nhwc" else "nhwc"),
    }
