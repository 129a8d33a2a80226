"""Undoes what terminals, shells, editors and bug trackers do to the characters of a text."""

import re

_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|\u241b)\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)"
)
_CHARACTERS = str.maketrans(
    dict.fromkeys("\0\ufeff\u200b\x1a\x08")
    # The last is a byte that was no UTF-8. Of those only a code page's no-break space matters to a reader.
    | dict.fromkeys("\xa0\u2007\u202f\u2003\t\ufffd", " ")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2013\u2212", "-")
)
_ENTITIES = {"&gt;": ">", "&lt;": "<", "&quot;": '"', "&nbsp;": " ", "&amp;": "&"}
# Windows PowerShell puts the command's name before the first line of standard error, and this record behind it.
_POWERSHELL_RECORD = re.compile(
    r"^(?:[^\s:]{1,260} : )((?:.{0,1000}\n){1,20}?).{1,400}: ?\d{1,9} ?\n(?:\+ .{0,400}\n){1,8}"
    r" {0,8}\+ CategoryInfo .{0,400}\n(?:.{0,400}\n){0,4}?"
    r" {0,8}\+ FullyQualifiedErrorId ?: NativeCommandError\w{0,10} ?\n(?: ?\n)?",
    re.MULTILINE,
)


def plain(text: str) -> str:
    """Without colour codes, entities and unusual spaces, and with one kind of line end."""
    if not text.isascii() or any(character in text for character in "\x1b^\\"):
        text = _ESCAPES.sub("", text)
    if not text.isascii() or any(character in text for character in "\0\x1a\x08\t"):
        text = text.translate(_CHARACTERS)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "&" in text:
        for entity, character in _ENTITIES.items():
            text = text.replace(entity, character)
    return text


def without_powershell_records(text: str) -> str:
    return _POWERSHELL_RECORD.sub(r"\1", text) if "NativeCommandError" in text else text
