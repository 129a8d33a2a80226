"""From the numbers that a text gives to an attention, or to a sketch where flags cannot describe it."""

from typing import Any

from cudnndiag.core.tensor import Shape
from cudnndiag.logs.observed import Described
from cudnndiag.ops.attention.attention import TYPES, Attention, Sketch
from cudnndiag.ops.attention.recognise import MOST_LENGTHS, plain_scale


def shape_of(value: Any) -> Shape:
    """Raises ValueError or TypeError unless it is four sizes or strides."""
    shape = tuple(map(int, value))
    if len(shape) != 4 or not all(0 <= size < 2**63 for size in shape):
        raise ValueError(value)
    return shape


def assembled(sketch: Sketch, *, plain: bool, padded: bool, scale: float | None, **settings: Any) -> Described:
    """`plain` says that the text shows no option beyond the `settings`, which are fields of `Attention`."""
    q, k, v = sketch.q, sketch.k, sketch.v
    if not (plain and q and k and v and sketch.pass_ and sketch.dtype and sketch.dtype in TYPES):
        return Described(sketch)
    window = settings.get("window")
    if not (
        min(q + k + v + (settings.get("bias") or ())) > 0
        and (q[0], q[3], k[:3]) == (k[0], k[3], v[:3])
        and (scale is None or 1e-30 < scale < 1e30)
        and (window is None or 0 < window < 2**31)
        and 0 <= settings["dropout"] < 1
        and not (padded and q[0] > MOST_LENGTHS)
    ):
        return Described(sketch)
    if padded:
        settings |= {"query_lengths": (q[2],) * q[0], "kv_lengths": (k[2],) * q[0]}
    attention = Attention(q, k, v, sketch.pass_, sketch.dtype, scale=scale and plain_scale(scale, q[3]), **settings)
    return Described(attention, ("scale",) if scale is None else ())
