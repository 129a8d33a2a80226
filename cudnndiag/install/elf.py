"""What a library's file says without being loaded. Loading one that was cut short can crash the process."""

import functools
import mmap
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

_HEADER = struct.Struct("<4sB27xQQ6xHHHH2x")  # of a 64-bit file: where its two tables lie, and their sizes
_SEGMENT = struct.Struct("<I4xQQ8xQ")
_DYNAMIC_ENTRY = struct.Struct("<qQ")  # tag, value
_LOADED_SEGMENT, _DYNAMIC_SEGMENT = 1, 2
_NEEDED, _STRING_TABLE, _RPATH, _RUNPATH = 1, 5, 15, 29


class _Segment(NamedTuple):
    kind: int
    offset: int
    address: int
    size: int  # in the file


class Links(NamedTuple):
    """The libraries that a file needs, and the folders in which it tells the loader to look."""

    needed: tuple[str, ...] = ()
    rpath: tuple[Path, ...] = ()  # empty beside a RUNPATH, since the loader then ignores it
    runpath: tuple[Path, ...] = ()


def damage(file: Path) -> str | None:
    if file.suffix == ".dll":
        return None
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            head = stream.read(_HEADER.size)
    except OSError as error:
        return (
            "is a link to a file that does not exist"
            if file.is_symlink() and not file.exists()
            else f"cannot be read ({error.strerror})"
        )
    if len(head) < _HEADER.size or not head.startswith(b"\x7fELF\x02"):
        return f"is no 64-bit library ({size:,} bytes)"
    _, _, _, sections, _, _, section_size, section_count = _HEADER.unpack(head)
    needed = max([sections + section_size * section_count, *(each.offset + each.size for each in _segments(file))])
    return f"is cut short: {size:,} of {needed:,} bytes" if size < needed else None


def _segments(file: Path) -> list[_Segment]:
    with file.open("rb") as stream:
        _, _, table, _, entry_size, count, _, _ = _HEADER.unpack(stream.read(_HEADER.size))
        stream.seek(min(table, file.stat().st_size))
        entries = [stream.read(entry_size) for _ in range(count)]
    return [_Segment(*_SEGMENT.unpack_from(entry)) for entry in entries if len(entry) >= _SEGMENT.size]


def links(file: Path) -> Links:
    """Empty for a file that is damaged or of another format."""
    if file.suffix == ".dll" or damage(file):
        return Links()
    texts = _dynamic_texts(file)
    runpath = _folders(texts[_RUNPATH], file)
    return Links(tuple(texts[_NEEDED]), () if runpath else _folders(texts[_RPATH], file), runpath)


def _dynamic_texts(file: Path) -> dict[int, list[str]]:
    texts: dict[int, list[str]] = {_NEEDED: [], _RPATH: [], _RUNPATH: []}
    segments = _segments(file)
    dynamic = next((each for each in segments if each.kind == _DYNAMIC_SEGMENT), None)
    if dynamic is None:
        return texts
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = dynamic.offset + dynamic.size - dynamic.size % _DYNAMIC_ENTRY.size
        entries = list(_DYNAMIC_ENTRY.iter_unpack(content[dynamic.offset : end]))
        table = _offset_of(dict(entries).get(_STRING_TABLE, -1), segments)
        for tag, value in entries:
            if tag in texts and table is not None and table + value < len(content):
                start = table + value
                texts[tag].append(os.fsdecode(content[start : content.find(b"\0", start)]))
    return texts


def _offset_of(address: int, segments: list[_Segment]) -> int | None:
    for segment in segments:
        if segment.kind == _LOADED_SEGMENT and segment.address <= address < segment.address + segment.size:
            return address - segment.address + segment.offset
    return None


def _folders(texts: list[str], file: Path) -> tuple[Path, ...]:
    entries = [entry.replace("${ORIGIN}", "$ORIGIN") for text in texts for entry in text.split(":") if entry]
    return tuple(Path(os.path.realpath(entry.replace("$ORIGIN", str(file.parent)))) for entry in entries)


def stamped_version(file: Path) -> str | None:
    """cuDNN's first sub-library holds its version as text."""
    try:
        status = file.stat()
    except OSError:
        return None
    return _stamp_in(file, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=64)
def _stamp_in(file: Path, state: tuple[int, ...]) -> str | None:
    """The search may cover a hundred megabytes, so its result is kept for as long as the file's `state` lasts."""
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = content.find(b"cudnn_version_")
            while start >= 0:
                if match := re.match(rb"cudnn_version_(\d+)_(\d+)_(\d+)", content[start : start + 40]):
                    return b".".join(match.groups()).decode()
                start = content.find(b"cudnn_version_", start + 1)
    except (OSError, ValueError):
        pass
    return None
