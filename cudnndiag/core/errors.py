"""The one error that bad input raises."""

from collections.abc import Iterable


class InputError(ValueError):
    """Input that cannot be used. The message is a sentence for the user; the command line exits with 2."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suggestion to append to a sentence, or nothing where no choice is close."""
    from difflib import SequenceMatcher

    def likeness(choice: str) -> float:
        """To the whole of a choice or, counting less, to one of its words."""
        given, whole = (text[:80].lower().replace("_", "-") for text in (word, choice))
        by_word = max(SequenceMatcher(None, given, part).ratio() for part in whole.split("-"))
        return max(SequenceMatcher(None, given, whole).ratio(), 0.85 * by_word)

    best = max(choices, key=likeness, default=None)
    return f" Did you mean {best}?" if best and likeness(best) >= 0.65 else ""
