"""What people say of a problem in their own words: the rows of data/complaints.toml."""

import re
from functools import cache
from itertools import islice

from cudnndiag.core.resources import table
from cudnndiag.logs.observed import Observed, Statement
from cudnndiag.logs.pastes.prose import Prose, is_denied, line_at
from cudnndiag.logs.reader import Span

_LONGEST_REPORT = 1 << 17
_MOST_LOOKS = 50


@cache
def _patterns() -> dict[str, re.Pattern[str]]:
    return {name: re.compile(entry["pattern"], re.IGNORECASE) for name, entry in table("complaints").items()}


def _in_order(title: str) -> dict[str, re.Pattern[str]]:
    rows = list(_patterns().items())
    symptoms = [row for row in rows if table("complaints")[row[0]].get("symptom")]
    first = rows.index(symptoms[0])
    return dict(rows[:first] + [(name, told) for name, told in symptoms if told.search(title)] + rows[first:])


def read(text: str, observed: Observed) -> list[Span]:
    if observed.records or observed.failures or len(text) > _LONGEST_REPORT:
        return []
    prose, hints = Prose(text), observed.setup.hints
    for name, told in _in_order(line_at(text.lstrip(), 0)).items():
        entry = table("complaints")[name]
        if not hints.issuperset(entry.get("hints", ())) or not hints.isdisjoint(entry.get("unless", ())):
            continue
        for match in islice(told.finditer(text), _MOST_LOOKS):
            if not is_denied(text, match.start()) and (entry.get("printed") or prose.is_a_report_at(match.start())):
                # A pattern's alternatives cannot share the name of a group, so they number it.
                values = {field.rstrip("0123456789"): value for field, value in match.groupdict().items() if value}
                observed.complaint = observed.complaint or Statement(name, tuple(values.items()))
                return []
    return []
