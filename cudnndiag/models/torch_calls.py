"""PyTorch's calls as the options of what it would give cuDNN for them on a GPU."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch._prims_common import suggest_memory_format

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.dtypes import dtype_named
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.ops.registry import layer_named

_CONV = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_GENERAL = ("input", "weight", "bias", "stride", "padding", "dilation", "transposed", "output_padding", "groups")
ATTENTION = "scaled_dot_product_attention"
# The names of each function's parameters, in order.
PARAMETERS = {
    **{f"conv{axes}d": _CONV for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": _TRANSPOSED for axes in (1, 2, 3)},
    "convolution": _GENERAL,
    "_convolution": _GENERAL,
    ATTENTION: ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"),
}
_POINTER_ALIGNMENT = 16


class Gradients(NamedTuple):
    """Which backward passes will follow a call."""

    wanted: bool
    recomputed: bool  # within a reentrant checkpoint, where no activation shows that it needs a gradient

    def of(self, activation: Any) -> bool:
        return self.wanted and (self.recomputed or activation.requires_grad)


def _autocast_type(tensor: Any) -> Any:
    """Autocast acts below the point where calls are seen."""
    dtype, device = tensor.dtype, tensor.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and dtype.is_floating_point:
        return dtype if dtype == torch.float64 else torch.get_autocast_dtype(device)
    return dtype


def type_of(tensor: Any) -> str:
    name = str(_autocast_type(tensor))
    return dtype_named(name) or name


def _each_axis(value: Any, axes: int) -> Shape:
    numbers = tuple(map(int, value)) if isinstance(value, list | tuple) else (int(value),)
    return numbers * axes if len(numbers) == 1 else numbers


def convolution(name: str, call: dict[str, Any], gradients: Gradients) -> dict[str, object]:
    x, w = call["input"], call["weight"]
    axes = w.dim() - 2
    batched = x.unsqueeze(0) if x.dim() == axes + 1 else x
    shape = tuple(batched.shape)
    dilation, padding = _each_axis(call.get("dilation", 1), axes), call.get("padding", 0)
    if padding == "same":
        # PyTorch copies the input with the odd element added, so cuDNN sees even padding.
        totals = [step * (size - 1) for step, size in zip(dilation, w.shape[2:], strict=True)]
        shape = (*shape[:2], *(size + total % 2 for size, total in zip(shape[2:], totals, strict=True)))
        padding = [total // 2 for total in totals]
    dtype, transposed = type_of(x), bool(call.get("transposed", "transpose" in name))
    # If either is channels-last, PyTorch copies the other into that order.
    last = torch.channels_last if axes == 2 else torch.channels_last_3d
    channels_last = dtype != "f64" and any(suggest_memory_format(each) == last for each in (batched, w))
    passes = {"fwd": True, "dgrad": gradients.of(x), "wgrad": gradients.wanted and w.requires_grad}
    return {
        "shape": shape,
        "filter": tuple(w.shape),
        "pad": _each_axis(0 if padding == "valid" else padding, axes),
        "stride": _each_axis(call.get("stride", 1), axes),
        "dilation": dilation,
        "groups": call.get("groups", 1),
        "transposed": transposed,
        "output-pad": _each_axis(call.get("output_padding", 0), axes) if transposed else None,
        "dtype": dtype,
        "filter-dtype": type_of(w),
        "layout": "nhwc" if channels_last else "nchw",
        "pass": [each for each, runs in passes.items() if runs],
        "api": "graph",
        "math": "fma" if dtype == "f32" and not _allows_tf32() else None,
        "deterministic": bool(torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()),
    }


def _allows_tf32() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # the program uses the newer setting, and PyTorch then refuses to read the older
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")


def as_passed(call: Mapping[str, Any]) -> dict[str, Any]:
    """An attention's arguments after autocast, whose copies have strides of their own."""
    passed = {"attn_mask": None} | dict(call)
    q, k, mask = call["query"], call["key"], call.get("attn_mask")
    variant = getattr(mask, "variant", None)  # of a torch.nn.attention.bias.CausalBias
    if variant and (variant.name == "UPPER_LEFT" or q.shape[-2] == k.shape[-2]):
        passed |= {"attn_mask": None, "is_causal": True}
    for name in ("query", "key", "value"):
        passed[name] = call[name].to(_autocast_type(call[name]))
    if mask is not None and not variant:
        passed["attn_mask"] = mask.to(_autocast_type(mask))
    return passed


def undescribed_part(call: Mapping[str, Any]) -> str | None:
    """What cuDNN would be given in an attention, and no option describes."""
    q, k, v, mask = call["query"], call["key"], call["value"], call["attn_mask"]
    if any(each.is_nested for each in (q, k, v)):
        return "its tensors are nested"
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        return "its batch is broadcast"
    if k.shape[1] != v.shape[1]:
        return "its keys and values have different numbers of heads"
    if mask is not None and mask.shape[-1] == 1 < k.shape[2]:
        return "its mask is broadcast along the keys"
    if mask is not None and mask.dtype not in (torch.bool, q.dtype) and version_tuple(torch.__version__) < (2, 14):
        return f"PyTorch before 2.14 passes its {type_of(mask)} mask as if it were {type_of(q)}, so cast the mask"
    return None


def faults_of_views(call: Mapping[str, Any]) -> Iterator[Finding]:
    """An attention is checked on packed tensors, but PyTorch passes q, k and v as they lie in memory."""
    for name, view in (("q", call["query"]), ("k", call["key"]), ("v", call["value"])):
        tensor = Tensor(tuple(view.shape), tuple(view.stride()), type_of(view))
        yield from layer_named("attention").faults_of_view(name, tensor, view.storage_offset() * view.element_size())


def attention(call: Mapping[str, Any], gradients: Gradients) -> dict[str, object]:
    q, k, v, mask = call["query"], call["key"], call["value"], call["attn_mask"]
    options: dict[str, object] = {
        "shape": tuple(q.shape),
        "kv-heads": k.shape[1],
        "kv-length": k.shape[2],
        "value-dim": v.shape[3],
        "dtype": type_of(q),
        "layout": "bshd" if q.stride(1) < q.stride(2) else "bhsd",
        "mask": "causal" if call.get("is_causal") else "none",
        "scale": None if call.get("scale") == q.shape[3] ** -0.5 else call.get("scale"),
        "dropout": call.get("dropout_p") or None,
        "pass": "fwd,bwd" if any(map(gradients.of, (q, k, v))) else "fwd",
    }
    return options if mask is None else options | _bias(mask, q, k)


def _bias(mask: Any, q: Any, k: Any) -> dict[str, object]:
    """PyTorch expands a mask to every batch item and query without a copy, so those axes get a stride of 0."""
    stored = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    copied = mask.dtype == torch.bool
    dense = (stored[1] * stored[2] * stored[3], stored[2] * stored[3], stored[3], 1)
    own = dense if copied else (0,) * (4 - mask.dim()) + tuple(mask.stride())
    full = (q.shape[0], stored[1], q.shape[2], k.shape[2])
    shape = tuple(wanted if size == 1 else size for size, wanted in zip(stored, full, strict=True))
    strides = []
    for size, wanted, stride, usual in zip(stored, shape, own, dense, strict=True):
        if size != wanted:
            strides.append(0)
        else:
            strides.append(stride if size > 1 else usual)
    return {
        "bias-shape": shape,
        "bias-strides": tuple(strides),
        "bias-offset": 0 if copied else mask.storage_offset() * mask.element_size() % _POINTER_ALIGNMENT,
    }
