"""Where in the user's program a message arose: its node, the user's line, and the rank that printed it."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

from cudnndiag.core.results.where import Where
from cudnndiag.logs.pastes.stack_frames import is_users, users_frame
from cudnndiag.logs.reader import Span

_XLA_NAME = re.compile(r'metadata=\{[^}]{0,200}?op_name=\\?"([^"\[\\]{1,500})')
_XLA_SOURCE = re.compile(r'source_file=\\?"([^"]{1,500}?)\\?" source_line=(\d{1,9})')
_ONNX_NODE = re.compile(r"while running \w{1,80} node\. Name:'([^'\n]{1,500})'")
_TENSORFLOW_NODE = re.compile(
    r"\s{0,20}\[\[(?:\{\{node |node |Node: )([^\s}\]]{1,500})(?: \(defined at ([^\n]{1,500}?):(\d{1,9})\))?"
)
_SUMMARY = re.compile(
    r"\brank {1,20}: (\d{1,6}) \(local_rank: \d{1,6}\)\n(?:[^\n]{0,500}\n){1,3}?[^\n]{0,200}traceback : "
    r"((?:(?![^\n]{0,200}(?:\[\d{1,6}\]:\n|={20}|-{20}))[^\n]{0,4000}\n){1,400})"
)
_REACH = 1 << 15  # of a traceback, on either side of its error
_MOST_LOOKUPS = 500  # in one batch of text


class Places:
    """Answers for one batch of text, from which each reader takes what it has dealt with."""

    def __init__(self, text: str, ranks: Sequence[int | None]) -> None:
        """There is a rank for each line of the text."""
        self.text = self._whole = text
        self._ranks = _with_torchruns(ranks, text)
        self._ranks_by_line: dict[str, set[int]] = defaultdict(set)
        for line, rank in zip(text.split("\n"), self._ranks, strict=False):
            if rank is not None:
                self._ranks_by_line[line.strip()].add(rank)
        self._cuts: list[tuple[list[int], list[int]]] = []  # where the kept pieces start, after each cut and before
        self._lookups = 0

    def remove(self, spans: Iterable[Span]) -> None:
        pieces, after, before = [], [0], [0]
        for start, end in sorted(spans):
            pieces.append(self.text[before[-1] : max(start, before[-1])])
            after.append(after[-1] + len(pieces[-1]) + 1)
            before.append(max(end, before[-1]))
        if pieces:
            self.text = "\n".join([*pieces, self.text[before[-1] :]])
            self._cuts.append((after, before))

    def __call__(self, message: Span | str) -> list[Where]:
        """A message is given by its span in the present text, or else by its words, which must occur just once."""
        self._lookups += 1
        if self._lookups > _MOST_LOOKUPS:
            return []
        if isinstance(message, str):
            start = self.text.find(message)
            if start < 0 or self.text.find(message, start + 1) >= 0:
                return []
            message = start, start + len(message)
        start = self._in_whole(message[0])
        first = max(start - _REACH, 0)
        lines = self._whole[first : start + _REACH].split("\n")
        row = self._whole.count("\n", first, start)
        node = _node(lines, row)
        frame = users_frame(lines, row, is_exception=bool(_tensorflow_node(lines, row)))
        if frame and not node.file:
            node = node._replace(file=frame.file, line=frame.line)
        rank = self._ranks[self._whole.count("\n", 0, start)]
        if rank is not None:
            return [node._replace(rank=rank)]
        # PyTorch and torchrun print a traceback twice, and only once with its rank.
        ranks = self._ranks_by_line[lines[row].strip()]
        if frame:
            ranks = ranks & self._ranks_by_line[lines[frame.row].strip()] or ranks
        if ranks:
            return [node._replace(rank=rank) for rank in sorted(ranks)]
        return [] if node == Where() else [node]

    def _in_whole(self, position: int) -> int:
        for after, before in reversed(self._cuts):
            piece = bisect_right(after, position) - 1
            position += before[piece] - after[piece]
        return position


def _with_torchruns(ranks: Sequence[int | None], text: str) -> list[int | None]:
    """Its summary of failures names each rank once, above that rank's traceback."""
    completed = [*ranks, None]
    for summary in _SUMMARY.finditer(text) if "(local_rank: " in text else ():
        first, rows = text.count("\n", 0, summary.start(2)), summary[2].count("\n")
        completed[first : first + rows] = [int(summary[1])] * rows
    return completed


def _node(lines: list[str], row: int) -> Where:
    line = lines[row]
    if line.count("metadata={") == 1:
        name, source = _XLA_NAME.search(line), _XLA_SOURCE.search(line)
        module = name[1] if name else None
        return _at(module, *source.groups()) if source else Where(module)
    if onnx := _ONNX_NODE.search(line):
        return Where(onnx[1])
    # The frontend's message starts a new line after ONNX Runtime's own.
    if row and "CUDNN_FE failure" in line and "failure" not in lines[row - 1]:
        onnx = _ONNX_NODE.search(lines[row - 1])
        return Where(onnx[1] if onnx else None)
    tensorflow = _tensorflow_node(lines, row)
    return _at(*tensorflow.groups()) if tensorflow else Where()


def _tensorflow_node(lines: list[str], row: int) -> re.Match[str] | None:
    """It follows its message, or the line that names the failed call."""
    following = [line for line in lines[row + 1 : row + 3] if not line.startswith("in ")][:1]
    return _TENSORFLOW_NODE.search(lines[row]) or next(map(_TENSORFLOW_NODE.match, following), None)


def _at(module: str | None, file: str | None = None, line: str | None = None) -> Where:
    return Where(module, file, int(line)) if file and line and is_users(file) else Where(module)
