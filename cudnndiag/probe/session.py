"""One cuDNN on one real or described GPU: runs convolutions, and judges what the worker measured."""

from dataclasses import fields, replace
from functools import cached_property
from os import PathLike
from types import TracebackType
from typing import Self

from cudnndiag.install import locate
from cudnndiag.model.conv import Conv, as_tuples
from cudnndiag.model.errors import InputError
from cudnndiag.model.evidence import FAULTS, RUNS, Attempt, Case, Check, Environment, Example, Shortage, Stray
from cudnndiag.model.finding import Finding
from cudnndiag.model.settings import Settings
from cudnndiag.model.target import DEFAULT_TARGET, load_target, target_names
from cudnndiag.probe.child import Event
from cudnndiag.probe.worker import Worker
from cudnndiag.rules import numerics, predict, startup
from cudnndiag.rules.diagnose import verdict_of


def worker_settings(settings: Settings, copy: locate.Copy | None, python: locate.Interpreter) -> Event:
    # The default copy is left to load as it would in the user's program, so that a mix-up shows.
    parts = locate.sub_libraries(copy) if copy and settings.cudnn else {}
    return {
        "library": str(copy.library) if copy else None,
        "preload": [str(file) for name, file in parts.items() if not name.startswith("adv")],
        "companions": [str(file) for file in locate.companions(copy, python)] if copy else [],
        # Until it is told otherwise, cuDNN's CUDA runtime would turn to the first GPU.
        "load_ahead": copy is not None and settings.target is None and settings.device == 0,
        "device": settings.device,
        "target": load_target(settings.target or DEFAULT_TARGET).description,
        "target_named": settings.target is not None,
    }


def check_settings(settings: Settings) -> None:
    """Raises what a session would, for a command that opens one only after long work."""
    locate.interpreter(settings.python)
    load_target(settings.target or DEFAULT_TARGET)
    if settings.cudnn:
        locate.named_copy(settings.cudnn)


class Session:
    """The child starts at once, and loads its libraries while the parent does other things."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.python = locate.interpreter(settings.python)
        self.copy = locate.named_copy(settings.cudnn) if settings.cudnn else locate.default_copy(self.python)
        self.worker = Worker(worker_settings(settings, self.copy, self.python), settings.timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.worker.close()

    @cached_property
    def _start(self) -> Event:
        ready = self.worker.ready()
        failure = ready.get("failure", {})
        if failure.get("stage") == "device":
            raise InputError(failure["message"])
        if failure.get("stage") == "target" and self.settings.target not in (None, *target_names()):
            raise InputError(f"cuDNN does not accept the device that {self.settings.target} describes.")
        return ready

    @property
    def on_gpu(self) -> bool:
        return bool(self._start["facts"].get("real_gpu"))

    @cached_property
    def environment(self) -> Environment:
        facts = self._start["facts"]
        environment = Environment(
            **{field.name: facts[field.name] for field in fields(Environment) if field.name in facts}
        )
        if not self.on_gpu and environment.gpu:
            target = load_target(self.settings.target or DEFAULT_TARGET)
            environment.target, environment.target_approximate = target.name, target.approximate
        return environment

    @cached_property
    def failure(self) -> Finding | None:
        """Why nothing can be run at all."""
        if "failure" in self._start:
            return startup.failure(self._start["failure"], self.environment, self.copy and self.copy.library)
        return startup.no_cudnn(self.python.executable) if self.on_gpu and self.copy is None else None

    def note_libraries(self) -> None:
        """cuDNN loads its parts on first use, so the list is complete only after the work."""
        if self.copy:
            self.environment.libraries = self.worker.ask("libraries").get("libraries", self.environment.libraries)

    def save_trace(self, path: str | PathLike[str] | None, append: bool = False) -> None:
        try:
            if path is not None:
                with open(path, "ab" if append else "wb") as destination:
                    self.worker.save_trace(destination)
        except OSError as error:
            raise InputError(f"the log cannot be saved as {path}: {error.strerror}.") from None

    def run(self, conv: Conv, every: bool = False, timed: bool = False, traced: bool = False) -> Case:
        case = Case(conv)
        for api in conv.apis:
            if self.copy is None:
                case.attempts.append(predict.by_rules(conv, api, self.environment))
                continue
            request = {"conv": conv.to_message(), "api": api, "every": every, "timed": timed, "traced": traced}
            attempts = [self._attempt(conv, api, event) for event in self.worker.attempts(request)]
            case.attempts += _relevant(attempts, every)
        case.verdict = verdict_of(case)
        case.executions = sum(not attempt.step for attempt in case.having("ok", *FAULTS)) if self.on_gpu else 0
        return case

    def _attempt(self, conv: Conv, api: str, event: Event) -> Attempt:
        if event["outcome"] == "accepted":
            return predict.by_rules(conv, api, self.environment)
        known = {field.name: as_tuples(event[field.name]) for field in fields(Attempt) if field.name in event}
        attempt = Attempt(api, cudnn_version=self.environment.cudnn_version, **known)
        if attempt.id is None and not attempt.step:
            attempt = replace(attempt, id=conv.pinned)
        if attempt.shortage:
            return replace(attempt, shortage=Shortage(*attempt.shortage))
        if attempt.outcome == "ran":
            return _judged(conv, attempt, event.get("check"))
        if attempt.outcome == "built":
            attempt = replace(attempt, outcome="predicted")
        return attempt if self.on_gpu else predict.amended(conv, attempt)


def _judged(conv: Conv, attempt: Attempt, measured: Event | None) -> Attempt:
    if measured is None:
        return replace(attempt, outcome="ok")
    check = Check(**{name: as_tuples(value) for name, value in measured.items()})
    check = replace(
        check, example=check.example and Example(*check.example), strays=tuple(Stray(*stray) for stray in check.strays)
    )
    if numerics.is_wrong(conv, check):
        return replace(attempt, outcome="wrong", check=check)
    return replace(attempt, outcome="ok", check=check, unchecked=numerics.why_unchecked(conv, check))


def _relevant(attempts: list[Attempt], every: bool) -> list[Attempt]:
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
