"""Files, folders and standard input to text, however they were compressed."""

import codecs
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import BinaryIO, NamedTuple

from cudnndiag.core.errors import InputError
from cudnndiag.logs.input.archives import READ_ERRORS, Member, cause_of, holds_packed_data, members

CHUNK = 1 << 17
_FINDER_ATTRIBUTES = b"\0\5\x16\7"  # macOS packs such a file beside each real one
_BYTE_ORDER_MARK = "\ufeff\ufffd"  # as it is decoded from UTF-8, and from UTF-16
_CONTROL = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])


class Decoder:
    """Every format that is read is ASCII, so with the NULs dropped this serves UTF-16 and code pages too."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def __call__(self, piece: bytes) -> str:
        return self._decode(piece.replace(b"\0", b""))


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


class SourceTexts:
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

    def each(self) -> Iterator[tuple[str, Iterator[str]]]:
        """Each text's label and chunks. The chunks must be used up before the next text is asked for."""
        path, label = self._source.path, self._source.label
        obstacle = "it is closed" if path == "-" and sys.stdin is None else self._source.obstacle
        if obstacle:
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
                elif not _is_binary(member.head):
                    yield member.label, self._chunks(member)
                else:
                    known = "gzip, bzip2, xz, zip and tar are read; unpack other archives first"
                    self.skipped.append(f"{member.label} is a binary file, not text ({known}).")

    def _chunks(self, member: Member) -> Iterator[str]:
        decode = Decoder()

        def decoded(piece: bytes) -> str:
            if holds_packed_data(piece):
                self.cut_short.append(f"{member.label} has compressed data amid its text, which was not read.")
            return decode(piece)

        try:
            yield decoded(member.head).lstrip(_BYTE_ORDER_MARK)
            yield from map(decoded, iter(partial(member.rest.read1, CHUNK), b""))
        except READ_ERRORS as error:
            self.cut_short.append(
                f"{member.label} could not be read to its end ({cause_of(error)}); the part before that was used."
            )


def _is_binary(head: bytes) -> bool:
    # Zeros prove nothing: a process that reopens a shared log leaves a hole of them at its start.
    filled = head.replace(b"\0", b"")
    has_control_bytes = len(filled) - len(filled.translate(None, _CONTROL)) > 0.02 * len(filled) + 2
    return has_control_bytes and not head.startswith(codecs.BOM_UTF16_LE)  # in which Cyrillic is half such bytes
