"""PyTorch's calls as the options of what it would give cuDNN for them on a GPU."""

from typing import Any, NamedTuple

import torch
from torch._prims_common import suggest_memory_format

from cudnndiag.core.dtypes import dtype_named
from cudnndiag.core.tensor import Shape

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


class NotForCudnnError(Exception):
    """PyTorch would use another kernel. The message says why."""


class Gradients(NamedTuple):
    """Which backward passes will follow a call."""

    wanted: bool
    recomputed: bool  # within a reentrant checkpoint, where no activation shows that it needs a gradient

    def of(self, activation: Any) -> bool:
        return self.wanted and (self.recomputed or activation.requires_grad)


def _type_of(tensor: Any) -> str:
    """After autocast, which acts below the point where calls are seen."""
    dtype, device = tensor.dtype, tensor.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and dtype.is_floating_point:
        dtype = dtype if dtype == torch.float64 else torch.get_autocast_dtype(device)
    return dtype_named(str(dtype)) or str(dtype)


def _each_axis(value: Any, axes: int) -> Shape:
    numbers = tuple(map(int, value)) if isinstance(value, list | tuple) else (int(value),)
    return numbers * axes if len(numbers) == 1 else numbers


def convolution(name: str, call: dict[str, Any], gradients: Gradients) -> dict[str, object]:
    x, w = call["input"], call["weight"]
    axes = w.dim() - 2
    unbatched = x.dim() == axes + 1
    shape = (1,) * unbatched + tuple(x.shape)
    if not torch.backends.cudnn.enabled:
        raise NotForCudnnError("torch.backends.cudnn.enabled is off")
    if shape[:1] == (0,):
        raise NotForCudnnError("the batch is empty")
    dilation, padding = _each_axis(call.get("dilation", 1), axes), call.get("padding", 0)
    if padding == "same":
        # PyTorch copies the input with the odd element added, so cuDNN sees even padding.
        totals = [step * (size - 1) for step, size in zip(dilation, w.shape[2:], strict=True)]
        shape = (*shape[:2], *(size + total % 2 for size, total in zip(shape[2:], totals, strict=True)))
        padding = [total // 2 for total in totals]
    dtype, transposed = _type_of(x), bool(call.get("transposed", "transpose" in name))
    # If either is channels-last, PyTorch copies the other into that order.
    last = torch.channels_last if axes == 2 else torch.channels_last_3d
    tensors = (x.unsqueeze(0) if unbatched else x, w)
    channels_last = dtype != "f64" and any(suggest_memory_format(each) == last for each in tensors)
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
        "filter-dtype": _type_of(w),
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


def attention(call: dict[str, Any], gradients: Gradients, sm: int | None) -> dict[str, object]:
    q, k, v, mask = call["query"], call["key"], call["value"], call.get("attn_mask")
    causal = bool(call.get("is_causal"))
    if variant := getattr(mask, "variant", None):  # torch.nn.attention.bias.CausalBias
        if variant.name != "UPPER_LEFT" and q.shape[-2] != k.shape[-2]:
            raise NotForCudnnError("the mask is causal_lower_right")
        causal, mask = True, None
    if reason := _why_another_kernel(q, k, v, mask, sm):
        raise NotForCudnnError(reason)
    options: dict[str, object] = {
        "shape": tuple(q.shape),
        "kv-heads": k.shape[1],
        "kv-length": k.shape[2],
        "value-dim": v.shape[3],
        "dtype": _type_of(q),
        "layout": "bshd" if q.stride(1) < q.stride(2) else "bhsd",
        "mask": "causal" if causal else "none",
        "scale": None if call.get("scale") == q.shape[3] ** -0.5 else call.get("scale"),
        "dropout": call.get("dropout_p") or None,
        "pass": "fwd,bwd" if any(map(gradients.of, (q, k, v))) else "fwd",
    }
    return options if mask is None else options | _bias(mask, q, k)


def _why_another_kernel(q: Any, k: Any, v: Any, mask: Any, sm: int | None) -> str | None:
    if not torch.backends.cuda.cudnn_sdp_enabled():
        return "cuDNN's attention is switched off"
    if sm and sm < 80:
        return "the GPU is older than Ampere"
    if (dtype := _type_of(q)) not in ("f16", "bf16"):
        return f"the type is {dtype}, and not f16 or bf16"
    if any(each.is_nested or each.dim() != 4 or not each.numel() for each in (q, k, v)):
        return "the tensors are nested, empty or not 4-D"
    largest = 256 if sm is None or sm // 10 == 9 else 128
    if any(size % 8 or size > largest for size in (q.shape[3], v.shape[3])):
        return f"the head size is no multiple of 8, or is above {largest}"
    if not q.shape[0] == k.shape[0] == v.shape[0] or k.shape[1] > q.shape[1]:
        return "the batch or the heads are broadcast"
    if k.shape[2] == 1:
        return "there is only one key"
    if any(each.stride(3) != 1 for each in (q, k, v)):
        return "the last axis is not contiguous"
    if mask is not None and mask.requires_grad:
        return "the mask needs a gradient"
    if mask is not None and (mask.dim() < 2 or mask.shape[-1] == 1 or mask.stride(-1) > 1):
        return "the mask is not contiguous along the keys"
    return None


def _bias(mask: Any, q: Any, k: Any) -> dict[str, object]:
    """PyTorch expands a mask to every batch item and query without a copy, so those axes get a stride of 0."""
    stored = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    copied = dtype_named(str(mask.dtype)) != _type_of(q)  # from booleans, or by autocast
    dense = (stored[1] * stored[2] * stored[3], stored[2] * stored[3], stored[3], 1)
    own = dense if copied else (0,) * (4 - mask.dim()) + tuple(mask.stride())
    full = (q.shape[0], stored[1], q.shape[2], k.shape[2])
    shape = tuple(wanted if size == 1 else size for size, wanted in zip(stored, full, strict=True))
    axes = zip(stored, shape, own, dense, strict=True)
    return {
        "bias-shape": shape,
        "bias-strides": tuple(
            0 if size != wanted else step if size > 1 else usual for size, wanted, step, usual in axes
        ),
        "bias-offset": 0 if copied else mask.storage_offset() * mask.element_size() % _POINTER_ALIGNMENT,
    }
