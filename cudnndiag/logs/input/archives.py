"""Opens compressed files and archives, known by their first bytes, down to the plain files in them."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cudnndiag.logs.input.limits import MOST_COMPRESSIONS

_HEAD = 4096
_PACKED_PIECE = 1 << 13
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_COMPRESSIONS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": lambda: _Inflater(),
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90|.{0,5}\Z)": bz2.BZ2Decompressor,
}
_STARTS_OF_PACKED_DATA = (b"\x1f\x8b\x08", b"\xfd7zXZ\x00", b"1AY&SY", b"PK\3\4", b"\x28\xb5\x2f\xfd")
_END_OF_ZIP = 22  # bytes, before its comment
_ZIP = (b"PK\3\4", b"PK\5\6")
_TAR_MARK = slice(257, 263)
_TAR_BLOCK = 512
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)


class Member(NamedTuple):
    label: str
    head: bytes
    rest: Any  # has `read1`


def cause_of(error: BaseException) -> str:
    return str(getattr(error, "strerror", None) or error) or "it ends early"


def holds_packed_data(piece: bytes) -> bool:
    return not piece.isascii() and any(start in piece for start in _STARTS_OF_PACKED_DATA)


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

    read1 = read

    def put_back(self, piece: bytes) -> None:
        self._head = piece + self._head


class _Inflater:
    """zlib's decompressor, with the interface that those of lzma and bz2 share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(_GZIP_WINDOW)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, most: int) -> bytes:
        piece = self._zlib.decompress(self._zlib.unconsumed_tail + data, most)
        self.needs_input = len(piece) < most and not self._zlib.unconsumed_tail
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return piece


class _Decompressed:
    """A row of streams of one kind. The standard library's readers drop in silence whatever follows them."""

    def __init__(self, magic: bytes, packed: _Rewound) -> None:
        self._magic, self._packed = magic, packed
        self._decompressor = _COMPRESSIONS[magic]()
        self.following: _Rewound | None = None  # known once all is read

    def read1(self, size: int) -> bytes:
        while self._decompressor:
            if self._decompressor.eof:
                self._find_next_stream()
                continue
            data = self._packed.read(_PACKED_PIECE) if self._decompressor.needs_input else b""
            if self._decompressor.needs_input and not data:
                raise EOFError("the compressed data ends early")
            if piece := self._decompressor.decompress(data, size):
                return bytes(piece)
        return b""

    def _find_next_stream(self) -> None:
        head = self._decompressor.unused_data.lstrip(b"\0")  # zeros are padding
        while len(head) < _HEAD and (more := self._packed.read(_HEAD)):
            head = (head + more).lstrip(b"\0")
        self._packed.put_back(head)
        if re.match(self._magic, head, re.DOTALL):
            self._decompressor = _COMPRESSIONS[self._magic]()
        else:
            self._decompressor, self.following = None, self._packed if head else None


class _Packed:
    """A file in an archive, whose module's own errors become those of any truncated file."""

    def __init__(self, file: Any, error: type[Exception]) -> None:
        self._file, self._error = file, error

    def read1(self, size: int) -> bytes:
        try:
            return bytes(self._file.read1(size))
        except self._error as error:
            raise EOFError(error) from None


def members(stream: Any, label: str, skipped: list[str], cut_short: list[str]) -> Iterator[Member]:
    """The plain files in a stream. A sentence about each thing that is lost goes to one of the lists."""
    return _Unpacker(skipped, cut_short).members(stream, label, 0)


class _Unpacker(NamedTuple):
    skipped: list[str]
    cut_short: list[str]

    def members(self, stream: Any, label: str, depth: int) -> Iterator[Member]:
        try:
            yield from self._unpacked(stream, label, depth)
        except EOFError as error:
            self.cut_short.append(f"{label} could not be read to its end ({cause_of(error)}).")
        except READ_ERRORS as error:
            self.skipped.append(f"{label} cannot be read: {cause_of(error)}.")

    def _unpacked(self, stream: Any, label: str, depth: int) -> Iterator[Member]:
        head = _head_of(stream)
        magic = next((each for each in _COMPRESSIONS if re.match(each, head, re.DOTALL)), None)
        is_zip, is_tar = head.startswith(_ZIP), head[_TAR_MARK] in (b"ustar\0", b"ustar ")
        if not (magic or is_zip or is_tar):
            yield Member(label, head, stream)
        elif depth >= MOST_COMPRESSIONS:
            self.skipped.append(f"{label} is compressed more than {MOST_COMPRESSIONS} times over.")
        elif magic:
            inner = _Decompressed(magic, _Rewound(head, stream))
            yield from self.members(inner, label, depth + 1)
            if inner.following:
                yield from self.members(inner.following, f"the end of {label}", depth + 1)
        elif is_tar:
            yield from self._in_tar(_Rewound(head, stream), label, depth + 1)
        elif depth == 0 and stream.seekable():
            yield from self._in_zip(stream, label, depth + 1)
        else:
            import shutil
            import tempfile

            # A zip file's table of contents is at its end.
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(_Rewound(head, stream), copy)
                yield from self._in_zip(copy, label, depth + 1)

    def _in_zip(self, file: Any, label: str, depth: int) -> Iterator[Member]:
        import zipfile

        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise EOFError("the zip file's table of contents is missing or damaged") from None
        file.seek(-_END_OF_ZIP - len(archive.comment), io.SEEK_END)
        if not file.read(_END_OF_ZIP).startswith(_ZIP):
            self.cut_short.append(f"{label} goes on after the end of its zip file, and that part was not read.")
        with archive:
            for entry in archive.infolist():
                name = f"{entry.filename} in {label}"
                if entry.filename.endswith("/"):
                    continue
                if entry.flag_bits & 1:
                    self.skipped.append(f"{name} is encrypted.")
                    continue
                try:
                    packed = archive.open(entry)
                except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
                    self.skipped.append(f"{name} cannot be read: {cause_of(error)}.")
                    continue
                with packed:
                    yield from self.members(_Packed(packed, zipfile.BadZipFile), name, depth)

    def _in_tar(self, stream: Any, label: str, depth: int) -> Iterator[Member]:
        import tarfile

        try:
            with tarfile.open(fileobj=stream, mode="r|", bufsize=_TAR_BLOCK) as archive:
                for entry in archive:
                    name = f"{entry.name} in {label}"
                    if entry.isfile():
                        yield from self.members(_Packed(archive.extractfile(entry), tarfile.TarError), name, depth)
                    elif not entry.isdir() and not entry.islnk():  # a hard link repeats an earlier file
                        self.skipped.append(f"{name} cannot be read: it is not a regular file.")
        except tarfile.TarError as error:
            raise EOFError(error) from None
        # tarfile stops in silence at a missing or damaged header. A whole archive goes on with zeros only.
        zeros = 0
        while rest := stream.read(_HEAD):
            if any(rest):
                raise EOFError("a header of the tar file is damaged")
            zeros += len(rest)
        if not zeros:
            raise EOFError("the tar file's end is missing")


def _head_of(stream: Any) -> bytes:
    head = b""
    try:
        while len(head) < _HEAD and (piece := stream.read1(_HEAD - len(head))):
            head += piece
    except EOFError:
        if not head or isinstance(stream, _Packed):
            raise
        # A decompressor raises it again at the next read, and the text before the cut can be used until then.
    return head
