"""What changed from one cuDNN's report to another's."""

from collections.abc import Iterator
from typing import Literal

from cudnndiag.core.results.comparison import KINDS, Change, Comparison, Kind
from cudnndiag.core.results.evidence import FAULTS, Attempt, Case, Environment
from cudnndiag.core.results.report import Report
from cudnndiag.core.results.timing import Timing, is_really_faster, milliseconds
from cudnndiag.core.words import listing
from cudnndiag.rules.attempts.known_faults import faults_of

_State = Literal["faulty", "works", "refused"]
_FAULT_WORDS = {"wrong": "gives wrong values", "crashed": "crashes", "timeout": "hangs"}


def comparison(before: Report, after: Report, names: tuple[str, str]) -> Comparison:
    """The reports have their cases in the same order."""
    result, total = Comparison(*names), [0.0, 0.0]
    for old, new in zip(before.cases, after.cases, strict=False):
        if old.subject != new.subject:
            continue
        result.changes += _of_case(old, new)
        result.compared += "undetermined" not in (old.verdict, new.verdict)
        if old.timing and new.timing:
            result.changes += _of_time(new, old.timing, new.timing)
            result.timed += 1
            total[0] += old.timing.median_ms * old.timing_counts
            total[1] += new.timing.median_ms * new.timing_counts
    result.not_compared = max(len(before.cases), len(after.cases)) - result.compared
    result.total_ms = (total[0], total[1]) if result.timed else None
    result.changes += _of_known_faults(before.environment, after.environment)
    result.changes.sort(key=lambda change: KINDS.index(change.kind))
    return result


def _state(attempts: list[Attempt]) -> _State | None:
    """None where nothing was established."""
    if any(each.outcome in FAULTS for each in attempts):
        return "faulty"
    own = [each for each in attempts if not each.step]
    if any(each.verified or each.outcome == "predicted" for each in own):
        return "works"
    return "refused" if own and all(each.outcome == "refused" for each in own) else None


def _faults(attempts: list[Attempt], pass_: str | None) -> dict[tuple[object, ...], str]:
    return {
        (each.id, each.step, each.outcome): f"{each.label(pass_)} {_FAULT_WORDS[each.outcome]}"
        for each in attempts
        if each.outcome in FAULTS
    }


def _of_case(old: Case, new: Case) -> Iterator[Change]:
    """Each API is compared apart, since a program uses only one of them."""
    found: dict[Kind, list[str]] = {}
    for api in dict.fromkeys(each.api for each in (*old.attempts, *new.attempts)):
        sides = [[each for each in case.attempts if each.api == api] for case in (old, new)]
        was, now = map(_state, sides)
        old_faults, new_faults = (_faults(side, new.subject.pass_) for side in sides)
        gained = [words for key, words in new_faults.items() if key not in old_faults]
        if gained and was:
            found.setdefault("newly-wrong", []).extend(gained)
        elif now == "refused" and was in ("works", "faulty"):
            found.setdefault("newly-refused", []).append(f"the {api} API refuses it")
        elif now == "works" and was == "faulty":
            found.setdefault("fixed", []).extend(f"before, {words}" for words in old_faults.values())
        elif now == "works" and was == "refused":
            found.setdefault("fixed", []).append(f"the {api} API now takes it")
    if not found and (old.verdict, new.verdict) == ("ok", "failed"):
        found["newly-refused"] = ["a call that it needs is refused"]
    if not found and (old.verdict, new.verdict) == ("failed", "ok"):
        found["fixed"] = ["it no longer fails"]
    return (Change(kind, listing(parts), new) for kind, parts in found.items())


def time_change(before: Timing, after: Timing) -> str:
    def side(timing: Timing) -> str:
        return (
            f"{milliseconds(timing.median_ms)} ({'algorithm' if timing.api == 'legacy' else 'engine'} {timing.engine})"
        )

    return f"from {side(before)} to {side(after)}"


def _of_time(case: Case, before: Timing, after: Timing) -> Iterator[Change]:
    if is_really_faster(before, after):
        yield Change("slower", time_change(before, after), case, (before, after))
    elif is_really_faster(after, before):
        yield Change("faster", time_change(before, after), case, (before, after))


def _of_known_faults(before: Environment, after: Environment) -> Iterator[Change]:
    if before.cudnn_version and after.cudnn_version:
        old, new = (dict.fromkeys(fault["effect"] for fault in faults_of(each)) for each in (before, after))
        yield from (Change("new-known-fault", effect) for effect in new if effect not in old)
        yield from (Change("gone-known-fault", effect) for effect in old if effect not in new)
