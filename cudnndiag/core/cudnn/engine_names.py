"""cuDNN's names for legacy algorithms and engine knobs. A name's position is its number."""

ALGORITHMS = {
    "fwd": (
        "IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM", "DIRECT", "FFT", "FFT_TILING", "WINOGRAD",
        "WINOGRAD_NONFUSED",
    ),
    "dgrad": ("0", "1", "FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED"),
    "wgrad": ("0", "1", "FFT", "3", "WINOGRAD", "WINOGRAD_NONFUSED", "FFT_TILING"),
}  # fmt: skip
KNOB_PREFIX = "CUDNN_KNOB_TYPE_"
KNOBS = (
    "SPLIT_K", "SWIZZLE", "TILE_SIZE", "USE_TEX", "EDGE", "KBLOCK", "LDGA", "LDGB", "CHUNK_K", "SPLIT_H", "WINO_TILE",
    "MULTIPLY", "SPLIT_K_BUF", "TILEK", "STAGES", "REDUCTION_MODE", "CTA_SPLIT_K_MODE", "SPLIT_K_SLC", "IDX_MODE",
    "SLICED", "SPLIT_RS", "SINGLEBUFFER", "LDGC", "SPECFILT", "KERNEL_CFG", "WORKSPACE", "TILE_CGA", "TILE_CGA_M",
    "TILE_CGA_N", "BLOCK_SIZE", "OCCUPANCY", "ARRAY_SIZE_PER_THREAD", "NUM_C_PER_BLOCK", "SPLIT_COLS", "TILE_ROWS",
    "TILE_COLS", "LOAD_SIZE", "CTA_COUNT", "STREAM_K", "SPLIT_P_SLC", "TILE_M", "TILE_N", "WARP_SPEC_CFG", "SWAP_AB",
)  # fmt: skip


def algorithm_name(pass_: str, number: int) -> str:
    names = ALGORITHMS[pass_]
    return names[number] if 0 <= number < len(names) else str(number)


def knob_name(number: int) -> str:
    """Knobs that are newer than this table keep cudnn-frontend's spelling, k<number>."""
    return KNOBS[number] if 0 <= number < len(KNOBS) else f"k{number}"


def knob_number(name: str) -> int | None:
    name = name.upper().removeprefix(KNOB_PREFIX)
    if name in KNOBS:
        return KNOBS.index(name)
    digits = name.removeprefix("K")
    return int(digits) if digits.isdecimal() and len(digits) < 5 else None
