"""The arguments of the kernels, as kernels.cu lays them out."""

import ctypes
from ctypes import c_double, c_int64, c_uint64
from pathlib import Path

SOURCE = Path(__file__).with_name("kernels.cu")
SLAB = 32
INPUTS = ("q", "k", "v", "do", "bias")


class TensorArgument(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        *((name, c_int64 * 4) for name in ("size", "stride")),
        *((name, c_int64) for name in ("span", "type", "bytes")),
        *((name, c_uint64) for name in ("seed", "bits", "lead")),
    )


class AttentionArgument(ctypes.Structure):
    _fields_ = (
        *((name, TensorArgument) for name in (*INPUTS, "o", "stats")),
        *((name, c_uint64) for name in ("query_lengths", "kv_lengths", "kept", "log_sums", "row_sums")),
        *((name, c_int64) for name in ("mask", "window")),
        *((name, c_double) for name in ("scale", "gain", "query_lead", "growth", "rounding", "underflow")),
    )


class Tally(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("elements", "nonzero", "wrong", "unwritten", "nan", "got_nonzero", "checksum")),
        *((name, c_double) for name in ("peak", "max_error", "most_allowed", "most_used")),
        ("first", c_int64),
        *((name, c_int64 * 4) for name in ("low", "high", "position")),
        *((name, c_double) for name in ("got", "expected")),
    )

    @property
    def bad(self) -> int:
        return int(self.wrong + self.unwritten + self.nan)


class Sweep(ctypes.Structure):
    _fields_ = (
        ("result", TensorArgument),
        ("tally", c_uint64),
        *((name, c_int64) for name in ("which", "first", "count", "write", "only")),
    )
