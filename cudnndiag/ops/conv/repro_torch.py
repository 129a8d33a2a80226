"""The nearest PyTorch script. PyTorch decides much for itself, so the script says what it cannot keep."""

from collections.abc import Iterator
from string import Template

from cudnndiag.core.dtypes import DTYPES, default_compute
from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import FAULTS, RUNS, Attempt
from cudnndiag.ops.conv import exactness
from cudnndiag.ops.conv.conv import RESULTS, Conv
from cudnndiag.ops.conv.names import FRONTEND_OPERATIONS

_SHIFTED = """\
def shifted(tensor, elements):
    memory = torch.empty(tensor.numel() + elements, dtype=tensor.dtype, device="cuda")
    return memory.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


"""


def _forced_engine(conv: Conv, attempt: Attempt) -> int | None:
    # A fused graph numbers its engines differently.
    matters = attempt.outcome in FAULTS or conv.pinned is not None
    return attempt.id if matters and attempt.api == "graph" and not conv.activation else None


def _lost(conv: Conv, attempt: Attempt) -> Iterator[str]:
    if attempt.id is not None and _forced_engine(conv, attempt) is None:
        yield f"{attempt.label(conv.pass_)}: PyTorch makes its own choice, and may not pick it"
    kept_not = {
        "the engine's knobs: PyTorch takes those of the heuristics": bool(conv.knobs),
        "the compute type: PyTorch derives it from the tensors'": conv.compute != default_compute(conv.dtype),
        "the output's type, layout and strides: PyTorch allocates the output": conv.y_dtype != conv.dtype
        or conv.y_layout != conv.layout
        or conv.y_strides is not None,
        "the output's shape: PyTorch computes it": conv.y != conv.formula_y,
        "unusual strides and mixed layouts: PyTorch copies such tensors before it calls cuDNN": bool(conv.x_strides)
        or conv.w_layout != conv.layout,
        "alpha, beta and their type": (conv.alpha, conv.beta, conv.scale_type) != (1, 0, None),
        "the workspace's size": conv.workspace is not None or conv.workspace_limit is not None,
        "the declared alignment: PyTorch declares the true one": conv.alignment is not None,
        "convolution mode: PyTorch always cross-correlates": conv.mode == "convolution",
        "the math type, beyond whether TF32 is allowed": conv.math in ("tensor-op", "allow-conversion"),
        "uneven padding, which becomes a padded copy": conv.pad != conv.post_pad,
        "cuDNN's bias and fused calls: the script runs the convolution alone": conv.bias,
    }
    yield from (what for what, applies in kept_not.items() if applies)


def _padded_evenly(conv: Conv) -> Conv:
    """Uneven padding as a part of x, which is how frameworks pass it."""
    if conv.pad == conv.post_pad:
        return conv
    sizes = (size + before + after for size, before, after in zip(conv.x[2:], conv.pad, conv.post_pad, strict=False))
    none = (0,) * len(conv.pad)
    return conv.but(x=(*conv.x[:2], *sizes), x_strides=None, pad=none, post_pad=none)


def _through_cudnn(conv: Conv) -> list[str]:
    switches = "AUTOTUNE, DETERMINISTIC, TF32"
    if conv.pass_ == "fwd":
        return [f"return torch.cudnn_convolution(x, w, PADDING, STRIDE, DILATION, GROUPS, {switches})"]
    # The end of each axis of x that no window reaches.
    axes = zip(conv.x[2:], conv.w[2:], conv.pad, conv.stride, conv.dilation, strict=False)
    rest = tuple((size + 2 * pad - gap * (width - 1) - 1) % max(stride, 1) for size, width, pad, stride, gap in axes)
    if conv.pass_ == "dgrad":
        return [
            "# To cuDNN, a transposed convolution is the data gradient.",
            f"return torch.cudnn_convolution_transpose(dy, w, PADDING, {rest}, STRIDE, DILATION, GROUPS, {switches})",
        ]
    if conv.w[1] == 1 and conv.x[1] > 1:
        return [
            "# The transposed layer has the same filter gradient, and PyTorch has no depthwise kernel for it.",
            f"settings = (STRIDE, PADDING, DILATION, True, {rest}, GROUPS)",
            "return torch.ops.aten.convolution_backward(x, dy, w, None, *settings, (False, True, False))[1]",
        ]
    return [
        f"settings = (STRIDE, PADDING, DILATION, False, {(0,) * len(rest)}, GROUPS)",
        "return torch.ops.aten.convolution_backward(dy, x, w, None, *settings, (False, True, False))[1]",
    ]


