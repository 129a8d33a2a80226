"""Feeds text of any mix of formats to the readers."""

from collections.abc import Iterable, Sequence

from cudnndiag.model.errors import InputError
from cudnndiag.model.report import Progress, no_progress
from cudnndiag.model.words import listing, plural
from cudnndiag.parse.cudnn_log import LogReader
from cudnndiag.parse.observed import Observed
from cudnndiag.parse.pastes import PasteReader
from cudnndiag.parse.scanner import Piece, Scanner
from cudnndiag.parse.source import NotTextError, Reader, sources


class Stream:
    """One file or pipe. Several may be open on the same `observed` at once."""

    def __init__(self, observed: Observed, label: str) -> None:
        self._observed, self._scanner = observed, Scanner(label)
        self._log, self._pastes = LogReader(observed), PasteReader(observed)

    def feed(self, text: str) -> None:
        self._take(self._scanner.feed(text))

    def finish(self) -> None:
        self._take(self._scanner.finish())
        self._log.finish()
        self._pastes.finish()

    def _take(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._observed.dropped += piece.dropped
            self._log.read(piece.records)
            self._pastes.read(piece.other)


def read_text(text: str) -> Observed:
    observed = Observed()
    stream = Stream(observed, "the text")
    for start in range(0, len(text), 1 << 18):
        stream.feed(text[start : start + (1 << 18)])
    stream.finish()
    return _recognised(observed, "the text")


def read_paths(paths: Sequence[str], progress: Progress = no_progress) -> Observed:
    observed, found = Observed(), sources(paths)
    sizes = [source.size for source in found]
    total = None if None in sizes else sum(filter(None, sizes))
    done, unread = 0, []
    for source, size in zip(found, sizes, strict=True):
        reader, stream = Reader(source), Stream(observed, source.label)
        try:
            for text in reader.chunks():
                stream.feed(text)
                progress(f"reading {source.label}", done + reader.position, total)
        except NotTextError as error:
            # A process that logged nothing leaves an empty file, which must not spoil the others.
            if source.named and (len(found) == 1 or size != 0):
                raise
            unread.append(str(error))
        stream.finish()
        done += size or 0
        if reader.damage:
            observed.notices[reader.damage] = None
    if unread:
        observed.notices[f"{plural(len(unread), 'file')} skipped; the first: {unread[0]}"] = None
    names = [source.label for source in found] if len(found) < 4 else [plural(len(found), "file")]
    return _recognised(observed, listing(names))


def _recognised(observed: Observed, what: str) -> Observed:
    if not observed.recognised:
        more = "".join(f" {notice}" for notice in observed.notices)
        raise InputError(f"nothing in {what} is a cuDNN log or error; `cudnndiag run -- PROGRAM` makes a log.{more}")
    return observed
