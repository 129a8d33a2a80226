"""The wording that the text, Markdown and JUnit reports share."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from cudnndiag.model.command import command_of, layer_key
from cudnndiag.model.conv import Conv
from cudnndiag.model.evidence import ENGINE_SEARCH, Attempt, Case, Environment
from cudnndiag.model.finding import Finding, Fix
from cudnndiag.model.report import Report
from cudnndiag.model.status import PREFIX
from cudnndiag.model.words import commas, plural, shorten, size

Rows = list[list[str]]
_PROOFS = {"executed": "ran on this GPU", "predicted": "predicted, not run", "untested": "not tested"}
_OUTCOMES = {"predicted": "predicted to run", "wrong": "WRONG", "crashed": "CRASHED", "timeout": "TIMED OUT"}


def environment_lines(environment: Environment) -> Iterator[str]:
    parts = []
    if environment.cudnn_version:
        built = f" (CUDA {environment.cuda_version} build)" if environment.cuda_version else ""
        parts.append(f"cuDNN {environment.cudnn_version}{built}")
    if environment.gpu or environment.sm:
        sm = f"sm{environment.sm}" if environment.sm else ""
        gpu = (
            f"{environment.gpu} ({sm})"
            if environment.gpu and sm and sm not in environment.gpu
            else environment.gpu or sm
        )
        parts.append(f"target {gpu}" if environment.target else gpu)
    if environment.driver_version:
        parts.append(f"driver for CUDA {environment.driver_version}")
    if parts:
        yield ", ".join(parts)
    folders: dict[str, list[str]] = {}
    for file in map(PurePath, environment.libraries):
        folders.setdefault(str(file.parent), []).append(file.name)
    for folder, names in folders.items():
        main = next((name for name in names if name.startswith("libcudnn.")), None)
        parts = [name.split(".")[0].removeprefix("libcudnn_") for name in names if name.startswith("libcudnn_")]
        others = [name for name in names if name != main and not (main and name.startswith("libcudnn_"))]
        named = [f"{main} (with {', '.join(parts)})" if parts else main] if main else []
        yield f"loaded from {folder}: {', '.join([*named, *others])}"


def layer_line(case: Case) -> str:
    conv = case.conv
    shapes = {"x": conv.x, "w": conv.w, "y": conv.y}
    if isinstance(conv, Conv) and conv.transposed:
        shapes = {"transposed: input": conv.y, "filter": conv.w, "output": conv.x}
    words = [f"{name} [{commas(shape)}]" for name, shape in shapes.items() if shape]
    words += [getattr(conv, name) for name in ("dtype", "layout") if getattr(conv, name) and name not in case.assumed]
    for name, default in (("pad", 0), ("stride", 1), ("dilation", 1)):
        if (values := getattr(conv, name)) and set(values) != {default}:
            words.append(f"{name} {commas(values)}")
    if conv.post_pad and conv.post_pad != conv.pad:
        words.append(f"post-pad {commas(conv.post_pad)}")
    if conv.groups not in (None, 1):
        words.append(f"groups {conv.groups}")
    label = "smallest" if case.minimized else case.name and shorten(case.name, 100)
    return (f"{label}: " if label else "") + ("  ".join(words) or "sizes not shown")


def pass_name(case: Case) -> str:
    if "pass_" in case.assumed or case.conv.pass_ is None:
        return "pass?"
    return case.conv.layer_pass if isinstance(case.conv, Conv) else case.conv.pass_


def layers(cases: list[Case]) -> list[list[Case]]:
    grouped: dict[object, list[Case]] = {}
    for case in cases:
        grouped.setdefault(layer_line(case), []).append(case)
    return list(grouped.values())


def commands(cases: list[Case]) -> list[str]:
    """One for each layer, where the cases' own commands differ in nothing but their pass."""
    joined: dict[tuple[Conv, str], list[Conv]] = {}
    whole = [case.command for case in cases if case.command and "pass_" in case.assumed]
    for case in cases:
        if case.command and isinstance(case.conv, Conv) and case.command not in whole:
            context = case.command.removeprefix(command_of([case.conv]))
            joined.setdefault((layer_key(case.conv), context), []).append(case.conv)
    return whole + [command_of(convs) + context for (_, context), convs in joined.items()]


def outcome_word(attempt: Attempt) -> str:
    word = _OUTCOMES.get(attempt.outcome, attempt.outcome)
    if attempt.outcome == "ok" and not attempt.verified:
        return "ran"
    if attempt.by == "rules":
        return "unknown" if attempt.outcome == "skipped" else f"{word} (by rules)"
    return word


def pass_line(case: Case, versions: bool) -> str:
    """How one pass fared, in a few words for each API."""
    groups: dict[str, list[Attempt]] = {}
    for attempt in case.attempts:
        source = (
            ("logged" if attempt.logged else "here") if case.replay else attempt.cudnn_version if versions else None
        )
        label = " ".join(filter(None, (source, attempt.api)))
        groups.setdefault(label, []).append(attempt)
    parts = []
    for label, attempts in groups.items():
        by_word: dict[str, list[Attempt]] = {}
        for attempt in attempts:
            by_word.setdefault(outcome_word(attempt), []).append(attempt)
        told = [_told(case, word, alike, len(by_word) == 1) for word, alike in by_word.items()]
        parts.append((f"{label}: " if label else "") + ", ".join(told))
    if case.executions > len(case.attempts):
        parts.append(plural(case.executions, "execution"))
    return "; ".join([*parts, *filter(None, [case.replay])]) or "not executed"


