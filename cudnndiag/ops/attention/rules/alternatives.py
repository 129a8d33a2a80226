"""Changes that may make an attention faster. Each is timed and verified before it is offered."""

from dataclasses import replace

from cudnndiag.core.results.finding import Alternative
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.attention.rules import candidates

_TILE = 64  # the engines work on whole tiles of a head


def alternatives(attention: Attention) -> list[Alternative]:
    layout = candidates.with_other_layout(attention)
    found = [Alternative("slow-layout", f"the attention is slow as {attention.layout}", layout, copies=True)]
    for multiple in (candidates.HEAD_MULTIPLE, _TILE):
        if attention.head_dim % multiple or attention.value_dim % multiple:
            cause = f"the attention is slow with a head size of {attention.head_dim}"
            found.append(
                Alternative("slow-size", cause, candidates.with_padded_heads(attention, multiple), copies=True)
            )
            break
    if attention.deterministic and attention.pass_ == "bwd":
        usual = replace(
            candidates.with_other_backward(attention),
            summary="do without determinism, so that the rounding may vary from run to run",
            changes_layer=True,
        )
        found.append(Alternative("slow-deterministic", "determinism makes the attention slow", usual))
    return found
