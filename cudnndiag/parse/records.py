"""One record of cuDNN's log. Indentation may be gone, so descriptors are told apart by their types alone."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from cudnndiag.model.reasons import Frame, frames
from cudnndiag.model.status import STATUS_NAMES, status_name, version_text

HEADER = re.compile(r"(?:([IWE])! +)?CuDNN \(v(\d{4,6})(?: \d+)?\) function (\w+)\(\) called:")
_OWNER = re.compile(r"Process=(\d+); Thread=(\d+)(?:; GPU=(\w+))?")
_FIELD = re.compile(
    r"^(?:[iwe]!)?[ \t]*([\w=\[\]]+): (?:type=([\w :]+?)(?::[ \t]*$|; \w+=(.*);)|location=\w+; addr=(\w+);)",
    re.MULTILINE,
)
_SPLICED = re.compile(r"[;:.][iweIWE]! ")
EXECUTIONS = frozenset(
    "cudnn" + name
    for name in (
        "ConvolutionForward",
        "ConvolutionBackwardData",
        "ConvolutionBackwardFilter",
        "ConvolutionBiasActivationForward",
        "ConvolutionBackwardBias",
        "BackendExecute",
    )
)


class Section(NamedTuple):
    """A descriptor, and the plain fields that follow it up to the next one."""

    name: str
    type: str
    fields: dict[str, str]


class Record:
    def __init__(self, header: re.Match[str], text: str) -> None:
        self.text = text.strip()
        self.version, self.function = version_text(int(header[2])), header[3]
        # A record that came through a callback has no letter.
        self.level = header[1] or ("I" if "; Reason:" not in text else "E" if "Error: CUDNN" in text else "W")

    @property
    def is_execution(self) -> bool:
        return self.function in EXECUTIONS

    @cached_property
    def owner(self) -> tuple[str, str] | None:
        match = _OWNER.search(self.text)
        return (match[1], match[2]) if match else None

    @cached_property
    def frames(self) -> list[Frame]:
        return frames(self.text)

    @cached_property
    def sections(self) -> list[Section]:
        sections = [Section("", "", {})]
        for name, type_, value, address in _FIELD.findall(self.text):
            if value or address:
                sections[-1].fields.setdefault(name, value or address)
            else:
                sections.append(Section(name, type_, {}))
        return sections

    @cached_property
    def fields(self) -> dict[str, str]:
        """Every plain field, for the names that occur once. The first wins."""
        return {name: value for section in reversed(self.sections) for name, value in section.fields.items()}

    @property
    def spliced(self) -> bool:
        """Whether another thread or process wrote into the middle of it."""
        return bool(_SPLICED.search(self.text))

    @property
    def returned(self) -> str | None:
        """The status, in the second record that cuDNN 9.19 and later write for a call."""
        if self.level != "I" or self.function == "cudnnGetErrorString":
            return None
        return logged_status(self.sections[0].fields.get("status", ""))


def logged_status(value: str) -> str | None:
    name, _, number = value.partition(" (")
    if name in STATUS_NAMES:
        return name
    return status_name(int(number[:-1])) if number[:-1].isdecimal() and len(number) < 8 else None


def records_in(text: str) -> Iterator[Record]:
    """The records of a small, clean text."""
    headers = list(HEADER.finditer(text))
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        yield Record(header, text[header.start() : following.start() if following else len(text)])
