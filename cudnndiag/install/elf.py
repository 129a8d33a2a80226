"""What a library's file says without being loaded. Loading one that was cut short can crash the process."""

import mmap
import re
import struct
from pathlib import Path

_HEADER = struct.Struct("<4sB27xQQ6xHHHH2x")  # of a 64-bit file: where its two tables lie, and their sizes
_SEGMENT = struct.Struct("<I4xQ16xQ")  # type, offset, size in the file
_DYNAMIC_SEGMENT, _RPATH, _RUNPATH = 2, 15, 29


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
    needed = max([sections + section_size * section_count, *(offset + length for _, offset, length in _segments(file))])
    return f"is cut short: {size:,} of {needed:,} bytes" if size < needed else None


def _segments(file: Path) -> list[tuple[int, int, int]]:
    with file.open("rb") as stream:
        _, _, table, _, entry_size, count, _, _ = _HEADER.unpack(stream.read(_HEADER.size))
        stream.seek(min(table, file.stat().st_size))
        entries = [stream.read(entry_size) for _ in range(count)]
    return [_SEGMENT.unpack_from(entry) for entry in entries if len(entry) >= _SEGMENT.size]


def prefers_own_folder(file: Path) -> bool:
    """An RPATH comes before LD_LIBRARY_PATH, and a RUNPATH after it."""
    if file.suffix == ".dll" or damage(file):
        return False
    with file.open("rb") as stream:
        for kind, offset, length in _segments(file):
            if kind == _DYNAMIC_SEGMENT:
                stream.seek(offset)
                tags = {tag for tag, _ in struct.iter_unpack("<qQ", stream.read(length - length % 16))}
                return _RPATH in tags and _RUNPATH not in tags
    return False


def stamped_version(file: Path) -> str | None:
    """cuDNN's first sub-library holds its version as text."""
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
