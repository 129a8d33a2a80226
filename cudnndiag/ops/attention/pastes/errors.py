"""The errors of attention in PyTorch, JAX, Transformer Engine and the frontend's log, each with its graph if shown."""

import re
from bisect import bisect
from collections.abc import Iterator
from typing import NamedTuple

from cudnndiag.core.cudnn.status import is_kind
from cudnndiag.logs.observed import Described, Execution, Observed
from cudnndiag.logs.pastes.common import pattern, report_failure, statuses_in
from cudnndiag.logs.reader import Mention, Span
from cudnndiag.ops.attention.attention import Attention, Sketch
from cudnndiag.ops.attention.pastes import frontend, xla
from cudnndiag.ops.attention.stated import CHOICE_OF_KERNEL, stated_in

_NAMES_ATTENTION = re.compile(
    r"scaled_dot_product|dot_product_attention|fused_att(?:n|ention)|mha_graph|MHA\.cpp|\$fmha|cudnn_attention"
    r"|\bsdpa\b|\bSDPA|sdpa_support|cudnn_sdp"
)
_NAMES_OTHER_WORK = re.compile(r"(?i)conv(?!er)|batch_?norm|layer_?norm|rms_?norm|rnn|lstm")
_INTRODUCTION = pattern(
    r"(?P<pytorch>cuDNN Frontend error:)|cuDNN Error:|CUDNN_FE failure \d{1,3}:|\[cudnn_frontend\] (?:ERROR|Error):"
    r"|cudnnGraphNotSupportedError:|(?:Xla|Jax)RuntimeError: [A-Z_]{1,30}:"
    r"|(?P<python>(?:NotImplemented|Value)Error:)"
    r"|(?=(?P<hidden>(?:Expected )?mha_graph(?:\.|->)\w{1,30}\(.{0,200}?is_good\(\)"
    r"(?: to be true| INTERNAL ASSERT)|cuDNN SDPA (?:execution failed|got|expected)))\w"
    r"|(?P<choice>cuDNN attention kernel not used because:|CuDNN attention kernel not used because:)"
    r"|(?P<none>No available kernel\. Aborting execution)"
)
_WARNING = pattern(r"Warning: ([^\n]{1,300}(?:\n[^\n]{1,300}){0,3}?) \((?:Triggered|function)")
_ENDS_A_REASON = pattern(r"\.? For more information, enable|\. \S{5,60} because \(| \(Could this error| ; GPU=")
_STARTS_ANEW = re.compile(r"\s{0,80}(?:[\[={-]|Traceback|File |\w{1,40}(?:Error|Warning)|in |$)")
_OF_A_PLAN = pattern(r"(?P<built>BUILD PLANS ALL OK)|EXECUTE PLAN ALL OK|passed with cfg eng(?P<engine>\d{1,4})")
_NEXT_STEP = pattern(r"(?P<built>BUILD PLANS ALL OK)|(?P<chosen>Auto-selected SDPA)|VALIDATING GRAPH")
_BEFORE, _AFTER = 1500, 3000


class _Error(NamedTuple):
    span: Span
    reason: str
    is_certain: bool  # it is about attention, even if no graph is shown
    call: str | None = None


def subject_near(mention: Mention) -> Sketch | None:
    """For a line with a status. Only the traceback's last frame counts, since attention layers hold other layers."""
    near = "\n".join([*mention.before.splitlines()[-4:], mention.line])
    if _NAMES_ATTENTION.search(near) and not _NAMES_OTHER_WORK.search(near + (mention.call or "")):
        return Sketch()
    return None


def read(text: str, observed: Observed) -> Iterator[Span]:
    graphs = frontend.graphs_in(text)
    starts, finished = list(graphs), _note_graphs(text, graphs, observed)
    failed: set[int] = set()
    for error in _errors(text):
        start = _graph_of(error, starts, finished, text)
        graph = graphs[start] if start is not None else xla.quoted_at(text, error.span[0])
        if not (graph or error.is_certain):
            continue
        # The frontend logs a failure again in each function that passes it on.
        if start not in failed and not _is_overcome(error, text):
            _report(text, error, graph or Described(Sketch()), observed)
            if graph and start is not None:
                failed.add(start)
        yield error.span


def _is_overcome(error: _Error, text: str) -> bool:
    """The frontend's log also has errors for the engines and implementations that it tried before one that works."""
    start, end = error.span
    if not text.startswith("[cudnn_frontend]", start):
        return False
    step = _NEXT_STEP.search(text, end, end + 20 * _AFTER)
    return step is not None and bool(step["built"] or (step["chosen"] and "nified" in error.reason))


