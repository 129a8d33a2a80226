"""Tensors whose rows do not start where cuDNN's kernels expect them. cuDNN itself checks none of this.

The source is cudnn-frontend 1.35.1: sdpa_support_surface.h and node_interface.h.
"""

from collections.abc import Iterator

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.results.finding import Finding, Fix
from cudnndiag.core.tensor import Tensor
from cudnndiag.core.words import plural
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.rules.candidates import HEAD_MULTIPLE
from cudnndiag.ops.attention.rules.faults import DECLARED_ALIGNMENT

_AXES = ("batch", "head", "sequence")
_EFFECT = (
    "cuDNN does not check this. It gives wrong values on sm90 and sm100, and a misaligned address on sm80 and sm89."
)


def of_tensor(name: str, tensor: Tensor, offset: int = 0) -> Iterator[Finding]:
    """`offset` is the number of bytes from an aligned address to the first element."""
    copy = Fix(
        f"copy {name} to memory of its own",
        cudnn_call=f"copy {name} to a fresh, packed allocation",
        pytorch=f"{name} = {name}.clone(memory_format=torch.contiguous_format)",
    )
    multiple = DECLARED_ALIGNMENT // DTYPES[tensor.dtype].bytes
    axes = zip(_AXES, tensor.shape, tensor.strides, strict=False)
    if odd := [(axis, stride) for axis, size, stride in axes if size > 1 and stride % multiple]:
        axis, stride = odd[-1]
        message = (
            f"{name} has a stride of {stride:,} on its {axis} axis, "
            f"and each stride must be a multiple of {multiple} elements ({DECLARED_ALIGNMENT} bytes)"
        )
        yield Finding("misaligned-strides", message, [_EFFECT], fixes=[copy])
    elif past := offset % DECLARED_ALIGNMENT:
        declared = f"{name} is declared aligned to {DECLARED_ALIGNMENT} bytes"
        message = f"{declared}, but its pointer is {plural(past, 'byte')} past that"
        yield Finding("misaligned-pointer", message, [_EFFECT], fixes=[copy])


def of_strides(attention: Attention) -> Iterator[Finding]:
    if attention.head_dim % HEAD_MULTIPLE or attention.value_dim % HEAD_MULTIPLE:
        return  # the head size is the cause, and no copy would help
    for role, tensor in attention.tensors.items():
        if role not in ("bias", "stats"):
            yield from of_tensor(role, tensor)
