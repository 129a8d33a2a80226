"""Diagnoses a program that was watched, and replays its operations."""

import re
import shlex
import shutil
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from cudnndiag.commands.conclude import conclude
from cudnndiag.core.errors import InputError
from cudnndiag.core.results.diagnosis import Diagnosis, Progress
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.results.verdict import verdict_of
from cudnndiag.core.settings import Settings, words_of
from cudnndiag.core.words import switches
from cudnndiag.install import locate, system
from cudnndiag.live.examine import blamed
from cudnndiag.live.replay import Depth, failing, replay, replayable, verifiable
from cudnndiag.live.session import Session
from cudnndiag.live.speed.search import add_speed
from cudnndiag.live.workers.child import signal_name
from cudnndiag.render.report import Report
from cudnndiag.render.secrets import words_without_secrets
from cudnndiag.rules.offers import add_next_steps
from cudnndiag.rules.programs.exits import without_survived_errors
from cudnndiag.rules.programs.own_tensors import weigh_own_values
from cudnndiag.rules.texts.logged import diagnose_text
from cudnndiag.watch.mappings import mixed_installations
from cudnndiag.watch.watching import Watched

_PYTHON = re.compile(r"python[\d.]*(\.exe)?")


def _is_our_python(name: str) -> bool:
    """An environment has several names for its Python, and environments may share one file."""
    found, ours = shutil.which(name), Path(sys.executable)
    return found is not None and Path(found).absolute().parent == ours.parent and ours.samefile(found)


def _its_settings(watched: Watched, settings: Settings) -> Settings:
    """The cuDNN that the program loaded, unless the user named another."""
    if settings.cudnn or settings.python:
        return settings
    python = watched.words[0] if _PYTHON.fullmatch(Path(watched.words[0]).name) else None
    # The parts do the work, and the search path may have taken them from elsewhere than the dispatcher.
    parts = sorted((file for file in watched.libraries if "libcudnn" in file), key=lambda file: "libcudnn." in file)
    folder = next((Path(file).parent for file in parts if locate.dispatcher_in(Path(file).parent)), None)
    usual = locate.default_copy(locate.interpreter(python))
    if folder and usual and usual.folder.resolve() == folder:
        folder = None  # printed commands need not name it, and it loads as the program loaded it
    own = python is None or _is_our_python(python)
    return replace(settings, cudnn=str(folder) if folder else None, python=None if own else python)


def _diagnosis_of_program(watched: Watched) -> Diagnosis:
    observed, ending = watched.observed, None
    if watched.code:
        how = f"was ended by {signal_name(-watched.code)}" if watched.code < 0 else f"exited with {watched.code}"
        ending = f"the program {how}"
    known: list[Finding] = []
    if not watched.code:
        observed, known = without_survived_errors(observed, watched.processes)
    known += [finding for files in watched.mappings.by_process.values() for finding in mixed_installations(files)]
    diagnosis = diagnose_text(observed, of_program=True, ending=ending, known=known)
    if ending:
        diagnosis.notices.insert(0, f"T{ending[1:]}.")
    return diagnosis


def _describe_machine(environment: Environment, watched: Watched) -> None:
    """The program ran here. What it says of itself counts first, since it may have run in a container."""
    here = Environment()
    system.describe_machine(here, has_gpu=bool(watched.libraries or environment.sm))
    environment.driver_release = environment.driver_release or here.driver_release
    environment.operating_system = environment.operating_system or here.operating_system
    if pytorch := watched.observed.hooked.pytorch:
        environment.frameworks["PyTorch"] = pytorch
    if not environment.frameworks and _PYTHON.fullmatch(Path(watched.words[0]).name):
        with suppress(InputError):
            python = locate.interpreter(None if _is_our_python(watched.words[0]) else watched.words[0])
            environment.frameworks = system.installed_frameworks(python.folders)


def _session(watched: Watched, settings: Settings) -> Session:
    """On the program's own GPU unless the user named one, since on a shared machine the first may be someone else's."""
    settings = _its_settings(watched, settings)
    if watched.observed.device and not settings.device and settings.target is None:
        with ExitStack() as cleanup, suppress(InputError):  # a launcher may have shown the program other GPUs than us
            session = cleanup.enter_context(Session(replace(settings, device=watched.observed.device)))
            if session.on_gpu:
                cleanup.pop_all()
                return session
    return Session(settings)


def _replay_unasked(diagnosis: Diagnosis, watched: Watched, session: Session, progress: Progress) -> None:
    chosen, healthy = failing(diagnosis), [] if watched.was_signalled else verifiable(diagnosis)
    if healthy and session.on_gpu and session.failure:
        diagnosis.notices.append(f"Nothing could be verified by a replay: {session.failure.message}.")
    elif healthy and session.on_gpu:
        chosen += healthy
    if chosen:
        replay(diagnosis, chosen, session, progress, Depth.USED_ENGINES)


def _examine(diagnosis: Diagnosis, watched: Watched, session: Session, progress: Progress, depth: Depth | None) -> None:
    try:
        if depth is Depth.USED_ENGINES:
            _replay_unasked(diagnosis, watched, session, progress)
        elif depth:
            replay(diagnosis, replayable(diagnosis), session, progress, depth)
        leading, had_failed = diagnosis.findings[:1], verdict_of(diagnosis) == "failed"
        if not diagnosis.interrupted:
            diagnosis.findings = blamed(diagnosis.findings, session, of_program=True)
        diagnosis.blames_installation = had_failed and diagnosis.findings[:1] != leading
    except KeyboardInterrupt:
        diagnosis.interrupted = True


def diagnose_watched(
    watched: Watched,
    settings: Settings,
    depth: Depth | None,
    progress: Progress,
    speed: bool = False,
    budget: float | None = None,
) -> Report:
    """`depth` is None for no replay at all."""
    if watched.fault:
        raise watched.fault
    diagnosis, hooked = _diagnosis_of_program(watched), watched.observed.hooked
    diagnosis.environment.libraries = sorted(watched.libraries)
    _describe_machine(diagnosis.environment, watched)
    given = {
        "--verify": hooked.verifying,
        "--no-hooks": not watched.hooks,
        "--no-replay": depth is None,
        "--replay": depth is Depth.LOGGED_ENGINES,
        "--all": depth is Depth.EVERY_ENGINE,
        "--speed": speed,
    }
    flags = switches(given) + words_of([settings])
    diagnosis.command = " ".join(["cudnndiag run", *flags, "--", shlex.join(words_without_secrets(watched.words))])
    if settings.cudnn or settings.python:
        diagnosis.notices.append(
            f"{'--cudnn' if settings.cudnn else '--python'} did not change the program's cuDNN: it chooses only the "
            "one that replays its operations. To change the program's, install that version in its environment."
        )
    if verdict_of(diagnosis) == "failed" or (depth and replayable(diagnosis)):
        with _session(watched, settings) as session:
            _examine(diagnosis, watched, session, progress, depth)
    if hooked.verifying:
        weigh_own_values(diagnosis, hooked)
    if speed:
        with _session(watched, settings) as session:
            add_speed(diagnosis, session, budget, progress, of_program=True)
    add_next_steps(diagnosis)
    return conclude(diagnosis)
