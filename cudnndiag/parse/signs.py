"""Quick tests of whether a text is worth reading closely."""

_SIGNS = (
    "cudnn", "cuda", "engine", "dnn library", "dima", "convolution", "convdims", "weight", "torch.nn", "cublas",
    "algorithm", "descriptor", "out of memory", "oom when", "dnn impl",
)  # fmt: skip


def has_sign(text: str) -> bool:
    """Whether a text might hold anything that a reader knows. Most of a program's output does not."""
    lowered = text.lower()
    return any(sign in lowered for sign in _SIGNS)
