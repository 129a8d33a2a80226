"""What PyTorch and JAX keep from cuDNN by checks of their own. cuDNN may run such an attention all the same."""

from collections.abc import Iterator

from cudnndiag.core.evidence import Environment
from cudnndiag.core.finding import Finding
from cudnndiag.core.status import version_number
from cudnndiag.core.words import commas
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.rules.changes import HEAD_MULTIPLE

_PYTORCH = "It uses another kernel if it may. Source: the messages of its sdp_utils.cpp, in 2.11 and 2.14."
_JAX = "It raises an error. Source: jax/_src/cudnn/fused_attention_stablehlo.py, in 0.10.2."
_HOPPER = 90


def limits(attention: Attention, environment: Environment) -> list[Finding]:
    version = version_number(environment.cudnn_version) if environment.cudnn_version else None
    found = (
        ("PyTorch", _PYTORCH, list(_pytorch(attention, version, environment.sm))),
        ("JAX", _JAX, list(_jax(attention, version, environment.sm))),
    )
    return [
        Finding("framework-limit", f"{who} would not send this to cuDNN: {'; '.join(reasons)}", [source], "note")
        for who, source, reasons in found
        if reasons
    ]


def _of_both(attention: Attention, largest_head: int | None) -> Iterator[str]:
    if attention.dtype == "f32":
        yield "the tensors are f32"
    if attention.head_dim % HEAD_MULTIPLE:
        yield f"the head size, {attention.head_dim}, is no multiple of {HEAD_MULTIPLE}"
    if largest_head and attention.head_dim > largest_head:
        yield f"the head size, {attention.head_dim}, is over {largest_head}"


def _pytorch(attention: Attention, version: int | None, sm: int | None) -> Iterator[str]:
    yield from _of_both(attention, 256 if sm == _HOPPER else None)
    if sm and not 80 <= sm <= 121:
        yield f"the GPU is sm{sm}, outside sm80 to sm121"
    if attention.kv_length == 1:
        yield "there is only one key"
    if attention.length == 1 and attention.dropout:
        yield "there is only one query, with dropout (in 2.14)"
    if attention.deterministic:
        yield "it takes cuDNN's attention not to be deterministic"
    if attention.bias and attention.bias[3] > 1 and (stride := attention.tensor("bias").strides[3]) != 1:
        yield f"the mask's last axis has a stride of {stride}, not 1"
    shunned = version and 91900 <= version <= 92500 and version != 92401
    if attention.length == 1 and shunned and sm and sm // 10 in (10, 11):
        yield f"2.14 turns decoding off on sm{sm} for cuDNN 9.19 to 9.25.0"


def _jax(attention: Attention, version: int | None, sm: int | None) -> Iterator[str]:
    before_hopper = sm is not None and sm < _HOPPER
    yield from _of_both(attention, 128 if before_hopper else 256)
    lengths = attention.scores[2:]
    if attention.bias and attention.bias[2:] != lengths:
        yield f"the bias ends in {commas(attention.bias[2:])}, and not in the lengths, {commas(lengths)}"
    trains = attention.pass_ == "bwd" or attention.stats
    if attention.bias and trains and any(length % 2 for length in lengths):
        yield f"training with a bias needs even lengths, and these are {lengths[0]:,} and {lengths[1]:,}"
    if attention.head_dim != attention.value_dim and (before_hopper or (version and version < 91000)):
        yield f"head sizes that differ, {attention.head_dim} and {attention.value_dim}, need Hopper and cuDNN 9.10"
    if sm == 103 and version and version < 91100:
        yield "sm103 needs cuDNN 9.11"
