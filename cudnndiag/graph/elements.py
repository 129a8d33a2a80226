"""The element types of a graph's tensors: those of `core/dtypes.py`, and those that only graphs have."""

from cudnndiag.core.dtypes import DTYPES

# Our name, with cuDNN's and the size in bits. A type that is not here keeps cuDNN's name.
ELEMENTS = {name: (dtype.cudnn, 8 * dtype.bytes) for name, dtype in DTYPES.items()} | {
    "i64": ("CUDNN_DATA_INT64", 64),
    "u32": ("CUDNN_DATA_UINT32", 32),
    "bool": ("CUDNN_DATA_BOOLEAN", 8),
    "e4m3": ("CUDNN_DATA_FP8_E4M3", 8),
    "e5m2": ("CUDNN_DATA_FP8_E5M2", 8),
    "e8m0": ("CUDNN_DATA_FP8_E8M0", 8),
    "e2m1": ("CUDNN_DATA_FP4_E2M1", 4),
    "i4": ("CUDNN_DATA_INT4", 4),
    "u4": ("CUDNN_DATA_UINT4", 4),
}
_NAMES = {cudnn: name for name, (cudnn, _) in ELEMENTS.items()}
_WIDEST = 128


def element_named(cudnn_name: str) -> str:
    return _NAMES.get(cudnn_name, cudnn_name)


def cudnn_name_of(dtype: str) -> str:
    return ELEMENTS[dtype][0] if dtype in ELEMENTS else dtype


def bits_of(dtype: str) -> int:
    return ELEMENTS[dtype][1] if dtype in ELEMENTS else _WIDEST
