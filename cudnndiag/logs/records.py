"""One record of cuDNN's log. Indentation may be gone, so descriptors are told apart by their types alone."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from cudnndiag.core.cudnn.engine_names import KNOB_PREFIX, knob_name, knob_number
from cudnndiag.core.cudnn.status import STATUS_NAMES, Frame, frames, status_name, version_text
from cudnndiag.core.subjects import Knobs
from cudnndiag.logs.numbers import number_in

HEADER = re.compile(r"(?:([IWE])! +)?CuDNN \(v(\d{4,6})(?: \d{1,9})?\) function (\w{1,200})\(\) called:")
UNKNOWN_CALL = "cudnn"
_OWNER = re.compile(r"Process=(\d+); Thread=(\d+)")
_FIELD = re.compile(
    r"^(?:[iwe]!)? *([\w=\[\]]*): (?:type=([\w ]+)(?:: *$|; \w+=(.*);)|location=\w+; addr=(\w+);)", re.MULTILINE
)
_OF_AN_ENGINE = re.compile(rf" (engine_id|{KNOB_PREFIX}\w*): type=[\w ]+; \w+=(.*);")
_KNOB_NOT_SET = -1
_NEARLY_THE_MOST_WRITTEN = 65_000  # cuDNN cuts a record off after 64 KiB
_EXECUTION = re.compile(
    r"cudnn(?:BackendExecute|(?!Get|Set|Find)\w*(?:Forward|Backward)\w*|CTCLoss\w*|FusedOpsExecute"
    r"|(?:Reduce|Op|Add|Scale|Transform)Tensor(?:Ex)?)"
)


class Section(NamedTuple):
    """A descriptor, and the plain fields that follow it up to the next one."""

    name: str
    type: str
    fields: dict[str, str]


class Record:
    def __init__(self, header: re.Match[str], text: str) -> None:
        self.text = text.strip()
        self.level, self.function = header[1] or "I", header[3]
        self.version = _version(header[2])
        self.find_graph_json: Callable[[Record], str] | None = None  # set by whoever has the records around it
        self.graph_json_was_read = False
        self.engine_lines = ""  # in the place of those that cuDNN has cut off
        self.is_execution = _is_execution(self.function)
        match = _OWNER.match(self.text, max(self.text.rfind("Process="), 0))
        self.owner = (match[1], match[2]) if match else None  # its process and thread; None if it was cut short

    def graph_json(self) -> str:
        """The text with the JSON of this record's graph, if any. Finding it costs time, so ask only at need."""
        self.graph_json_was_read = True
        return self.find_graph_json(self) if self.find_graph_json else ""

    @property
    def is_overlong(self) -> bool:
        """Whether cuDNN itself has cut it short, as it does with a graph of more than about 30 nodes."""
        return self.owner is None and len(self.text) > _NEARLY_THE_MOST_WRITTEN

    @property
    def process(self) -> str | None:
        return self.owner[0] if self.owner else None

    @property
    def time(self) -> str:
        """As it is written, since few are ever compared. Empty if it has none."""
        start = self.text.rfind("! Time: ")
        return self.text[start + 8 : start + 34] if start >= 0 else ""

    @cached_property
    def frames(self) -> list[Frame]:
        return frames(self.text)

    @cached_property
    def sections(self) -> list[Section]:
        sections = [Section("", "", {})]
        for name, type_, value, address in _FIELD.findall(self.text):
            if not value and not address:
                sections.append(Section(name, type_, {}))
            elif sections[-1].fields.setdefault(name, value or address) != (value or address) and name == "dimA":
                return [Section("", "", {})]  # two writers' lines, mixed
        return sections

    @cached_property
    def fields(self) -> dict[str, str]:
        """Every plain field, for the names that occur once. The first wins."""
        return {name: value for section in reversed(self.sections) for name, value in section.fields.items()}

    @property
    def returned(self) -> str | None:
        """The status, in the second record that cuDNN 9.19 and later write for a call."""
        if self.level != "I" or self.function == "cudnnGetErrorString" or "status: type=" not in self.text[:400]:
            return None
        return logged_status(self.sections[0].fields.get("status", ""))


@lru_cache(maxsize=64)
def _version(digits: str) -> str | None:
    return version_text(int(digits)) if int(digits) else None


@lru_cache(maxsize=1024)
def _is_execution(function: str) -> bool:
    return bool(_EXECUTION.fullmatch(function))


def logged_status(value: str) -> str | None:
    name, _, number = value.partition(" (")
    if name in STATUS_NAMES:
        return name
    return status_name(int(number[:-1])) if number[:-1].isdecimal() and len(number) < 8 else None


def record_at(text: str, start: int) -> Record | None:
    """The record whose line starts there, in a clean text."""
    header = HEADER.match(text, start)
    if header is None:
        return None
    end = text.find("! CuDNN (v", header.end())
    return Record(header, text[start : end - 1] if end > 0 else text[start:])


def records_in(text: str) -> Iterator[Record]:
    for header in HEADER.finditer(text):
        if record := record_at(text, header.start()):
            yield record


def engine_in(lines: str) -> tuple[int | None, Knobs]:
    """Its number and the knobs that are set, from the lines of a record that start with `engine_id`."""
    fields = dict(reversed(_OF_AN_ENGINE.findall(lines)))
    number = number_in(fields.pop("engine_id", None))
    chosen = []
    for name, text in fields.items():
        knob, value = knob_number(name), number_in(text)
        if knob is not None and value is not None and value != _KNOB_NOT_SET:
            chosen.append((knob, value))
    return number, tuple((knob_name(knob), value) for knob, value in sorted(chosen))
