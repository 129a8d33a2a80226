"""A self-contained C program that gives cuDNN the same graph and inputs, and checks its own result."""

import math
import textwrap
from collections.abc import Iterator
from string import Template
from typing import NamedTuple

from cudnndiag.core.cudnn.status import version_number
from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.graph import c_source
from cudnndiag.graph.c_source import literal
from cudnndiag.ops.attention import inputs
from cudnndiag.ops.attention.attention import MASKS, SIZES, Attention
from cudnndiag.ops.attention.graphs import MOST_MASK_BYTES, graph_of, mask_graph_of

_ASSUMED_VERSION = "9.19.0"
_MOST_PRODUCTS = 4e9  # some seconds on one core
_ROLES = ("q", "k", "v", "do", "bias", "o", "stats", "dq", "dk", "dv")


class _Sample(NamedTuple):
    group_step: int
    row_step: int
    suspect_group: int
    suspect_row: int


def program(attention: Attention, attempt: Attempt, about: list[str]) -> str:
    version = attempt.cudnn_version or _ASSUMED_VERSION
    graph = graph_of(attention, version_number(version))
    if attempt.id is not None:
        graph = graph.pinned(attempt.id, attempt.knobs or attention.knobs)
    # Another version may lack the engine, and can then still show that it gets the attention right.
    graphs = [c_source.graph_definition("attention", graph, insists=attempt.outcome == "refused")]
    if _takes_mask(attention):
        graphs.append(c_source.graph_definition("masking", mask_graph_of(attention, version_number(version))))
    sample = _sample(attention, attempt)
    notes = [line for note in _notes(attention, attempt, version, sample) for line in textwrap.wrap(note, 116)]
    numbers = {
        "backward": attention.pass_ == "bwd",
        "well_formed": attention.well_formed,
        "mask": MASKS.index(attention.mask),
        "window": attention.window or 0,
        "scale": attention.effective_scale,
        "dropout": attention.dropout,
        "query_lengths": attention.query_lengths or attention.length,
        "kv_lengths": attention.kv_lengths or attention.kv_length,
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
    return Template((data_of("attention") / "repro.c.in").read_text(encoding="utf-8")).substitute(
        {name: literal(number) for name, number in numbers.items()},
        about=c_source.comment([*about, "", *notes]),
        harness=c_source.harness(),
        graph_api=c_source.graph_api(),
        graphs="\n\n".join(graphs),
        mask_graph="&masking" if _takes_mask(attention) else "NULL",
        views="\n".join(_view(attention, role) for role in _ROLES),
    )


def _takes_mask(attention: Attention) -> bool:
    return bool(attention.dropout) and 4 * math.prod(attention.scores) <= MOST_MASK_BYTES


def _view(attention: Attention, role: str) -> str:
    # The program declares every view, and uses none that the graph lacks.
    shape, strides, _ = inputs.as_read(attention, "stats" if role == "bias" and not attention.bias else role)
    fields = f'"{role}", {{{literal(shape)}}}, {{{literal(strides)}}}, {inputs.SEEDS.get(role, 0)}, NULL'
    return f"static View {'dout' if role == 'do' else role} = {{{fields}}};"


def _sample(attention: Attention, attempt: Attempt) -> _Sample:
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
    return _Sample(group_step, math.ceil(excess / group_step) | 1, item * attention.kv_heads + head, row)


def _notes(attention: Attention, attempt: Attempt, version: str, sample: _Sample) -> Iterator[str]:
    source = "the one in the log" if attention.graph else f"the one that NVIDIA's frontend builds for cuDNN {version}"
    yield f"The graph is {source}. This program builds it through the backend API alone."
    if attempt.by == "rules" and attempt.outcome == "refused":
        yield (
            f"A rule refused this, and cuDNN was not asked: {attempt.reason or 'it does not fit'}. This program "
            "applies no such rule, and cuDNN itself checks little, so it may refuse, run or crash here."
        )
    if sample.group_step > 1 or sample.row_step > 1:
        yield (
            "To spare the CPU, it compares a sample of the heads and rows, with the first that was found wrong. The "
            "rest need only be finite. Set group_step and row_step to 1 to compare all."
        )
    if _takes_mask(attention):
        yield (
            "Dropout's mask is cuDNN's own, written by a forward pass with the same seed. How the mask is drawn, and "
            "the share that it keeps, are left unchecked."
        )
    elif attention.dropout:
        yield "Dropout's mask is too large to store, so the values are left unchecked: they need only be finite."
