"""The arguments of the kernels, as kernels.cu lays them out."""

import ctypes
from ctypes import c_double, c_int64, c_uint64
from pathlib import Path

from cudnndiag.worker.launches import Strays

SOURCE = Path(__file__).with_name("kernels.cu")
TILE = 8


class TensorArgument(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        *((name, c_int64 * 5) for name in ("size", "stride")),
        *((name, c_int64) for name in ("span", "type", "bytes")),
        *((name, c_uint64) for name in ("seed", "density")),
    )


class ConvArgument(ctypes.Structure):
    _fields_ = (
        *((name, TensorArgument) for name in ("x", "w", "y", "result", "bias")),
        *((name, c_int64) for name in ("pass_", "groups")),
        *((name, c_int64 * 3) for name in ("pad", "stride", "dilation")),
        *((name, c_int64) for name in ("flip", "relu", "poison")),
        *((name, c_double) for name in ("alpha", "beta", "lowest", "highest", "smallest")),
    )


class Tally(ctypes.Structure):
    _fields_ = (
        ("nonzero", c_uint64),
        ("peak", c_double),
        *((name, c_uint64) for name in ("wrong", "fractional", "unwritten", "nan", "got_nonzero")),
        ("max_error", c_double),
        ("checksum", c_uint64),
        ("first", c_int64),
        *((name, c_int64 * 5) for name in ("low", "high")),
        *((name, c_double) for name in ("got", "expected")),
        ("strays", Strays),
    )


class Chunk(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("sums", "tally")),
        *((name, c_int64) for name in ("first", "count", "tile", "lanes", "slices", "survey", "only")),
        ("tolerance", c_double),
    )
