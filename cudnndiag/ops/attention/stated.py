"""The reasons that the frontend and the frameworks give for refusing an attention, from data/refusals.toml."""

import re
from functools import cache
from typing import Any, NamedTuple

from cudnndiag.core.resources import table

CHOICE_OF_KERNEL = "select_sdp_backend"  # where PyTorch finds that it may use none


class Stated(NamedTuple):
    code: str
    message: str
    fix: str | None
    is_general: bool  # other work is refused in the same words


@cache
def _rows() -> list[tuple[re.Pattern[str], dict[str, Any]]]:
    rows = table("refusals")["reason"]
    return [(re.compile(row["pattern"], re.IGNORECASE), row) for row in rows]


def stated_in(reason: str) -> Stated | None:
    for known, row in _rows():
        if match := known.search(reason):
            fields = match.groupdict()
            fix = row["fix"].format(**fields) if "fix" in row else None
            return Stated(row["code"], row["message"].format(**fields), fix, row.get("general", False))
    return None
