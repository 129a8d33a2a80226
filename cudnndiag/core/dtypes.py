"""Element types, and what they can represent."""

from typing import NamedTuple

FIRST_WITH_BF16 = 80  # the architecture


class DType(NamedTuple):
    bytes: int
    cudnn: str
    torch: str
    exact_up_to: int  # every whole number of at most this size is representable
    lowest: float
    highest: float
    smallest: float  # the least positive normal value
    spellings: tuple[str, ...]

    @property
    def integer(self) -> bool:
        return self.smallest == 1


DTYPES = {
    "f16": DType(2, "CUDNN_DATA_HALF", "float16", 2**11, -65504, 65504, 2.0**-14, ("half", "fp16")),
    "bf16": DType(2, "CUDNN_DATA_BFLOAT16", "bfloat16", 2**8, -3.38e38, 3.38e38, 2.0**-126, ("bfloat",)),
    "f32": DType(4, "CUDNN_DATA_FLOAT", "float32", 2**24, -3.4e38, 3.4e38, 2.0**-126, ("float", "fp32", "single")),
    "f64": DType(8, "CUDNN_DATA_DOUBLE", "float64", 2**53, -1.79e308, 1.79e308, 2.0**-1022, ("double", "fp64")),
    "i8": DType(1, "CUDNN_DATA_INT8", "int8", 127, -128, 127, 1, ("s8",)),
    "u8": DType(1, "CUDNN_DATA_UINT8", "uint8", 255, 0, 255, 1, ()),
    "i32": DType(4, "CUDNN_DATA_INT32", "int32", 2**31 - 1, -(2**31), 2**31 - 1, 1, ("int", "s32")),
}

_SPELLINGS = {
    spelling.lower(): name
    for name, dtype in DTYPES.items()
    for spelling in (name, dtype.cudnn, dtype.torch, *dtype.spellings)
}


def dtype_named(spelling: str) -> str | None:
    """Our name for a type as cuDNN, PyTorch, NumPy, TensorFlow or XLA spell it."""
    return _SPELLINGS.get(spelling.strip().lower().rpartition(".")[2].removeprefix("dt_"))


def default_compute(dtype: str) -> str:
    return "i32" if DTYPES[dtype].integer else "f64" if dtype == "f64" else "f32"


def scale_type_for(dtype: str) -> str:
    """The host type in which cuDNN reads alpha and beta."""
    return "f64" if dtype == "f64" else "f32"


def poison_for(dtype: str) -> int:
    """The byte for memory that nobody should read or leave: NaN in every float, and far from any expected integer."""
    return 0x80 if DTYPES[dtype].integer else 0xFF
