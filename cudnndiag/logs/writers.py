"""Reads the lines of each writer on their own, since they come mixed, and containers number their processes alike."""

from collections.abc import Sequence

from cudnndiag.logs.input.limits import MOST_WRITERS
from cudnndiag.logs.lines.splitter import Line, Writer
from cudnndiag.logs.observed import Observed
from cudnndiag.logs.pastes.paste_reader import PasteReader
from cudnndiag.logs.reader import Reader
from cudnndiag.logs.trace.log_reader import LogReader
from cudnndiag.logs.trace.tidying import HEADER_SIGN, as_clean_log, sorted_out

_BATCH = 1 << 17
_LONGEST_RECORD = 1 << 19


class WriterReader:
    """Gives one writer's records to a reader of cuDNN's log, and its other lines to a reader of pastes."""

    def __init__(self, observed: Observed, label: str, readers: Sequence[Reader]) -> None:
        self._observed, self._label = observed, label
        self._log, self._pastes = LogReader(observed, readers), PasteReader(observed, readers)
        self._held: list[Line] = []
        self._size = 0  # of what came since the last batch

    def read_records(self, records: str) -> None:
        self._read_held(len(self._held))
        self._log.read(records)

    def read_lines(self, lines: list[Line]) -> None:
        if errors := [line.error_level + line.text for line in lines if line.error_level]:
            self._pastes.read_logged_errors("\n".join(errors))
        self._held += lines
        self._size += sum(len(line.text) + 1 for line in lines)
        if self._size >= _BATCH:
            self._read_held(_start_of_last_record(self._held))

    def finish(self) -> None:
        self._read_held(len(self._held))
        self._log.finish()
        self._pastes.finish()

    def _read_held(self, count: int) -> None:
        lines, self._held, self._size = self._held[:count], self._held[count:], 0
        if not lines:
            return
        if records := as_clean_log("\n".join(line.text for line in lines) + "\n"):
            self._log.read(records)
            return
        records, others, dropped = sorted_out(lines)
        if dropped:
            self._observed.dropped += dropped
            self._observed.lose(f"Some records of {self._label} could not be read.")
        self._log.read(records)
        self._pastes.read(others)


class Writers:
    """The writers of one text."""

    def __init__(self, observed: Observed, label: str, readers: Sequence[Reader]) -> None:
        self._observed, self.label, self._readers = observed, label, readers
        self._by_writer: dict[Writer, WriterReader] = {}

    def admitted(self, writer: Writer) -> Writer:
        """The writer itself, or the last new one where there are too many."""
        if writer in self._by_writer:
            return writer
        if len(self._by_writer) >= MOST_WRITERS:
            self._observed.lose(f"{self.label} has over {MOST_WRITERS:,} writers, and the rest were not kept apart.")
            return next(reversed(self._by_writer))
        self._by_writer[writer] = WriterReader(self._observed, self.label, self._readers)
        return writer

    def reader_of(self, writer: Writer) -> WriterReader:
        return self._by_writer[self.admitted(writer)]

    def finish(self) -> None:
        for reader in self._by_writer.values():
            reader.finish()


def _start_of_last_record(lines: list[Line]) -> int:
    """It may go on in lines that have not come yet. Without one, the end of the lines."""
    size = 0
    for row in reversed(range(len(lines))):
        size += len(lines[row].text) + 1
        if size > _LONGEST_RECORD:
            break
        if HEADER_SIGN in lines[row].text:
            return row
    return len(lines)
