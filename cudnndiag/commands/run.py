"""Diagnoses a program that was watched, and replays its operations."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from cudnndiag.core.errors import InputError
from cudnndiag.core.progress import Progress
from cudnndiag.core.quoting import shell_line, shell_path
from cudnndiag.core.results.diagnosis import Diagnosis, OfText, Reading
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Finding, errors_in, merged
from cudnndiag.core.results.verdict import verdict_of
from cudnndiag.core.settings import Settings, words_of
from cudnndiag.core.words import listing, switches
from cudnndiag.cures.dialects import SYSTEMS
from cudnndiag.install import hardware, locate, system
from cudnndiag.install.adoption import adoption
from cudnndiag.install.frameworks import JAX, PYTORCH
from cudnndiag.install.programs import PYTHON, is_our_python
from cudnndiag.live.determinism import nondeterminism
from cudnndiag.live.examine import blamed
from cudnndiag.live.replay import Depth, failing, replay, replayable, verifiable
from cudnndiag.live.session import Session
from cudnndiag.live.speed.search import add_speed
from cudnndiag.live.workers.child import how_it_ended
from cudnndiag.logs.hook_notes import Hooked
from cudnndiag.platform import host, names
from cudnndiag.render.secrets import words_without_secrets
from cudnndiag.rules.blame import blame_of
from cudnndiag.rules.programs.exits import without_survived_errors
from cudnndiag.rules.programs.own_tensors import verify_cases, weigh_own_values
from cudnndiag.rules.programs.suspects import lead_with_cures
from cudnndiag.rules.programs.swaps import disproof
from cudnndiag.rules.texts.answers.wording import word_for_the_reporter
from cudnndiag.rules.texts.logged import diagnose_text
from cudnndiag.watch.mappings import mixed_installations
from cudnndiag.watch.swap import Swap
from cudnndiag.watch.watching import Watched

_CHECKED_BY = (PYTORCH, JAX)


def _its_settings(watched: Watched, settings: Settings) -> Settings:
    """The cuDNN that the program loaded, unless the user named another."""
    if watched.swap and not settings.cudnn:
        return replace(settings, cudnn=watched.swap.name, python=watched.swap.program.other_python)
    if settings.cudnn or settings.python:
        return settings
    python = watched.words[0] if PYTHON.fullmatch(Path(watched.words[0]).name) else None
    # The parts do the work, and the search path may have taken them from elsewhere than the dispatcher.
    files = [file for file in map(Path, watched.libraries) if names.is_cudnn(file.name)]
    files.sort(key=lambda file: names.part_of(file.name) is None)
    folder = next((file.parent for file in files if locate.dispatcher_in(file.parent)), None)
    usual = locate.default_copy(locate.interpreter(python))
    if folder and usual and usual.folder.resolve() == folder:
        folder = None  # printed commands need not name it, and it loads as the program loaded it
    own = python is None or is_our_python(python)
    return replace(settings, cudnn=str(folder) if folder else None, python=None if own else python)


def _diagnosis_of_program(watched: Watched) -> Diagnosis:
    observed, ending = watched.observed, None
    if watched.code:
        ending = f"the program {how_it_ended(watched.code)}"
    known: list[Finding] = []
    if not watched.code:
        observed, known = without_survived_errors(observed, watched.processes)
    if not watched.swap:  # which has a proof of its own
        known += [finding for files in watched.mappings.by_process.values() for finding in mixed_installations(files)]
    shown = {"pytorch": True} if observed.hooked.pytorch else {}
    hints = observed.setup.hints - {*SYSTEMS, "cmd", "traced_on_windows", "traced_on_linux"}
    hints |= {hardware.this_system().name.lower(), host.shell()}
    hints |= {"python"} if observed.hooked.parents else set()
    setup = replace(
        observed.setup,
        dialects=observed.setup.dialects | shown,
        hints=hints,
        program=tuple(words_without_secrets(watched.words)),
    )
    diagnosis = diagnose_text(replace(observed, setup=setup), of_program=True, ending=ending, known=known)
    if ending:
        diagnosis.notices.insert(0, f"T{ending[1:]}.")
    elif watched.was_stopped:
        diagnosis.notices.insert(0, "The program was ended at the first bad value, as --stop asks.")
    return diagnosis


def _describe_machine(environment: Environment, watched: Watched) -> None:
    """The program ran here. What it says of itself counts first, since it may have run in a container."""
    here = Environment()
    system.describe_machine(here, has_gpu=bool(watched.libraries or environment.sm))
    environment.driver_release = environment.driver_release or here.driver_release
    environment.operating_system = environment.operating_system or here.operating_system
    if pytorch := watched.observed.hooked.pytorch:
        environment.frameworks["PyTorch"] = pytorch
    if not environment.frameworks and PYTHON.fullmatch(Path(watched.words[0]).name):
        with suppress(InputError):
            python = locate.interpreter(None if is_our_python(watched.words[0]) else watched.words[0])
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
        if not diagnosis.interrupted and not session.failure and verdict_of(diagnosis) != "failed":
            diagnosis.add(nondeterminism(diagnosis.cases, session))
        leading, had_failed = diagnosis.findings[:1], verdict_of(diagnosis) == "failed"
        if not diagnosis.interrupted:
            diagnosis.findings = blamed(
                diagnosis.findings, session, of_program=list(watched.libraries), is_swapped=bool(watched.swap)
            )
        diagnosis.blames_installation = had_failed and diagnosis.findings[:1] != leading
    except KeyboardInterrupt:
        diagnosis.interrupted = True


def diagnosis_so_far(hooked: Hooked) -> Diagnosis:
    """Of a program that still runs, from what `--verify` has found."""
    findings = merged(verify_cases(hooked, []))
    notices = ["The program was still running when this was written, so cuDNN's log had not been diagnosed."]
    return Diagnosis(OfText(Reading.FINDING, findings[0]), "log", findings=findings, notices=notices)


def point_to_fix(diagnosis: Diagnosis, watched: Watched) -> Diagnosis:
    errors = errors_in(diagnosis.findings)
    if (
        errors
        and blame_of(errors[0]) != "installation"
        and errors[0].category != "dims"
        and errors[0].code != "nan-input"
    ):
        flag = "--verify " if watched.observed.hooked.verifying else ""
        program = shell_line(words_without_secrets(watched.words))
        diagnosis.notices.append(f"To have a cure tried on the program itself: cudnndiag fix {flag}-- {program}")
    return diagnosis


def _add_swap(diagnosis: Diagnosis, watched: Watched, swap: Swap) -> None:
    program, version = swap.program, swap.version
    mappings, logged = watched.mappings, watched.observed.versions
    processes = [*mappings.by_process.values(), *(each.libraries for each in mappings.sights)]
    was_reached = swap.has_reached(watched.words[0], mappings.sights)
    if failure := disproof(swap.files, version, processes, logged, program.holds_cudnn, was_reached):
        diagnosis.basis.voided_by = failure
        diagnosis.findings.insert(0, failure)
        return
    name = f"cuDNN {version}" if version else "that cuDNN"
    message = f"the program ran on {name}" if logged else f"the program was given {name}, and was not seen to call it"
    checkers = [each for each in program.dependents if each.framework in _CHECKED_BY]
    if checkers or not program.runs_python:
        message += f", with the version check of {listing(checkers) or 'any PyTorch or JAX'} switched off"
    keep = adoption(swap.copy, version, program.python if program.runs_python else None, program.dependents)
    has_failed = bool(watched.code) or verdict_of(diagnosis) == "failed"
    fix = replace(keep, summary=f"to keep it, {keep.summary}", tried_in="program" if logged else None)
    fixes = [] if has_failed else [fix]
    diagnosis.findings.append(Finding("swapped", message, severity="note", fixes=fixes))


def diagnosis_of_watched(
    watched: Watched,
    settings: Settings,
    depth: Depth | None,
    progress: Progress,
    speed: bool = False,
    budget: float | None = None,
) -> Diagnosis:
    """`depth` is None for no replay at all."""
    if watched.fault:
        raise watched.fault
    diagnosis, hooked = _diagnosis_of_program(watched), watched.observed.hooked
    diagnosis.environment.libraries = sorted(watched.libraries)
    _describe_machine(diagnosis.environment, watched)
    given = {
        "--verify": hooked.verifying,
        "--stop": watched.was_stopped,
        "--no-hooks": not watched.hooks,
        "--no-replay": depth is None,
        "--replay": depth is Depth.LOGGED_ENGINES,
        "--all": depth is Depth.EVERY_ENGINE,
        "--speed": speed,
    }
    flags = switches(given) + words_of([settings])
    flags += [f"--with-cudnn {shell_path(watched.swap.name)}"] if watched.swap else []
    diagnosis.command = " ".join(["cudnndiag run", *flags, "--", shell_line(words_without_secrets(watched.words))])
    if settings.cudnn or (settings.python and not watched.swap):
        diagnosis.notices.append(
            f"{'--cudnn' if settings.cudnn else '--python'} did not change the program's cuDNN: it chooses only the "
            "one that replays its operations. --with-cudnn changes the program's."
        )
    if depth is Depth.USED_ENGINES and hooked.verifying and not hooked.saw_layers:
        depth = Depth.LOGGED_ENGINES  # a replay is then the only check of values, so it leaves nothing out
    if verdict_of(diagnosis) == "failed" or (depth and replayable(diagnosis)):
        with _session(watched, settings) as session:
            _examine(diagnosis, watched, session, progress, depth)
    if hooked.verifying:
        weigh_own_values(diagnosis, hooked)
    if speed:
        with _session(watched, settings) as session:
            add_speed(diagnosis, session, budget, progress, of_program=True)
    word_for_the_reporter(diagnosis)
    lead_with_cures(diagnosis, hooked)
    if watched.swap:
        _add_swap(diagnosis, watched, watched.swap)
    return diagnosis
