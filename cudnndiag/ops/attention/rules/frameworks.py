"""What frameworks keep from cuDNN by checks of their own. cuDNN may run such an attention all the same."""

from collections.abc import Iterator

from cudnndiag.core.cudnn.status import version_number
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.words import commas
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.rules import pytorch
from cudnndiag.ops.attention.rules.candidates import HEAD_MULTIPLE

_JAX = "It raises an error. Source: jax/_src/cudnn/fused_attention_stablehlo.py, in 0.10.2."
_FRONTEND = "It raises an error from version 1.19 on. Source: its sdpa_support_surface.h, in 1.35.1."
_HOPPER = 90


def limits(attention: Attention, environment: Environment) -> list[Finding]:
    version = version_number(environment.cudnn_version) if environment.cudnn_version else None
    of_pytorch = f"This holds for PyTorch {pytorch.version_in(environment)}, which uses another kernel if it may."
    found = (
        ("PyTorch", of_pytorch, pytorch.reasons(attention, environment)),
        ("JAX", _JAX, list(_jax(attention, version, environment.sm))),
        ("NVIDIA's frontend", _FRONTEND, list(_newer_frontends(attention, version))),
    )
    return [
        Finding("framework-limit", f"{who} would not send this to cuDNN: {'; '.join(reasons)}", [source], "note")
        for who, source, reasons in found
        if reasons
    ]


def _newer_frontends(attention: Attention, version: int | None) -> Iterator[str]:
    """This is no refusal of ours, since such attentions were measured to be right through frontend 1.18."""
    if version == 91400 and attention.window and attention.mask == "none" and attention.kv_length > 1024:
        yield "cuDNN 9.14.0 has a fault with a window without a causal mask, over more than 1,024 keys"


def _jax(attention: Attention, version: int | None, sm: int | None) -> Iterator[str]:
    before_hopper = sm is not None and sm < _HOPPER
    largest_head = 128 if before_hopper else 256
    if attention.dtype == "f32":
        yield "the tensors are f32"
    if attention.head_dim % HEAD_MULTIPLE:
        yield f"the head size, {attention.head_dim}, is no multiple of {HEAD_MULTIPLE}"
    if attention.head_dim > largest_head:
        yield f"the head size, {attention.head_dim}, is over {largest_head}"
    lengths = attention.scores[2:]
    if attention.bias and attention.bias[2:] != lengths:
        yield f"the bias ends in {commas(attention.bias[2:])}, and not in the lengths, {commas(lengths)}"
    if attention.bias and attention.trains and any(length % 2 for length in lengths):
        yield f"training with a bias needs even lengths, and these are {lengths[0]:,} and {lengths[1]:,}"
    if attention.head_dim != attention.value_dim and (before_hopper or (version and version < 91000)):
        yield f"head sizes that differ, {attention.head_dim} and {attention.value_dim}, need Hopper and cuDNN 9.10"
    if sm == 103 and version and version < 91100:
        yield "sm103 needs cuDNN 9.11"
