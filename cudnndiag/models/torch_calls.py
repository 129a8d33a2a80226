"""PyTorch's calls as the options of what it would give cuDNN for them on a GPU, or why it would keep them from it.

The conditions here are those that only a call shows; those that a described attention shows are that operation's own.
The sources are PyTorch's Convolution.cpp and sdp_utils.cpp, and the recording in tests/data/pytorch_choices.json.
"""

import os
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch._prims_common import suggest_memory_format

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.dtypes import FIRST_WITH_BF16, dtype_named
from cudnndiag.core.options import INT32_MAX
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.ops.attention.rules import faults, frameworks
from cudnndiag.ops.registry import syntax_named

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
        yield from faults.misaligned_tensor(name, tensor, view.storage_offset() * view.element_size())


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
        "bias-offset": 0 if copied else mask.storage_offset() * mask.element_size() % faults.DECLARED_ALIGNMENT,
    }


def _release(environment: Environment) -> tuple[int, ...]:
    return version_tuple(environment.frameworks["PyTorch"])[:2]


def against_convolution(layer: Mapping[str, Any], environment: Environment) -> str | None:
    """`layer` is from `torch_calls.convolution`."""
    release, shape, kernel = _release(environment), layer["shape"], layer["filter"][2:]
    cudnn = version_tuple(environment.cudnn_version) if environment.cudnn_version else None
    legacy_only = os.environ.get("TORCH_CUDNN_V8_API_DISABLED") == "1"
    if not torch.backends.cudnn.enabled:
        return "torch.backends.cudnn.enabled is off"
    if 0 in shape[:2]:
        return "the input is empty"
    if release >= (2, 9) and layer["layout"] == "nhwc" and not layer["transposed"] and shape[1] == layer["groups"] > 1:
        return None  # a channels-last depthwise layer is sent before any of the following is looked at
    if layer["dtype"] == "bf16" and environment.sm and environment.sm < FIRST_WITH_BF16:
        return f"the type is bf16, and the GPU is older than sm{FIRST_WITH_BF16}"
    if layer["dtype"] == "bf16" and legacy_only:
        return "the type is bf16, and TORCH_CUDNN_V8_API_DISABLED is set"
    if layer["transposed"] and _pads_past_the_stride(layer):
        return "the output padding reaches the stride"
    if (legacy_only or (cudnn and cudnn < (9, 3))) and _largest_item(layer) > INT32_MAX:
        return "one item of the batch has 2^31 elements or more, which needs the graph API of cuDNN 9.3 or later"
    volume = len(kernel) == 3 and max(kernel) > 1 and layer["layout"] == "nchw" and layer["dtype"] in ("f16", "bf16")
    if release == (2, 9) and volume and cudnn and (9, 8) <= cudnn < (9, 15):
        return "version 2.9 avoids cuDNN 9.8 to 9.14 for 16-bit 3-D layers that are not channels-last"
    return None


def _pads_past_the_stride(layer: Mapping[str, Any]) -> bool:
    """One that reaches the dilation as well runs on no kernel, so it is left to be diagnosed."""
    axes = list(zip(layer["output-pad"], layer["stride"], layer["dilation"], strict=True))
    is_valid = all(extra < max(stride, dilation) for extra, stride, dilation in axes)
    return is_valid and any(extra >= stride for extra, stride, _ in axes)


def _largest_item(layer: Mapping[str, Any]) -> int:
    """The elements of one batch item, in the input or the output. PyTorch splits a batch, but not an item."""
    shape, weights = layer["shape"], layer["filter"]
    spans = [dilation * (size - 1) + 1 for dilation, size in zip(layer["dilation"], weights[2:], strict=True)]
    axes = zip(shape[2:], spans, layer["pad"], layer["stride"], strict=True)
    if layer["transposed"]:
        plain = [(size - 1) * stride + span - 2 * pad for size, span, pad, stride in axes]
        output = [weights[1] * layer["groups"], *map(sum, zip(plain, layer["output-pad"], strict=True))]
    else:
        output = [weights[0], *((size + 2 * pad - span) // max(stride, 1) + 1 for size, span, pad, stride in axes)]
    return int(max(prod(shape[1:]), prod(output)))


def against_attention(call: Mapping[str, Any], gradients: Gradients, environment: Environment) -> str | None:
    """`call` is from `torch_calls.as_passed`."""
    q, k, v, mask = call["query"], call["key"], call["value"], call["attn_mask"]
    if not torch.backends.cuda.cudnn_sdp_enabled():
        return "cuDNN's attention is switched off"
    if any(each.is_nested for each in (q, k, v)):
        return None if os.environ.get("TORCH_CUDNN_SDPA_NESTED_TENSOR_ENABLED") == "1" else "the tensors are nested"
    if any(each.dim() != 4 or not each.numel() for each in (q, k, v)):
        return "the tensors are empty or not 4-D"
    batches_differ = not q.shape[0] == k.shape[0] == v.shape[0]
    if (batches_differ and _release(environment) >= (2, 8)) or k.shape[1] > q.shape[1]:
        return "the batch or the queries' heads are broadcast"
    if any(each.stride(3) != 1 for each in (q, k, v)):
        return "the last axis is not contiguous"
    if reason := _against_mask(mask):
        return reason
    # The options do not take every type and dropout that PyTorch does, so those are put in afterwards.
    options = attention(call, gradients) | {"dtype": None, "dropout": None}
    if mask is not None:  # PyTorch chooses by the mask as it is given, before it copies one of booleans
        options["bias-strides"] = (0,) * (4 - mask.dim()) + tuple(mask.stride())
    problem = syntax_named("attention").describe(options)[0]
    if not problem.well_formed:
        return None  # no kernel runs it, so it is left to be diagnosed
    if not call.get("enable_gqa") and not _heads_fit_ungrouped(q, k, v, _release(environment)):
        return "the numbers of heads differ, and enable_gqa is off"
    as_seen = problem.but(
        dtype=type_of(q),
        dropout=call.get("dropout_p", 0.0),
        # It counts as training whenever a gradient may be asked for, even in evaluation mode.
        stats=any(gradients.of(each) or (torch.is_grad_enabled() and each.requires_grad) for each in (q, k, v)),
        deterministic=torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    return next(iter(frameworks.pytorch_reasons(as_seen, environment)), None)


def _against_mask(mask: Any) -> str | None:
    if mask is None:
        return None
    if hasattr(mask, "variant"):
        return "the mask is causal_lower_right"
    if mask.requires_grad:
        return "the mask needs a gradient"
    return None if mask.dim() in (2, 4) else f"the mask is {mask.dim()}-D, and not 2-D or 4-D"


def _heads_fit_ungrouped(q: Any, k: Any, v: Any, release: tuple[int, ...]) -> bool:
    shared = k.shape[1] == v.shape[1] == 1 and release >= (2, 14)
    return bool(release < (2, 8) or shared or q.shape[1] == k.shape[1] == v.shape[1])
