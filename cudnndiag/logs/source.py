"""Files, folders and standard input to text, however they were compressed or encoded."""

import codecs
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

from cudnndiag.core.errors import InputError
from cudnndiag.logs.archives import READ_ERRORS, Member, cause_of, members

CHUNK = 1 << 18
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_FINDER_ATTRIBUTES = b"\0\5\x16\7"  # macOS packs such a file beside each real one
_CONTROL = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    # Every format is ASCII. Of a legacy code page only the no-break space and the quotes matter.
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("cudnndiag", _as_windows_1252)


def decoder(encoding: str = "utf-8-sig") -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder(encoding)("cudnndiag" if encoding == "utf-8-sig" else "replace")


class Source(NamedTuple):
    path: str  # "-" for standard input
    named: bool  # False: found in a folder, where other files may lie too
    obstacle: str | None = None  # why it cannot be opened

    @property
    def size(self) -> int | None:
        if self.obstacle:
            return 0
        return os.path.getsize(self.path) if self.path != "-" and os.path.isfile(self.path) else None

    @property
    def label(self) -> str:
        return "standard input" if self.path == "-" else self.path


def sources(paths: Sequence[str]) -> list[Source]:
    found = []
    for path in dict.fromkeys(paths):
        if path != "-" and os.path.isdir(path):
            files = sorted(_in_folder(path), key=lambda source: source.path)
            if not files:
                raise InputError(f"the folder {path} holds no files.")
            found += files
        elif path == "-" or os.path.exists(path):
            found.append(Source(path, named=True))
        else:
            raise InputError(f"{path} does not exist.")
    return found


def _in_folder(top: str) -> Iterator[Source]:
    errors: list[OSError] = []
    visited = set()  # a link may lead back to a folder above it
    for folder, subfolders, names in os.walk(top, onerror=errors.append, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        for name in names:
            path = os.path.normpath(os.path.join(folder, name))
            # Opening a named pipe would wait for a writer.
            yield Source(path, named=False, obstacle=None if os.path.isfile(path) else "it is not a regular file")
    for error in errors:
        yield Source(error.filename, named=False, obstacle=cause_of(error))


class Reader:
    """The texts in one source: itself, or each file in it if it is an archive."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._file: BinaryIO | None = None
        # Each of these holds sentences for the user.
        self.empty: list[str] = []
        self.skipped: list[str] = []
        self.cut_short: list[str] = []

    @property
    def position(self) -> int:
        return self._file.tell() if self._file and not self._file.closed and self._file.seekable() else 0

    def texts(self) -> Iterator[tuple[str, Iterator[str]]]:
        """Each text's label and chunks. The chunks must be used up before the next text is asked for."""
        path, label = self._source.path, self._source.label
        if obstacle := self._source.obstacle or (path == "-" and sys.stdin is None and "it is closed"):
            self.skipped.append(f"{label} cannot be read: {obstacle}.")
            return
        with ExitStack() as cleanup:
            try:
                self._file = sys.stdin.buffer if path == "-" else cleanup.enter_context(open(path, "rb"))
            except OSError as error:
                self.skipped.append(f"{label} cannot be read: {cause_of(error)}.")
                return
            for member in members(self._file, label, self.skipped, self.cut_short):
                if not member.head or member.head.startswith(_FINDER_ATTRIBUTES):
                    self.empty.append(f"{member.label} is empty.")
                elif encoding := _encoding(member.head):
                    yield member.label, self._chunks(member, encoding)
                else:
                    known = "gzip, bzip2, xz, zip and tar are read; unpack other archives first"
                    self.skipped.append(f"{member.label} is a binary file, not text ({known}).")

    def _chunks(self, member: Member, encoding: str) -> Iterator[str]:
        decode = decoder(encoding)
        yield decode.decode(member.head)
        try:
            while piece := member.rest.read1(CHUNK):
                yield decode.decode(piece)
        except READ_ERRORS as error:
            self.cut_short.append(
                f"{member.label} could not be read to its end ({cause_of(error)}); the part before that was used."
            )
        yield decode.decode(b"", final=True)


def _encoding(head: bytes) -> str | None:
    """None for a binary file."""
    if encoding := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return encoding
    even, odd, half = head[::2].count(0), head[1::2].count(0), len(head) / 2
    if max(even, odd) > 0.7 * half and min(even, odd) < 0.1 * half:
        return "utf-16-le" if odd > even else "utf-16-be"
    # Zeros alone prove nothing: a process that reopens a shared log leaves a hole of them at its start.
    filled = head.replace(b"\0", b"")
    if len(filled) - len(filled.translate(None, _CONTROL)) > 0.02 * len(filled) + 2:
        return None
    return "utf-8-sig"