def _note_graphs(text: str, graphs: dict[int, Described | None], observed: Observed) -> dict[int, int]:
    """Gives where each was first executed. Later executions do not say which graph they are of."""
    finished = {}
    for (start, graph), end in zip(graphs.items(), [*graphs, len(text)][1:], strict=True):
        if graph is None:
            continue
        entry, engine, built = observed.entry(graph), None, False
        for match in _OF_A_PLAN.finditer(text, start, end):
            if match["engine"]:
                engine = int(match["engine"])
            elif match["built"]:
                built = True
            elif built:
                finished[start] = match.start()
                if not entry.executions:  # cuDNN's own log, where that is given too, counts them all
                    subject = graph.subject
                    ran = subject.through("graph", engine) if isinstance(subject, Attention) else subject
                    entry.executions[Execution(ran, "graph", engine)] += 1
                break
    return finished


def _graph_of(error: _Error, starts: list[int], finished: dict[int, int], text: str) -> int | None:
    """The one that the frontend's log is at work on, or else the one that is printed after the message."""
    position = error.span[0]
    index = bisect(starts, position)
    is_log = index > 0 and "[cudnn_frontend]" in text[max(0, starts[index - 1] - _BEFORE) : position][: 40 * _AFTER]
    if is_log and finished.get(starts[index - 1], len(text)) > position:
        return starts[index - 1]
    if index < len(starts) and starts[index] - position < _AFTER:
        return None if "VALIDATING GRAPH" in text[position : starts[index]] else starts[index]
    return None


def _errors(text: str) -> Iterator[_Error]:
    end, chosen = 0, False
    for match in _INTRODUCTION.finditer(text):
        if match.start() < end:
            continue
        start = match.start() if match["hidden"] else match.end()
        following = text[start : start + _AFTER]
        if match["choice"]:
            warning, chosen = _WARNING.search(following, 0, 1200), True
            reason = " ".join((warning[1] if warning else match[0]).split())
            yield _Error(match.span(), reason, True, CHOICE_OF_KERNEL)
            continue
        if match["none"]:
            if not chosen:
                yield _Error(match.span(), " ".join(match[0].split()), True, CHOICE_OF_KERNEL)
            chosen = False
            continue
        reason, line = _reason(following), following.partition("\n")[0]
        before, known = text[max(0, match.start() - _BEFORE) : match.start()], stated_in(reason)
        last_frame = "\n".join([*before.splitlines()[-5:], line])
        named = bool(_NAMES_ATTENTION.search(last_frame)) and not _NAMES_OTHER_WORK.search(line)
        certain = bool(match["hidden"] or (known and (named or not known.is_general)))
        if match["python"] and not (certain or "fused_attention_stablehlo" in last_frame):
            continue
        # PyTorch words only attention's errors so.
        of_pytorch = match["pytorch"] and not _NAMES_OTHER_WORK.search(last_frame)
        end = start + len(line)
        yield _Error((match.start(), end), reason, bool(certain or named or of_pytorch or match["python"]))


def _reason(following: str) -> str:
    """The rest of the line, and of the next ones where a known reason was wrapped."""
    lines = following.lstrip().split("\n", 4)[:4]
    whole = next((index for index, line in enumerate(lines) if index and _STARTS_ANEW.match(line)), len(lines))
    first, joined = _up_to_its_end(lines[:1]), _up_to_its_end(lines[:whole])
    return (joined if stated_in(joined) != stated_in(first) else first).removeprefix("[cudnn_frontend] Error: ")


def _up_to_its_end(lines: list[str]) -> str:
    reason = _ENDS_A_REASON.split(" ".join(lines))[0]
    return " ".join(reason.split())[:400]


def _report(text: str, error: _Error, described: Described, observed: Observed) -> None:
    start, end = error.span
    own = [status for status, _ in statuses_in(text[start:end])]
    # The refusals of single engines follow the message, and one kind of them is the cause of all.
    listed = [status for status, _ in statuses_in(text[start : end + _AFTER].partition("Traceback (")[0])]
    if (known := stated_in(error.reason)) and known.is_general:
        listed += [each.attempt.status or "" for each in observed.failures.values() if each.searching]
    missing = [status for status in listed if is_kind(status, "NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING")]
    status = next(iter(missing + own), None)
    report_failure(observed, described, status, text[start:end], call=error.call, reason=error.reason, api="graph")
