"""XLA's HLO, in which an attention is a custom call to `__cudnn$fmha...`."""

import re

from cudnndiag.core.tensor import Shape
from cudnndiag.logs.observed import Described, Observed
from cudnndiag.logs.pastes.common import pattern
from cudnndiag.logs.reader import Span
from cudnndiag.ops.attention.attention import Sketch
from cudnndiag.ops.attention.pastes.assemble import assembled, shape_of

_CALL = pattern(r'custom_call_target ?= ?\\?"__cudnn\$fmha(\w{1,60})')
_ARRAY = re.compile(r"\b(\w{2,12})\[([\d,]{0,100})\]")
_OPERANDS = re.compile(r"operand_layout_constraints=\{((?:\w{2,12}\[[\d,]{0,100}\]\{[\d,]{0,20}\},?){3,20})")
_RESULTS = re.compile(r"=\(([^()]{1,600})\)custom-call\(")
_REACH = 6000
_MASKS = {"NO_MASK": "none", "PADDING": "none", "CAUSAL": "causal", "PADDING_CAUSAL": "causal"}


def read(text: str, observed: Observed) -> list[Span]:
    for match in _CALL.finditer(text):
        if described := _described_at(text, match):
            observed.entry(described)
    return []


def quoted_at(text: str, position: int) -> Described | None:
    """The call that a message quotes, on its own line."""
    start = max(text.rfind("\n", 0, position), position - _REACH, 0)
    match = _CALL.search(text, start, position + len(text[position : position + _REACH].partition("\n")[0]))
    return _described_at(text, match) if match else None


def _described_at(text: str, match: re.Match[str]) -> Described | None:
    # A wrap may have broken the line anywhere, and a log may have escaped its quotes.
    before, after = (
        re.sub(r"[\s\\]+", "", part)
        for part in (text[max(0, match.start() - 2000) : match.start()], text[match.end() : match.end() + _REACH])
    )
    try:
        return _described(match[1], before, after.partition("custom_call_target")[0])
    except (ValueError, LookupError):
        return None


def _setting(config: str, name: str, default: str = "0") -> str:
    match = re.search(rf'"{name}":"?([\w.+-]{{1,40}})', config)
    return match[1] if match else default


def _described(name: str, before: str, config: str) -> Described | None:
    constraints = _OPERANDS.search(config)
    operands = _ARRAY.findall(constraints[1] if constraints else before.rpartition("custom-call(")[2])
    backward, has_bias = "Backward" in name, "Bias" in name
    product = "bmm2_grad_gemm2" if backward else "bmm1"  # whose left side is stored as q is
    axes = re.search(
        rf'"{product}_dot_dimension_numbers":\{{[^}}]{{0,300}}?"lhs_batch_dimensions":\["0","(\d)"', config
    )
    if axes is None:
        return None
    layout = "bshd" if axes[1] == "2" else "bhsd"
    q, k, v = (_logical(operands[index][1], layout) for index in range(3))
    mask, results = _setting(config, "mask_type"), _RESULTS.findall(before)
    padded = mask.startswith("PADDING")
    written = _ARRAY.findall(results[-1]) if results else []
    usual_operands = 6 if backward else 3
    if has_bias:
        usual_operands += 1
    if padded:
        usual_operands += 2  # the lengths
    has_bias_gradient = backward and sum(sizes.count(",") == 3 for _, sizes in written) > 3
    plain = mask in _MASKS and len(operands) == usual_operands and not has_bias_gradient
    return assembled(
        Sketch(q, k, v, "bwd" if backward else "fwd", operands[0][0]),
        plain=plain,
        padded=padded,
        scale=float(_setting(config, "fmha_scale")) or None,
        layout=layout,
        mask=_MASKS.get(mask),
        window=int(_setting(config, "sliding_window_length")) or None,
        bias=shape_of(operands[5 if backward else 3][1].split(",")) if has_bias and plain else None,
        dropout=round(float(_setting(config, "dropout_rate")), 6),
        deterministic=backward and _setting(config, "force_deterministic") == "true",
        stats=not backward and any(dtype == "f32" for dtype, _ in written[1:]),
    )


def _logical(sizes: str, layout: str) -> Shape:
    batch, second, third, size = shape_of(sizes.split(","))
    return (batch, third, second, size) if layout == "bshd" else (batch, second, third, size)
