"""The one error that bad input raises."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Input that cannot be used. The message is a sentence for the user; the command line exits with 2."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suggestion to append to a sentence, or nothing where no choice is close."""
    spelled = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), spelled, n=1)
    return f" Did you mean {spelled[close[0]]}?" if close else ""
