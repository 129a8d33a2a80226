"""The inputs that an attention is verified on, and the rounding that is allowed. docs/verification.md has the reasons.

Every element of k, v and do is 1 or -1, and of q that times a gain, so that every product is exact in every type. The
first column of q and k is the exception: there some queries meet every key with a score near -128.
"""

import math

from cudnndiag.core.tensor import Shape, Tensor
from cudnndiag.ops.attention.attention import Attention

KEY_LEAD = 8.0  # the first column of k, give or take its last digit in bf16
DROPOUT_SEED, DROPOUT_OFFSET = 20240229, 8
SEEDS = {"q": 1, "k": 2, "v": 3, "do": 4, "bias": 5}
_VERY_NEGATIVE = -128
# The most that rounding moves a number, as a share of it. f32 is multiplied as TF32.
_ROUNDING = {"f16": 2.0**-11, "bf16": 2.0**-8, "f32": 2.0**-10}
_OF_A_SCORE = 2.0**-13  # the error of an f32 score near -128, which the exponential turns into a share


def given_numbers(attention: Attention) -> dict[str, Shape]:
    """By role, the contents of the tensors that hold no data. A graph need not have them all."""
    return {
        "query_lengths": attention.query_lengths or (attention.length,) * attention.batch,
        "kv_lengths": attention.kv_lengths or (attention.kv_length,) * attention.batch,
        "seed": (DROPOUT_SEED,),
        "offset": (DROPOUT_OFFSET,),
    }


def as_read(attention: Attention, role: str) -> Tensor:
    """A tensor as a reference indexes it: the bias has a stride of 0 where it is broadcast."""
    tensor = attention.tensor(role)
    if role != "bias":
        return tensor
    axes = zip(tensor.shape, tensor.strides, strict=True)
    return tensor._replace(strides=tuple(stride if size > 1 else 0 for size, stride in axes))


def _power_of_two(wanted: float, lowest: int, highest: int) -> float:
    return float(2.0 ** min(max(round(math.log2(wanted)), lowest), highest))


def _scale(attention: Attention) -> float:
    return abs(attention.effective_scale) or 1.0


def query_gain(attention: Attention) -> float:
    """It gives the scores a deviation near 1: many keys share a query's weight, and each still shows."""
    return _power_of_two(1 / (_scale(attention) * math.sqrt(attention.head_dim)), -8, 4)


def query_lead(attention: Attention) -> float:
    """The first column of the queries whose scores are all very negative. The others have 0 there."""
    size = _power_of_two(-_VERY_NEGATIVE / (KEY_LEAD * _scale(attention)), -8, 10)
    return math.copysign(size, -attention.effective_scale)


def rounding(attention: Attention) -> float:
    return _ROUNDING[attention.dtype] + _OF_A_SCORE


def underflow(attention: Attention) -> float:
    """The most that rounding moves a number that is too small for all of its digits."""
    return 2.0**-24 if attention.dtype == "f16" else 2.0**-100
