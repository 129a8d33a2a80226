"""Files, folders and standard input to text, however they were compressed or encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from cudnndiag.model.errors import InputError
from cudnndiag.parse.limits import MOST_COMPRESSIONS

CHUNK = 1 << 18
_HEAD = 4096
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\0": lzma.open, b"BZh9": bz2.open}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = bytes([*range(1, 7), *range(14, 26), *range(28, 32)])


class NotTextError(InputError):
    pass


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

    @property
    def size(self) -> int | None:
        return os.path.getsize(self.path) if self.path != "-" and os.path.isfile(self.path) else None

    @property
    def label(self) -> str:
        return "standard input" if self.path == "-" else self.path


def sources(paths: Sequence[str]) -> list[Source]:
    found = []
    for path in dict.fromkeys(paths):
        if path != "-" and os.path.isdir(path):
            files = sorted(str(file) for file in Path(path).rglob("*") if file.is_file())
            if not files:
                raise InputError(f"the folder {path} holds no files.")
            found += [Source(file, named=False) for file in files]
        elif path == "-" or os.path.exists(path):
            found.append(Source(path, named=True))
        else:
            raise InputError(f"{path} does not exist.")
    return found


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int = -1, /) -> bytes:
        if not self._head:
            # read1 hands over what it has, so the text before the cut of a truncated archive is not lost.
            return bytes(self._rest.read1(size))
        piece, self._head = self._head[:size], self._head[size:]
        return piece


class Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._file: BinaryIO | None = None
        self.damage: str | None = None  # why an archive ended early

    @property
    def position(self) -> int:
        return self._file.tell() if self._file and not self._file.closed and self._file.seekable() else 0

    def chunks(self) -> Iterator[str]:
        label, began = self._source.label, False
        try:
            with ExitStack() as cleanup:
                path = self._source.path
                self._file = sys.stdin.buffer if path == "-" else cleanup.enter_context(open(path, "rb"))
                stream, head = self._unpacked(self._file, cleanup)
                decode = decoder(_encoding(head, label))
                began = True
                yield decode.decode(head)
                while piece := stream.read1(CHUNK):
                    yield decode.decode(piece)
                yield decode.decode(b"", final=True)
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            if not began:
                raise NotTextError(f"{label} cannot be read: {cause}.") from None
            self.damage = f"{label} could not be read to its end ({cause}); the part before that was used."

    def _unpacked(self, stream: Any, cleanup: ExitStack) -> tuple[Any, bytes]:
        for _ in range(MOST_COMPRESSIONS + 1):
            head = stream.read(_HEAD)
            opener = next((each for magic, each in _DECOMPRESSORS.items() if head.startswith(magic)), None)
            if opener is None:
                return stream, head
            stream = cleanup.enter_context(opener(_Rewound(head, stream)))
        raise NotTextError(f"{self._source.label} is compressed more than {MOST_COMPRESSIONS} times over.")


def _encoding(head: bytes, label: str) -> str:
    if not head:
        raise NotTextError(f"{label} is empty.")
    if encoding := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return encoding
    even, odd, half = head[::2].count(0), head[1::2].count(0), len(head) / 2
    if max(even, odd) > 0.7 * half and min(even, odd) < 0.1 * half:
        return "utf-16-le" if odd > even else "utf-16-be"
    # Zeros alone prove nothing: a process that reopens a shared log leaves a hole of them at its start.
    filled = head.replace(b"\0", b"")
    if len(filled) - len(filled.translate(None, _CONTROL)) > 0.02 * len(filled) + 2 or head.startswith(b"PK\3\4"):
        raise NotTextError(f"{label} is a binary file, not text (gzip and xz are read; unpack zip and tar first).")
    return "utf-8-sig"