def _reference(conv: Conv) -> str:
    call = {
        "fwd": "F.conv{}d(x, w, None",
        "dgrad": "torch.nn.grad.conv{}d_input(X_SHAPE, w, dy",
        "wgrad": "torch.nn.grad.conv{}d_weight(x, W_SHAPE, dy",
    }[conv.pass_]
    return f"{call.format(len(conv.pad))}, STRIDE, PADDING, DILATION, GROUPS)"


def _is_passed(conv: Conv, name: str) -> bool:
    # For the filter gradient, PyTorch takes the result's shape and layout from w.
    return name == "w" or name != RESULTS[conv.pass_]


def _on_gpu(conv: Conv, name: str, variable: str) -> str:
    if not _is_passed(conv, name):
        return "None"
    tensor = conv.tensor(name)
    layout = conv.layout if name == "x" else getattr(conv, f"{name}_layout")
    moved = f'{variable}.to("cuda", torch.{DTYPES[tensor.dtype].torch})'
    if layout == "nhwc" and len(tensor.shape) > 3:
        memory_format = "channels_last_3d" if len(tensor.shape) == 5 else "channels_last"
        moved += f".contiguous(memory_format=torch.{memory_format})"
    shift = conv.offset // DTYPES[tensor.dtype].bytes if name == "x" else 0
    return f"shifted({moved}, {shift})" if shift else moved


def program(conv: Conv, attempt: Attempt, about: list[str]) -> str:
    if lost := [f"  - {what}" for what in _lost(conv, attempt)]:
        about = [*about, "PyTorch cannot keep:", *lost]
    engine = _forced_engine(conv, attempt)
    conv = _padded_evenly(conv.lifted())
    loose_share = exactness.transform_share(conv.dtype)
    exact = attempt.check is not None and not attempt.check.tolerance
    return Template((data_of("conv") / "repro.py.in").read_text(encoding="utf-8")).substitute(
        about="\n".join(f"# {line}" for line in about),
        engine=engine,
        operation=FRONTEND_OPERATIONS[conv.pass_],
        expected_to_run=attempt.outcome in RUNS + FAULTS,
        legacy=int(attempt.api == "legacy"),
        autotune=engine is None and attempt.id is not None and (conv.pinned is not None or not attempt.picked),
        deterministic=conv.deterministic,
        tf32=conv.math != "fma",
        stride=conv.stride,
        padding=conv.pad,
        dilation=conv.dilation,
        groups=conv.inferred_groups or conv.groups,
        x_shape=conv.x,
        w_shape=conv.w,
        y_shape=tuple(max(size, 1) for size in conv.formula_y),
        density=f"{exactness.input_density(conv):.6g}",
        shifted=_SHIFTED if conv.offset else "",
        through_cudnn="\n".join(f"    {line}" for line in _through_cudnn(conv)),
        reference=_reference(conv),
        inputs=", ".join(f"values({name.upper()}_SHAPE)" if _is_passed(conv, name) else "None" for name in "xwy"),
        gpu_x=_on_gpu(conv, "x", "x"),
        gpu_w=_on_gpu(conv, "w", "w"),
        gpu_dy=_on_gpu(conv, "y", "dy"),
        loose_share=loose_share,
        share=0 if exact else loose_share,
    )
