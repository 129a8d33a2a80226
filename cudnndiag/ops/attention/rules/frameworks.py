"""What PyTorch, JAX and newer frontends keep from cuDNN by checks of their own. cuDNN may run it all the same."""

from collections.abc import Iterator
from typing import NamedTuple

from cudnndiag.core.cudnn.status import version_number, version_tuple
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.words import commas
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.rules.candidates import HEAD_MULTIPLE

NEWEST = "2.16"  # taken where the version is not known
_MOST_OF_AN_AXIS = 65_535
_DROPOUT_STEPS = 16

_NEWEST_GPUS = {(2, 8): 121, (2, 7): 120, (): 90}  # by the first PyTorch that allows each
_JAX = "It raises an error. Source: jax/_src/cudnn/fused_attention_stablehlo.py, in 0.10.2."
_FRONTEND = "It raises an error from version 1.19 on. Source: its sdpa_support_surface.h, in 1.35.1."
_HOPPER = 90


class _Setup(NamedTuple):
    pytorch: tuple[int, ...]
    cudnn: int
    sm: int


def version_in(environment: Environment) -> str:
    return ".".join(map(str, version_tuple(environment.frameworks.get("PyTorch", ""))[:2])) or NEWEST


def pytorch_reasons(attention: Attention, environment: Environment) -> list[str]:
    """Empty if PyTorch may use cuDNN. Where the GPU or cuDNN is not known, it is taken to be one that is given most."""
    cudnn = version_number(environment.cudnn_version) if environment.cudnn_version else 10**6
    setup = _Setup(version_tuple(version_in(environment)), cudnn, environment.sm or 90)
    return [*_machine(setup), *_settings(attention, setup), *_heads(attention, setup), *_lengths(attention, setup)]


def _machine(setup: _Setup) -> Iterator[str]:
    newest_gpu = next(sm for since, sm in _NEWEST_GPUS.items() if setup.pytorch >= since)
    if not 80 <= setup.sm <= newest_gpu:
        yield f"the GPU is sm{setup.sm}, outside sm80 to sm{newest_gpu}"
    if setup.pytorch >= (2, 16) and setup.sm == 107 and setup.cudnn < 92500:
        yield "sm107 needs cuDNN 9.25"


def _settings(attention: Attention, setup: _Setup) -> Iterator[str]:
    if attention.dtype not in ("f16", "bf16"):
        yield f"the type is {attention.dtype}, and not f16 or bf16"
    if attention.deterministic:
        yield "deterministic algorithms are asked for"
    if setup.pytorch >= (2, 12) and attention.dropout * _DROPOUT_STEPS % 1:
        yield f"the dropout, {attention.dropout:g}, is no multiple of 1/{_DROPOUT_STEPS}"
    if setup.pytorch >= (2, 9) and attention.dropout and 91100 < setup.cudnn < 91400:
        yield "dropout is avoided with cuDNN 9.11.1 to 9.13"
    if attention.bias and (stride := attention.tensor("bias").strides[3]) != 1:
        yield f"the mask's last axis has a stride of {stride}, not 1"
    if setup.pytorch >= (2, 13) and max(attention.batch, attention.heads) > _MOST_OF_AN_AXIS:
        yield f"the batch or the number of heads is over {_MOST_OF_AN_AXIS:,}"


def _takes_any_wide_head(setup: _Setup) -> bool:
    """Whether the forward pass may have any head sizes up to 256."""
    if setup.pytorch >= (2, 14):
        return (setup.sm == 90 or setup.sm // 10 == 10) and setup.cudnn > (92500 if setup.sm == 107 else 92200)
    return setup.sm == 90 and (setup.pytorch == (2, 8) or (setup.pytorch >= (2, 9) and setup.cudnn >= 91000))


def _heads(attention: Attention, setup: _Setup) -> Iterator[str]:
    sizes = (attention.head_dim, attention.value_dim)
    if odd := next((size for size in sizes if size % HEAD_MULTIPLE), None):
        yield f"the head size, {odd}, is no multiple of {HEAD_MULTIPLE}"
    if _takes_any_wide_head(setup):
        if max(sizes) > 256:
            yield f"the head size, {max(sizes)}, is over 256"
        elif (
            setup.pytorch >= (2, 14) and attention.trains and max(sizes) > 128 and sizes not in ((192, 128), (256, 256))
        ):
            yield "training takes head sizes over 128 only as 192 with values of 128, or as 256 with values of 256"
    elif max(sizes) > 128:
        takes_192 = setup.pytorch >= (2, 11) and (setup.sm == 90 or setup.sm // 10 == 10) and setup.cudnn >= 91100
        if not (takes_192 and sizes == (192, 128)):
            yield f"the head size, {max(sizes)}, is over 128"


def _lengths(attention: Attention, setup: _Setup) -> Iterator[str]:
    if setup.pytorch >= (2, 6) and attention.kv_length == 1:
        yield "there is only one key"
    if setup.pytorch >= (2, 6) and attention.length == 1:
        faulty_decoding = setup.sm // 10 in (10, 11) and 91900 <= setup.cudnn <= 92500 and setup.cudnn != 92401
        if setup.pytorch < (2, 9):
            yield "there is only one query"
        elif attention.dropout:
            yield "there is only one query, with dropout"
        elif setup.pytorch >= (2, 14) and faulty_decoding:
            yield f"decoding, with one query, is avoided on sm{setup.sm} with cuDNN 9.19 to 9.25.0"
    half_a_block = attention.trains and attention.mask == "none" and attention.kv_length % 128 == 64
    if setup.pytorch >= (2, 15) and half_a_block and setup.sm == 90 and setup.cudnn < 92600:
        yield f"training on {attention.kv_length:,} keys without a causal mask is avoided on sm90 before cuDNN 9.26"


def limits(attention: Attention, environment: Environment) -> list[Finding]:
    version = version_number(environment.cudnn_version) if environment.cudnn_version else None
    of_pytorch = f"This holds for PyTorch {version_in(environment)}, which uses another kernel if it may."
    found = (
        ("PyTorch", of_pytorch, pytorch_reasons(attention, environment)),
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