def _told(case: Case, word: str, attempts: list[Attempt], alone: bool) -> str:
    named = [attempt for attempt in attempts if attempt.id is not None or attempt.step]
    if not named or (alone and word == "refused" and len(attempts) > 1):
        return word
    if len(named) > 2:
        return f"{len(named)} {'algorithms' if named[-1].api == 'legacy' else 'engines'} {word}"
    return " and ".join(dict.fromkeys(attempt.label(case.conv.pass_) for attempt in named)) + f" {word}"


def _standing(attempt: Attempt) -> str:
    if attempt.blocked and attempt.outcome not in ("refused", "skipped"):
        return "the first choice, but PyTorch blocks it" if attempt.first_choice else "PyTorch blocks it"
    return "a framework's pick" if attempt.picked else ""


def attempt_rows(case: Case, versions: bool) -> Rows:
    rows = [["cuDNN", "", "outcome", "error", "workspace", "time", "deterministic", "remark"]]
    for attempt in sorted(case.attempts, key=lambda each: (each.api != "legacy", (each.id or 0) * versions)):
        check, ran = attempt.check, attempt.outcome in ("ok", "wrong", "predicted") and attempt.by == "cudnn"
        remark = attempt.reason or attempt.unchecked or (attempt.status or "").removeprefix(PREFIX)
        if attempt.shortage:
            remark = f"needs {size(attempt.shortage.needed)}, has {size(attempt.shortage.available)}"
        rows.append(
            [
                attempt.cudnn_version or "",
                attempt.label(case.conv.pass_),
                outcome_word(attempt),
                "" if check is None else "NaN" if check.nan or check.unwritten else f"{check.max_error:.3g}",
                "" if attempt.workspace is None else size(attempt.workspace),
                "" if attempt.time_ms is None else f"{attempt.time_ms:.3f} ms",
                ("yes" if attempt.deterministic else "no") if ran else "",
                _standing(attempt) or ("" if ran else shorten(remark, 70)),
            ]
        )
    return rows if versions else [row[1:] for row in rows]


def section_rows(entries: list[dict[str, Any]]) -> Rows:
    columns = list(dict.fromkeys(key for entry in entries for key in entry))

    def cell(value: object) -> str:
        return "" if value is None else ("yes" if value else "no") if isinstance(value, bool) else str(value)

    return [
        [name.replace("_", " ") for name in columns],
        *([cell(entry.get(name)) for name in columns] for entry in entries),
    ]


def evidence_line(finding: Finding) -> str | None:
    if finding.call == ENGINE_SEARCH:
        said = "the heuristics offered no engine"
    else:
        said = " from ".join(filter(None, (finding.status, finding.call)))
    if finding.call and not finding.call.startswith("cudnn"):
        said = finding.status or ""
    if not said or (finding.status or "").endswith("SUCCESS"):
        return f"reported: {finding.reason}" if finding.reason else None
    return f"cuDNN: {said}" + (f" ({shorten(finding.reason, 200)})" if finding.reason else "")


def headline(finding: Finding) -> str:
    return finding.message + (f" ({finding.count:,} times)" if finding.count > 1 else "")


def fix_title(fix: Fix, finding: Finding) -> str:
    if fix.proof == "untested" and not fix.cudnn_call:
        return "next" if "cudnndiag " in (fix.command or "") or fix.command == "nvidia-smi" else "repair"
    return f"fix ({_PROOFS[fix.proof]}{'; changes the layer' * fix.changes_layer})"


def fix_notes(fix: Fix) -> list[tuple[str, str]]:
    notes = {"cuDNN": fix.cudnn_call, "PyTorch": fix.pytorch}
    return [(label, str(text)) for label, text in notes.items() if text]


def concerned(report: Report, finding: Finding) -> list[Case]:
    """The cases to name under a finding: none where the report has a single layer."""
    own = [case for case in report.convolutions if not case.minimized]
    lone = (report.command or "").startswith("cudnndiag conv") and all(
        layer_line(case) == layer_line(own[0]) for case in own
    )
    return [] if lone else [report.convolutions[index] for index in finding.convolutions]


def _needs_attention(case: Case) -> bool:
    if case.expected:
        return bool(case.attempts) and not case.as_expected and not case.in_baseline
    return case.verdict != "ok"


def shown_layers(report: Report, most: int) -> tuple[list[list[Case]], int]:
    """The layers to list, and how many are left out. Of many, only those that need attention are listed."""
    every = layers(report.convolutions)
    if len(every) <= most:
        return every, 0
    notable = [layer for layer in every if any(map(_needs_attention, layer))]
    notable.sort(key=lambda layer: all(case.verdict != "failed" for case in layer))
    listed = notable[:most] if notable or report.evidence != "log" else every[:most]
    return listed, len(every) - len(listed)
