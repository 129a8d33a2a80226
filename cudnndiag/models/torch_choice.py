"""Why PyTorch would keep a call from cuDNN.

These are the conditions that only a call shows. Those that a described attention shows are that operation's own.
The sources are PyTorch's Convolution.cpp and sdp_utils.cpp, and the recording in tests/data/pytorch_choices.json.
"""

import os
from collections.abc import Mapping
from math import prod
from typing import Any

import torch

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.dtypes import FIRST_WITH_BF16
from cudnndiag.core.options import INT32_MAX
from cudnndiag.core.results.evidence import Environment
from cudnndiag.models import torch_calls
from cudnndiag.ops.registry import layer_named, syntax_named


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


def against_attention(
    call: Mapping[str, Any], gradients: torch_calls.Gradients, environment: Environment
) -> str | None:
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
    options = torch_calls.attention(call, gradients) | {"dtype": None, "dropout": None}
    if mask is not None:  # PyTorch chooses by the mask as it is given, before it copies one of booleans
        options["bias-strides"] = (0,) * (4 - mask.dim()) + tuple(mask.stride())
    problem = syntax_named("attention").describe(options)[0]
    if not problem.well_formed:
        return None  # no kernel runs it, so it is left to be diagnosed
    if not call.get("enable_gqa") and not _heads_fit_ungrouped(q, k, v, _release(environment)):
        return "the numbers of heads differ, and enable_gqa is off"
    as_seen = problem.but(
        dtype=torch_calls.type_of(q),
        dropout=call.get("dropout_p", 0.0),
        # It counts as training whenever a gradient may be asked for, even in evaluation mode.
        stats=any(gradients.of(each) or (torch.is_grad_enabled() and each.requires_grad) for each in (q, k, v)),
        deterministic=torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    return next(iter(layer_named("attention").kept_by_pytorch(as_seen, environment)), None)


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
