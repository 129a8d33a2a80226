"""Quick tests of whether a text is worth reading closely. Most of a program's output is not."""

_OF_CUDNN = (
    "cudnn", "cuda", "engine", "dnn library", "dima", "convolution", "convdims", "weight", "torch.nn", "cublas",
    "algorithm", "descriptor", "out of memory", "oom when", "dnn impl", "difference at", "assertion", "__global__",
    "mha_graph", "frontend json", '"context"', "rnn: ", "rnnforward", "rnnbackward", "dnn pool",
    "no available kernel", "attention", "fused_attn", "head dim", "hidden_dim", "sequence length", "seq length",
)  # fmt: skip
# Every pattern of `pastes/alarms.py` holds one of these.
_OF_FAILURE = (
    "traceback", "error", "exception", "fail", "fatal", "kill", "abort", "segmentation", "segfault", "dumped",
    "terminat", "illegal instruction", "sigsegv", "sigabrt", "sigbus", "sigill", "sigfpe", "sigterm", "exit",
    "cancelled", "panic", "critical", ": e ", ": f ", ".cc:", ".cpp:", "[e:", "e! ", "w! ", "i! ",
)  # fmt: skip


def has_cudnn_sign(text: str) -> bool:
    """Whether a text might hold anything that a reader of some format knows."""
    return _holds(text, _OF_CUDNN)


def has_sign(text: str) -> bool:
    """Whether a text might hold that, or a failure of any other kind."""
    return _holds(text, _OF_CUDNN + _OF_FAILURE)


def _holds(text: str, signs: tuple[str, ...]) -> bool:
    lowered = text.lower()
    return any(sign in lowered for sign in signs)
