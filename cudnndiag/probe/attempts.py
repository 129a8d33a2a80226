"""Judges what the worker measured, and keeps the attempts that are worth reporting."""

from dataclasses import fields, replace

from cudnndiag.model.conv import Conv, as_tuples
from cudnndiag.model.evidence import FAULTS, RUNS, Attempt, Check, Environment, Example, Shortage, Stray
from cudnndiag.probe.child import Event
from cudnndiag.rules import numerics, predict


def attempt_of(event: Event, conv: Conv, api: str, environment: Environment, on_gpu: bool) -> Attempt:
    if event["outcome"] == "accepted":
        return predict.by_rules(conv, api, environment)
    known = {field.name: as_tuples(event[field.name]) for field in fields(Attempt) if field.name in event}
    attempt = Attempt(api, cudnn_version=environment.cudnn_version, **known)
    if attempt.id is None and not attempt.step:
        attempt = replace(attempt, id=conv.pinned)
    if attempt.shortage:
        return replace(attempt, shortage=Shortage(*attempt.shortage))
    if attempt.outcome == "ran":
        return _judged(conv, attempt, event.get("check"))
    if attempt.outcome == "built":
        attempt = replace(attempt, outcome="predicted")
    return attempt if on_gpu else predict.amended(conv, attempt)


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
    picked = next((attempt for attempt in kept if attempt.outcome in RUNS + FAULTS and not attempt.step), None)
    return [
        replace(attempt, picked=True) if attempt is picked and attempt.id is not None else attempt
        for attempt in kept
        if every or picked is None or attempt is picked or attempt.step
    ]
