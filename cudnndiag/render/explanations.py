"""Explanations of finding codes and statuses, as lines or as Markdown. The whole of the latter is docs/findings.md."""

from collections.abc import Iterator

from cudnndiag.core.cudnn.status import PREFIX
from cudnndiag.core.results.catalog import Entry
from cudnndiag.render.lines import Line

_PAGE = """# Findings and statuses

`cudnndiag explain NAME` prints any one of these, and `cudnndiag explain --format markdown` this page. Codes are stable.
Without a GPU, add `--target h200` to an example.
"""


def _numbers(entry: Entry) -> str:
    known = {"in cuDNN 9": entry["number"], "before 9": entry["number_before_9"]}
    return ", ".join(f"{number} {when}" for when, number in known.items() if number is not None)


def _reading(entry: Entry) -> list[str]:
    """What an error's own words say: a first sentence, and the points under it."""
    reading = entry.get("reading")
    return [reading["message"], *reading["details"], *(f"Fix: {fix}" for fix in reading["fixes"])] if reading else []


def lines(entry: Entry) -> Iterator[Line]:
    if said := _reading(entry):
        yield from (Line(f" {said[0]}", lead="This error:"), *(Line(each, 2) for each in said[1:]), Line())
    if said and entry.get("code") == "undetermined":  # that code's own entry would add nothing
        yield Line(lead="Run next")
        yield Line("cudnndiag run -- python your_program.py", 2, style="cyan", verbatim=True)
        return
    if "status" in entry:
        yield from (Line(f" ({_numbers(entry)})", lead=entry["status"]), Line(entry["meaning"], 2))
        if entry["causes"]:
            yield from (Line(), Line(lead="Usual causes"), *(Line(f"- {cause}", 2) for cause in entry["causes"]))
        yield from (Line(), Line(lead="Run next"), Line(entry["next"], 2, style="cyan", verbatim=True))
        return
    yield from (Line(f" ({entry['category']})", lead=entry["code"]), Line(entry["rule"], 2))
    yield from (Line(), Line(lead="Why"), Line(entry["why"], 2))
    for title, name in (("Shows it", "failing"), ("Passes", "passing")):
        if entry[name]:
            yield from (Line(), Line(lead=title), Line(entry[name], 2, style="cyan", verbatim=True))
    yield from (Line(), Line(lead="Fixes"), *(Line(f"- {fix}", 2) for fix in entry["fixes"]))


def _by_category(entries: list[Entry]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.get("category", "statuses"), []).append(entry)
    return groups


def index(entries: list[Entry]) -> Iterator[Line]:
    for category, group in _by_category(entries).items():
        yield Line(lead=category)
        for entry in group:
            if "status" in entry:
                yield Line(f"{entry['status'].removeprefix(PREFIX):44} {_numbers(entry)}", 2)
            else:
                yield Line(f"{entry['code']:22} {entry['rule']}", 2)


def markdown(entry: Entry) -> str:
    said = _reading(entry)
    points = "".join(f"- {each}\n" for each in said[1:])
    return (f"**This error:** {said[0]}\n\n{points}\n" if said else "") + _section(entry)


def _section(entry: Entry) -> str:
    if "status" in entry:
        causes = f" Usual causes: {'; '.join(entry['causes'])}." if entry["causes"] else ""
        return f"### `{entry['status']}`\n\n{_numbers(entry)}. {entry['meaning']}{causes} Next: `{entry['next']}`\n"
    examples = f"```sh\n{entry['failing']}  # shows it\n{entry['passing']}\n```\n\n" if entry["failing"] else ""
    fixes = "".join(f"- {fix}\n" for fix in entry["fixes"])
    return f"### `{entry['code']}`\n\n{entry['rule']} {entry['why']}\n\n{examples}{fixes}".replace("*", "\\*")


def page(entries: list[Entry]) -> str:
    parts = [_PAGE]
    for category, group in _by_category(entries).items():
        if category != "statuses":
            parts += [f"## {category}\n", *map(markdown, group)]
            continue
        rows = [
            f"| `{each['status'].removeprefix(PREFIX)}` | {each['number']} "
            f"| {each['number_before_9'] or ''} | {each['meaning']} |\n"
            for each in group
        ]
        parts += ["## Statuses\n", "| Status | From 9 | Before 9 | Meaning |\n|---|---|---|---|\n" + "".join(rows)]
    return "\n".join(parts)
