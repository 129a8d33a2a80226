"""The explanations of finding codes and statuses, for `explain`, the manual and the findings themselves."""

from typing import Any

from cudnndiag.core.cudnn.status import PREFIX, RENAMED, STATUS_NAMES, STATUSES_8, STATUSES_9
from cudnndiag.core.errors import InputError, did_you_mean
from cudnndiag.core.resources import table
from cudnndiag.core.words import shorten

Entry = dict[str, Any]


def finding_entry(code: str) -> Entry:
    entry = table("findings")[code]
    command = f"cudnndiag {entry.get('command', 'conv')}"
    commands = {name: f"{command} {entry[name]}" if name in entry else None for name in ("failing", "passing")}
    return {"code": code} | {name: entry[name] for name in ("category", "rule", "why", "fixes")} | commands


def _family(status: str) -> tuple[Entry, str]:
    """A sub-code without an entry of its own takes its family's. Gives the entry, and the rest of the name."""
    entries, name = table("statuses"), RENAMED.get(status, status).removeprefix(PREFIX)
    family = max((key for key in entries if name.startswith(key)), key=len, default=None)
    entry = entries[family] if family else {"meaning": "Not known.", "causes": [], "next": None}
    return entry, name.removeprefix(family or name).strip("_").replace("_", " ").lower()


def causes_of(status: str) -> list[Entry]:
    return list(_family(status)[0]["causes"])


def status_entry(status: str) -> Entry:
    current = RENAMED.get(status, status)
    former = next((old for old, new in RENAMED.items() if new == current), current)
    entry, detail = _family(status)
    return {
        "status": status,
        "number": next((number for number, each in STATUSES_9.items() if each == current), None),
        "number_before_9": next((number for number, each in STATUSES_8.items() if each == former), None),
        **entry,
        "causes": [cause["cause"] for cause in entry["causes"]],
        "meaning": entry["meaning"] + (f" This sub-code says: {detail}." if detail else ""),
    }


def all_entries() -> list[Entry]:
    return [
        *map(finding_entry, table("findings")),
        *(status_entry(STATUSES_9[number]) for number in sorted(STATUSES_9)),
    ]


def look_up(name: str) -> Entry:
    word = name.strip()
    code, status = word.lower().replace("_", "-"), PREFIX + word.upper().replace("-", "_").removeprefix(PREFIX)
    if code in table("findings"):
        return finding_entry(code)
    if word.isascii() and word.isdecimal() and len(word) < 9:
        status = STATUSES_9.get(int(word)) or STATUSES_8.get(int(word)) or ""
    if status in STATUS_NAMES:
        return status_entry(status)
    names = [*table("findings"), *sorted(each.removeprefix(PREFIX) for each in STATUS_NAMES)]
    hint = did_you_mean(status.removeprefix(PREFIX), names)
    raise InputError(
        f"{shorten(name, 60)!r} is no finding's code and no status (`cudnndiag explain` lists them).{hint}"
    )
