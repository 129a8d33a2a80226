"""Judges what the worker measured, and keeps the attempts that are worth reporting."""

from dataclasses import fields, replace

from cudnndiag.model.blocks import pytorch_blocks
from cudnndiag.model.conv import Conv, as_tuples
from cudnndiag.model.evidence import FAULTS, RUNS, Attempt, Check, Environment, Example, Shortage, Stray
from cudnndiag.model.status import version_tuple
from cudnndiag.probe.child import Event
from cudnndiag.rules import numerics, predict


def attempt_of(event: Event, conv: Conv, api: str, environment: Environment, on_gpu: bool) -> Attempt:
    if event["outcome"] == "accepted":
        return predict.by_rules(conv, api, environment)
    known = {field.name: as_tuples(event[field.name]) for field in fields(Attempt) if field.name in event}
    attempt = Attempt(api, cudnn_version=environment.cudnn_version, **known)
    if attempt.id is None and not attempt.step:
        attempt = replace(attempt, id=conv.pinned)
    if api == "graph" and environment.cudnn_version:
        version = _version_number(environment.cudnn_version)
        attempt = replace(attempt, blocked=pytorch_blocks(conv, attempt.id, version, environment.sm))
    if attempt.shortage:
        return replace(attempt, shortage=Shortage(*attempt.shortage))
    if attempt.outcome == "ran":
        return _judged(conv, attempt, event.get("check"))
    if attempt.outcome == "built":
        attempt = replace(attempt, outcome="predicted")
    return attempt if on_gpu else predict.amended(conv, attempt)


def _version_number(text: str) -> int:
    major, minor, patch = version_tuple(text)
    return major * (10000 if major >= 9 else 1000) + minor * 100 + patch


def _judged(conv: Conv, attempt: Attempt, measured: Event | None) -> Attempt:
    if measured is None:
        return replace(attempt, outcome="ok", unchecked=attempt.unchecked or "the worker sent no comparison")
    check = Check(**{name: as_tuples(value) for name, value in measured.items()})
    check = replace(
        check, example=check.example and Example(*check.example), strays=tuple(Stray(*stray) for stray in check.strays)
    )
    if numerics.is_wrong(conv, check):
        return replace(attempt, outcome="wrong", check=check)
    return replace(attempt, outcome="ok", check=check, unchecked=numerics.why_unchecked(conv, check))


def relevant(attempts: list[Attempt], every: bool) -> list[Attempt]:
    """One attempt for each algorithm or engine. Without `every`, refusals on the way to a success are no news."""
    by_id: dict[tuple[str | None, int | None], Attempt] = {}
    for attempt in attempts:
        earlier = by_id.get((attempt.step, attempt.id))
        if earlier is None or (earlier.outcome in ("refused", "skipped") and attempt.outcome != "refused"):
            by_id[attempt.step, attempt.id] = attempt
    kept = list(by_id.values())
    ran = [attempt for attempt in kept if attempt.outcome in RUNS + FAULTS and not attempt.step]
    # Where PyTorch blocks the first choice, XLA and C programs still take it, so both are reported.
    first = next(iter(ran), None)
    picked = next((attempt for attempt in ran if not attempt.blocked), None)
    return [
        attempt if attempt.id is None else replace(attempt, picked=attempt is picked, first_choice=attempt is first)
        for attempt in kept
        if every or not ran or attempt in ran or attempt.step
    ]
