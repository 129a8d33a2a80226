"""The arguments of the kernels, as `common.cuh` lays them out and describes them."""

import ctypes
from ctypes import c_double, c_int64, c_uint64
from enum import IntEnum
from typing import Any

from cudnndiag.core.dtypes import ALL_DTYPES
from cudnndiag.core.tensor import Tensor

AXES = 5
ITEM = 32
LAST = 2**63 - 1  # what a search for the first of something starts from


def fields(c_type: Any, *names: str) -> list[tuple[str, Any]]:
    return [(name, c_type) for name in names]


class StrayPlace(IntEnum):
    """Where no byte should change."""

    BEFORE_RESULT = 0
    AFTER_RESULT = 1
    BEFORE_WORKSPACE = 2
    AFTER_WORKSPACE = 3
    INPUT = 4
    GAPS = 5


class Action(IntEnum):
    JUDGE = 0
    SURVEY = 1
    STORE = 2


class TensorArgument(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        *fields(c_int64 * AXES, "size", "stride"),
        *fields(c_int64, "span", "bytes", "exponent_bits", "is_signed"),
        *fields(c_double, "lowest", "highest"),
        *fields(c_uint64, "poison", "seed"),
    )

    @classmethod
    def of(cls, tensor: Tensor, address: int, poison: int, seed: int = 0) -> "TensorArgument":
        dtype, missing = ALL_DTYPES[tensor.dtype], AXES - len(tensor.shape)
        return cls(
            data=address,
            size=tensor.shape + (1,) * missing,
            stride=tensor.strides + (0,) * missing,
            span=tensor.span,
            bytes=dtype.bytes,
            exponent_bits=dtype.exponent_bits,
            is_signed=dtype.signed,
            lowest=dtype.lowest,
            highest=dtype.highest,
            poison=int.from_bytes(bytes([poison] * dtype.bytes), "little"),
            seed=seed,
        )


class Tally(ctypes.Structure):
    _fields_ = (
        *fields(c_uint64, "nonzero", "wrong", "elements", "fractional", "unwritten", "nan", "got_nonzero", "checksum"),
        *fields(c_double, "peak", "max_error", "widest_bound", "most_used"),
        ("first", c_int64),
        *fields(c_int64 * AXES, "low", "high", "position"),
        *fields(c_double, "got", "expected"),
    )

    @property
    def bad(self) -> int:
        return int(self.wrong + self.unwritten + self.nan)


class Comparison(ctypes.Structure):
    _fields_ = (
        ("result", TensorArgument),
        ("tally", c_uint64),
        *fields(c_int64, "action", "first", "count", "example"),
        *fields(c_double, "negligible", "step"),
    )


class Strays(ctypes.Structure):
    _fields_ = fields(c_int64 * len(StrayPlace), "count", "first")


class Scan(ctypes.Structure):
    _fields_ = (*fields(c_uint64, "strays", "data"), *fields(c_int64, "first", "count", "poison", "place"))
