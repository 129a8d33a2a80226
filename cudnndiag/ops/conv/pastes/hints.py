"""Which pass of a convolution a text is about."""

import re

from cudnndiag.logs.reader import Mention

_REACH = 600
_PASS_HINTS = {
    "dgrad": r"[Bb]ackward[ -]?[Dd]ata|backprop-to-data|BackwardInput|BackpropInput|conv_transpose\dd|∇conv_data",
    "wgrad": r"[Bb]ackward[ -]?[Ff]ilter|backprop-to-filter|BackpropFilter|∇conv_filter",
    "fwd": r"Convolution(?:BiasActivation)?Forward|ConvolutionLayer<\w*>::Forward|in function 'convolve|F\.conv\dd\("
    r"|operator < (?:depthwise_)?conv\dd >|_conv_forward|/Conv[23]D\b|running Conv node|any forward convolution",
}


def pass_near(text: str) -> str | None:
    """The pass that a text names, if it names just one."""
    named = [pass_ for pass_, hint in _PASS_HINTS.items() if re.search(hint, text)]
    return named[0] if len(named) == 1 else None


def pass_of_mention(mention: Mention) -> str | None:
    """A traceback through `backward` does not say which gradient failed."""
    before = mention.before[-_REACH:]
    earlier = None if re.search(r"\bbackward\b", before) else pass_near(before)
    return pass_near(mention.line) or pass_near(mention.after) or earlier
