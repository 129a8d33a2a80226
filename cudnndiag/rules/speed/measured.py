"""Findings from measured times. The caller has verified whatever it passes as faster."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cudnndiag.core.results.evidence import Attempt, Case, Environment
from cudnndiag.core.results.finding import Alternative, Candidate, Finding
from cudnndiag.core.results.timing import Timing, is_really_faster, milliseconds, total
from cudnndiag.core.subjects import Problem
from cudnndiag.core.words import listing, plural, size
from cudnndiag.ops.registry import operation_of
from cudnndiag.rules.offers import fix_from


class TimedEngine(NamedTuple):
    """An engine, and how long it takes."""

    attempt: Attempt
    timing: Timing


class ChangedPass(NamedTuple):
    """What an alternative does to one pass. `candidate` is None where it leaves the pass as it is."""

    case: Case
    problem: Problem
    candidate: Candidate | None
    before: Timing
    after: Timing


def alternatives(problem: Problem, environment: Environment) -> list[Alternative]:
    found = operation_of(problem).speed.alternatives(problem, environment)
    if problem.workspace_limit is not None:
        candidate = Candidate(
            "allow more workspace",
            problem.but(workspace_limit=None),
            "take the heuristics' first result, whatever workspace it needs",
            "unset CUDNN_CONV_WSCAP_DBG, and leave more of the GPU's memory free",
        )
        cause = f"the workspace limit of {size(problem.workspace_limit)} makes the layer slow"
        found.append(Alternative("slow-workspace", cause, candidate))
    return found


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio >= 10 else f"{ratio:.1f} times"


def _in_all(saving: float, counts: int) -> list[str]:
    return [f"Over {plural(counts, 'execution')}, that would save {milliseconds(saving)}."] if counts > 1 else []


def slow_engine(
    case: Case,
    problem: Problem,
    used: TimedEngine,
    faster: TimedEngine,
    rank: int | None,
    wrong: Sequence[Attempt],
    context: Sequence[str],
) -> Finding:
    """`wrong` are those that are at least about as fast, and failed their check."""
    operation, best = operation_of(problem), faster.attempt
    before, after = used.timing.median_ms, faster.timing.median_ms
    old, new = used.attempt.label(problem.pass_), best.label(problem.pass_)
    only_knobs = best.id == used.attempt.id
    pinned = problem.with_own_workspace().through(faster.timing.api, best.id, best.knobs)
    call = pinned.how_to_pin
    if best.knobs:
        call += f", with the knobs {listing(f'{name}={value}' for name, value in best.knobs)}"
    change = f"give {new} other knobs" if only_knobs else f"use {new}"
    candidate = Candidate(f"{change}, which is {_times(before / after)} as fast", pinned, call)
    if operation.engine_choice:
        candidate = operation.engine_choice.tuning(problem, candidate, used.attempt, best, rank)
    saving = (before - after) * case.timing_counts
    details = _in_all(saving, case.timing_counts)
    if faster.timing.workspace > used.timing.workspace:
        details.append(f"It needs {size(faster.timing.workspace)} of workspace, against {size(used.timing.workspace)}.")
    if used.attempt.deterministic and not best.deterministic:
        details.append("It is not deterministic, so the rounding may vary from run to run.")
    if wrong:
        candidate = replace(candidate, pytorch=None, jax=None)
        names = listing(dict.fromkeys(each.label(problem.pass_) for each in wrong))
        details.append(f"Do not turn autotuning on for this: it could pick {names}, which failed its check here.")
    elif candidate.pytorch:
        details.append("Autotuning applies to every layer, and can pick any engine: check yours with --all.")
    message = (
        f"the {operation.pass_title(problem)} takes {milliseconds(before)} with {old}, "
        f"and {milliseconds(after)} with {'other knobs' if only_knobs else new}"
    )
    fix = replace(fix_from([candidate], "executed", context), speedup=round(before / after, 2))
    return Finding("slow-engine", message, details, "warning", cases=[case], fixes=[fix], saving_ms=saving)


def of_every_attempt(case: Case, context: Sequence[str]) -> list[Finding]:
    """From the times that --all takes of each engine."""
    problem = case.conv
    if not isinstance(problem, Problem):
        return []
    runs = [
        TimedEngine(each, Timing(each.time_ms, 0, problem.framework_api, each.id, each.knobs, each.workspace or 0))
        for each in case.attempts
        if each.time_ms and each.api == problem.framework_api and not each.step and not each.blocked
    ]
    used = next((run for run in runs if run.attempt.picked and run.attempt.verified), None)
    # Frameworks pass over an engine that rounds its inputs to a narrower type.
    right = [run for run in runs if run.attempt.verified and "DOWN_CONVERT_INPUTS" not in run.attempt.notes]
    best = min(right, key=lambda run: run.timing.median_ms, default=None)
    if used is None or best is None or not is_really_faster(best.timing, used.timing):
        return []
    wrong = [run.attempt for run in runs if run.attempt.outcome == "wrong" and rivals(run.timing, best.timing)]
    return [slow_engine(case, problem, used, best, None, wrong, context)]


def rivals(timing: Timing, best: Timing) -> bool:
    """Whether autotuning, which times each engine only briefly, could take it for the best."""
    return timing.median_ms < 1.15 * best.median_ms


def together(timed: Sequence[tuple[Case, Timing]]) -> Timing:
    """One step of a layer. A pass that runs more rarely than the others counts for less."""
    most = max(case.timing_counts for case, _ in timed)
    shares = [(case.timing_counts / most, timing) for case, timing in timed]
    return total([Timing(share * each.median_ms, share * each.spread_ms) for share, each in shares])


def slow_layer(
    alternative: Alternative,
    changes: Sequence[ChangedPass],
    conversion: Timing | None,
    loss_in_training: float | None,
    context: Sequence[str],
) -> Finding:
    """What qualifies the gain goes into the fix's summary, which even the shortest report shows."""
    before = together([(each.case, each.before) for each in changes]).median_ms
    after = together([(each.case, each.after) for each in changes]).median_ms
    counts = max(each.case.timing_counts for each in changes)
    details, gain = _in_all((before - after) * counts, counts), f"{_times(before / after)} as fast"
    if len(changes) > 1:
        passes = (
            f"{operation_of(each.problem).pass_title(each.problem)} {milliseconds(each.before.median_ms)} to "
            f"{milliseconds(each.after.median_ms)}"
            for each in changes
        )
        details.append(f"The passes change so: {', '.join(passes)}.")
    if alternative.copies:
        # The gradients are converted as well, on their way back.
        cost = conversion.median_ms * min(2, len(changes)) if conversion else None
        details.insert(0, _converting(cost, before - after))
        gain += f", not counting {milliseconds(cost) if cost else 'the time'} to convert"
    if loss_in_training:
        details.insert(0, f"With its gradients, the layer would get {milliseconds(loss_in_training)} slower.")
        gain += ", for inference only"
    if (needed := max(each.after.workspace for each in changes)) and alternative.code == "slow-workspace":
        details.append(f"It then needs {size(needed)} of workspace.")
    details += filter(None, [alternative.remark])
    fix = fix_from([each.candidate for each in changes if each.candidate], "executed", context)
    fix = replace(fix, summary=f"{fix.summary} ({gain})", speedup=round(before / after, 2))
    return Finding(
        alternative.code,
        f"{alternative.cause}: {milliseconds(before)}, against {milliseconds(after)}",
        details,
        "warning",
        cases=[each.case for each in changes],
        fixes=[fix],
        saving_ms=(before - after) * counts,
    )


def _converting(cost: float | None, gain: float) -> str:
    if cost is None:
        return "Converting the tensors on each call costs time as well, which could not be measured."
    taken = f"Converting the tensors on each call takes {milliseconds(cost)}"
    if cost < gain:
        return f"{taken}, which leaves a gain of {milliseconds(gain - cost)} if only this layer changes."
    return f"{taken}, so this pays only if the layers around it change too."
