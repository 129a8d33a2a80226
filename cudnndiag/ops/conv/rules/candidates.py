"""Candidate fixes that several rules propose, each worded for a shell, for cuDNN's calls and for PyTorch."""

from typing import Any

from cudnndiag.core.dtypes import DTYPES, default_compute
from cudnndiag.core.results.finding import Candidate, with_heuristics
from cudnndiag.core.tensor import Shape
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.conv.describe import transposed_output


def layer_input(conv: Conv) -> Shape:
    return conv.y if conv.transposed else conv.x


def relayered(conv: Conv, shape: Shape | None = None, **changes: Any) -> Conv:
    """The layer with another input or other settings, and the output that follows from them."""
    if not conv.transposed:
        return conv.resized(x=shape or conv.x, **changes)
    changed = conv.but(y=shape or conv.y, **changes)
    extra = zip(conv.x[2:], transposed_output(conv)[2:], changed.stride, strict=True)
    x = transposed_output(changed, tuple(max(0, min(size - plain, stride - 1)) for size, plain, stride in extra))
    return changed.but(x=x, x_strides=None, y_strides=None, w_strides=None)


def with_compute(conv: Conv, compute: str) -> Candidate:
    return Candidate(
        f"compute in {compute}",
        conv.but(compute=compute),
        f"give the convolution descriptor the compute type {DTYPES[compute].cudnn}",
    )


def with_dtype(conv: Conv, dtype: str) -> Candidate:
    compute, torch = default_compute(dtype), DTYPES[dtype].torch
    return Candidate(
        f"make all three tensors {dtype}",
        conv.typed(dtype, compute),
        f"describe x, w and y as {DTYPES[dtype].cudnn}, with the compute type {DTYPES[compute].cudnn}",
        None if DTYPES[dtype].integer else f"conv.to(torch.{torch})(x.to(torch.{torch}))",
        changes_layer=True,
        replaces_call=True,
    )


def with_layout(conv: Conv, layout: str) -> Candidate:
    channels_last = "channels_last_3d" if len(conv.x) == 5 else "channels_last"
    memory_format = channels_last if layout == "nhwc" else "contiguous_format"
    return Candidate(
        f"store all three tensors packed, as {layout.upper()}",
        conv.laid_out(layout),
        f"copy the tensors to {layout.upper()} order, with CUDNN_TENSOR_{layout.upper()} for the filter",
        f"x = x.contiguous(memory_format=torch.{memory_format}); conv.to(memory_format=torch.{memory_format})"
        if len(conv.x) > 3
        else None,
    )


def with_other_layout(conv: Conv) -> Candidate:
    return with_layout(conv, "nchw" if conv.layout == "nhwc" else "nhwc")


def with_api(conv: Conv, api: str) -> Candidate:
    return Candidate(
        f"use the {api} API",
        conv.through(api),
        "build a graph and run it with cudnnBackendExecute" if api == "graph" else "use the cudnnConvolution* calls",
        "unset TORCH_CUDNN_V8_API_DISABLED" if api == "graph" else "set TORCH_CUDNN_V8_API_DISABLED=1",
    )


def with_batch(conv: Conv, batch: int) -> Candidate:
    # N is the slowest axis of any usual tensor, so the strides still hold.
    return Candidate(
        f"run it in batches of {batch:,}",
        conv.but(x=(batch, *conv.x[1:]), y=(batch, *conv.y[1:])),
        f"set N to {batch} in x and y, and step through the batch (with beta = 1 to sum a filter gradient)",
        f"torch.cat([conv(part) for part in x.split({batch})])",
        replaces_call=True,
    )


def with_setting(conv: Conv, name: str, values: Shape) -> Candidate:
    """Another pad, stride or dilation."""
    changes = {"pad": values, "post_pad": values} if name == "pad" else {name: values}
    shown = values[0] if len(set(values)) == 1 else values
    return Candidate(
        f"use {name} {str(shown).strip('()').replace(' ', '')}",
        relayered(conv, **changes),
        f"give the convolution descriptor the {name} {list(values)}, and size the output to match",
        f"{'padding' if name == 'pad' else name}={shown}",
        changes_layer=True,
    )


def variations(conv: Conv) -> list[Candidate]:
    """One change at a time, for a failure that no rule explains. Those that keep the result come first."""
    axes = len(conv.pad)
    candidates = [
        with_heuristics(conv),
        *([with_api(conv, "graph" if conv.api == "legacy" else "legacy")] if conv.api != "both" else []),
        Candidate("leave the math type at its default", conv.but(math="default"), "use CUDNN_DEFAULT_MATH"),
        Candidate("align x's pointer", conv.but(offset=0, alignment=None), "pass a pointer aligned to 16 bytes"),
        with_layout(conv, conv.layout),
        with_other_layout(conv),
        with_compute(conv, default_compute(conv.dtype)),
        Candidate(
            "apply the bias and activation in calls of their own",
            conv.but(bias=False, activation=None),
            "run the plain convolution, and your own kernel after it",
        ),
        Candidate("scale the result yourself", conv.but(alpha=1.0, beta=0.0), "pass alpha = 1 and beta = 0"),
        with_batch(conv, 1),
        with_dtype(conv, "f32"),
        Candidate(
            "use cross-correlation, on a flipped filter",
            conv.but(mode="cross-correlation"),
            "use CUDNN_CROSS_CORRELATION, and reverse the filter's spatial axes",
        ),
        with_setting(conv, "dilation", (1,) * axes),
        with_setting(conv, "stride", (1,) * axes),
        with_setting(conv, "pad", (0,) * axes),
    ]
    if (groups := conv.inferred_groups or 1) > 1:
        single = conv.but(groups=1, w=(conv.w[0] // groups, *conv.w[1:])).resized(x=(conv.x[0], conv.w[1], *conv.x[2:]))
        candidates.append(Candidate("run one group at a time", single, "loop over the groups, with a group count of 1"))
    return [candidate for candidate in candidates if candidate.problem != conv]
