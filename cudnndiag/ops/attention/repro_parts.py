"""What an attention's programs in C and in Python have in common: the graphs, the inputs and what is compared."""

import math
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from cudnndiag.core.cudnn.status import version_number
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.graph.graph import GraphWithRoles
from cudnndiag.graph.storage import MOST_MASK_BYTES
from cudnndiag.ops.attention import inputs
from cudnndiag.ops.attention.attention import MASKS, SIZES, Attention
from cudnndiag.ops.attention.graphs import graph_of, mask_graph_of

_ASSUMED_VERSION = "9.19.0"
_MOST_PRODUCTS = 4e9  # some seconds on one core
_ROLES = ("q", "k", "v", "do", "bias", "o", "stats", "dq", "dk", "dv")


class Sample(NamedTuple):
    group_step: int
    row_step: int
    suspect_group: int
    suspect_row: int


def _version(attempt: Attempt) -> str:
    return attempt.cudnn_version or _ASSUMED_VERSION


def graphs(attention: Attention, attempt: Attempt) -> Iterator[tuple[str, GraphWithRoles, bool]]:
    """Each with its name in the program, and whether it insists on its engine."""
    version = version_number(_version(attempt))
    graph = graph_of(attention, version)
    if attempt.id is not None:
        graph = graph.pinned(attempt.id, attempt.knobs or attention.knobs)
    # Another version may lack the engine, and can then still show that it gets the attention right.
    yield "attention", graph, attempt.outcome == "refused"
    if takes_mask(attention):
        yield "masking", mask_graph_of(attention, version), False


def numbers(attention: Attention, sample: Sample) -> dict[str, object]:
    return {
        "backward": attention.pass_ == "bwd",
        "well_formed": attention.well_formed,
        "mask": MASKS.index(attention.mask),
        "window": attention.window or 0,
        "scale": attention.effective_scale,
        "dropout": attention.dropout,
        "query_lengths": _in_brief(attention.query_lengths or (attention.length,)),
        "kv_lengths": _in_brief(attention.kv_lengths or (attention.kv_length,)),
        "gain": inputs.query_gain(attention),
        "query_lead": inputs.query_lead(attention),
        "key_lead": inputs.KEY_LEAD,
        "rounding": inputs.rounding(attention),
        "underflow": inputs.underflow(attention),
        "seed": inputs.DROPOUT_SEED,
        "offset": inputs.DROPOUT_OFFSET,
        **{name: getattr(attention, name) for name in SIZES},
        **sample._asdict(),
    }


def _in_brief(lengths: Shape) -> Shape:
    """A program repeats them through the batch."""
    return lengths[:1] if len(set(lengths)) == 1 else lengths


def takes_mask(attention: Attention) -> bool:
    return bool(attention.dropout) and 4 * math.prod(attention.scores) <= MOST_MASK_BYTES


def views(attention: Attention) -> dict[str, Tensor]:
    """By role. A program declares every view, and uses none that its graph lacks."""
    return {
        role: inputs.as_read(attention, "stats" if role == "bias" and not attention.bias else role) for role in _ROLES
    }


def sample_of(attention: Attention, attempt: Attempt) -> Sample:
    """Whole groups first, since the backward pass needs every row of o in a group that is checked."""
    groups = attention.batch * attention.kv_heads
    products = math.prod(attention.scores) * (attention.head_dim + attention.value_dim)
    excess = products * (6 if attention.pass_ == "bwd" else 2) / _MOST_PRODUCTS
    group_step = min(math.ceil(excess), groups)
    check = attempt.check
    item, head, row, _ = check.example.position if check and check.example else (0, 0, 0, 0)
    if not (check and check.damaged_tensors[:1] in (("dk",), ("dv",))):
        head //= max(attention.heads // attention.kv_heads, 1)
    # An odd step meets every place in a tile.
    return Sample(group_step, math.ceil(excess / group_step) | 1, item * attention.kv_heads + head, row)


def notes(attention: Attention, attempt: Attempt, sample: Sample) -> list[str]:
    return ["", *(line for note in _notes(attention, attempt, sample) for line in textwrap.wrap(note, 116))]


def _notes(attention: Attention, attempt: Attempt, sample: Sample) -> Iterator[str]:
    version = _version(attempt)
    source = "the one in the log" if attention.graph else f"the one that NVIDIA's frontend builds for cuDNN {version}"
    yield f"The graph is {source}. This program builds it through the backend API alone."
    if attempt.by == "rules" and attempt.outcome == "refused":
        yield (
            f"A rule refused this, and cuDNN was not asked: {attempt.reason or 'it does not fit'}. This program "
            "applies no such rule, and cuDNN itself checks little, so it may refuse, run or crash here."
        )
    if sample.group_step > 1 or sample.row_step > 1:
        what, steps = ("heads and rows", "group_step and row_step") if sample.row_step > 1 else ("heads", "group_step")
        yield (
            f"To spare the CPU, it compares a sample of the {what}, with the first that was found wrong. The rest need "
            f"only be finite. Set {steps} to 1 to compare all."
        )
    if takes_mask(attention):
        yield (
            "Dropout's mask is cuDNN's own, written by a forward pass with the same seed. How the mask is drawn, and "
            "the share that it keeps, are left unchecked."
        )
    elif attention.dropout:
        yield "Dropout's mask is too large to store, so the values are left unchecked: they need only be finite."
