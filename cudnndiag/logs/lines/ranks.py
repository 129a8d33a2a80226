"""Remembers which ranks printed each line, since prefixes are stripped before any message is read.

A line without a rank's prefix has no rank, whatever stands before it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from cudnndiag.logs.lines.cleanup import plain, without_prefixes

# The most telling first: a launcher's own number counts only where the program gives none.
_LABELS = (
    re.compile(r"\[rank ?(\d{1,6})\]:?", re.IGNORECASE),
    re.compile(r"\[\d{1,9},(\d{1,6})\]<std(?:out|err)>:"),
    re.compile(r"\[default(\d{1,6})\]:"),
)
_SIGNS = ("[rank", "[Rank", "[RANK", "]<std", "[default")
_NUMBERED = re.compile(r"\n {0,4}(\d{1,4}):(?= )")  # by srun --label
_OF_A_RECORD = re.compile(r"\b[iweIWE]! ")
_SUMMARY = re.compile(  # torchrun's, after a failure
    r"\brank {1,20}: (\d{1,6}) \(local_rank: \d{1,6}\)\n(?:[^\n]{0,500}\n){1,3}?[^\n]{0,200}traceback : "
    r"((?:(?![^\n]{0,200}(?:\[\d{1,6}\]:\n|={20}|-{20}))[^\n]{0,4000}\n){1,400})"
)
_LONGEST_PREFIX = 200
_TAIL = 40  # a prefix that is inferred later may take any part of a line's start
_LONGEST_KEPT = 1000
_MOST_LINES = 20_000
_MOST_ALIKE = 256


class Ranks:
    def __init__(self) -> None:
        self._by_tail: dict[str, dict[str, set[int]]] = {}
        self._size = 0

    def note(self, text: str) -> None:
        for rank, line in _labelled(text):
            line = without_prefixes(line.lstrip())[1].strip()[-_LONGEST_KEPT:]
            alike = self._by_tail.setdefault(line[-_TAIL:], {})
            if line in alike or len(alike) < _MOST_ALIKE:
                self._size += line not in alike
                alike.setdefault(line, set()).add(rank)
            if self._size > _MOST_LINES:
                self._by_tail = dict(islice(self._by_tail.items(), (len(self._by_tail) + 1) // 2, None))
                self._size = sum(map(len, self._by_tail.values()))

    def of(self, line: str, others: Iterable[str]) -> list[int]:
        """The ranks that printed the line. Where several did, the other lines of its message tell them apart."""
        ranks = self._printers(line)
        for other in others if len(ranks) > 1 else ():
            ranks = ranks & self._printers(other) or ranks
        return sorted(ranks)

    def _printers(self, line: str) -> set[int]:
        line = line.strip()[-_LONGEST_KEPT:]
        alike = self._by_tail.get(line[-_TAIL:], {}) if line else {}
        return alike.get(line) or {rank for whole, ranks in alike.items() if whole.endswith(line) for rank in ranks}


def _labelled(text: str) -> Iterator[tuple[int, str]]:
    # A number that starts only one line is that line's number, or a step's.
    tasks = {number for number, lines in Counter(_NUMBERED.findall("\n" + text)).items() if lines > 1}
    if "(local_rank: " in text:
        for summary in _SUMMARY.finditer(plain(text)):
            yield from ((int(summary[1]), line) for line in summary[2].split("\n"))
    if not tasks and not any(sign in text for sign in _SIGNS):
        return
    for line in plain(text).split("\n"):
        if _OF_A_RECORD.search(line, 0, _LONGEST_PREFIX):
            continue
        if label := next(filter(None, (each.search(line, 0, _LONGEST_PREFIX) for each in _LABELS)), None):
            yield int(label[1]), line[label.end() :]
        elif (label := _NUMBERED.match("\n" + line)) and label[1] in tasks:
            yield int(label[1]), line[label.end() - 1 :]
