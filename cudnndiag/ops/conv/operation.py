"""Convolution, as the rest of cudnndiag sees it."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, ClassVar

from cudnndiag.core.cudnn.engine_names import algorithm_name
from cudnndiag.core.cudnn.status import is_kind, version_number, version_tuple
from cudnndiag.core.dtypes import FIRST_WITH_BF16
from cudnndiag.core.errors import InputError
from cudnndiag.core.results.evidence import FAULTS, RUNS, Attempt, Case, Check, Environment
from cudnndiag.core.results.finding import Alternative, Candidate, Finding, Fix, Severity
from cudnndiag.core.subjects import Problem, Subject
from cudnndiag.core.words import size
from cudnndiag.ops.conv import replanning, simplify, wording
from cudnndiag.ops.conv.blocks import pytorch_blocks
from cudnndiag.ops.conv.conv import APIS, PASS_NAMES, PASSES, RESULTS, Conv, Fragment
from cudnndiag.ops.conv.describe import describe
from cudnndiag.ops.conv.names import ALGORITHM_PREFIXES
from cudnndiag.ops.conv.rules import (
    algo,
    alternatives,
    axis_order,
    candidates,
    dims,
    dtype,
    known_faults,
    layout,
    predict,
    scaling,
)
from cudnndiag.ops.conv.rules.errata import with_errata
from cudnndiag.ops.conv.rules.obstacles import obstacles
from cudnndiag.ops.interface import InputSizes, LayerOperation, Size
from cudnndiag.ops.suite import Layer
from cudnndiag.rules.attempts.alloc import largest_batch

_SMOKE = {"shape": "2,8,16,16", "filter": "16,8,3,3", "pad": 1, "pass": "fwd"}


class ConvOperation(LayerOperation[Conv | Fragment, Conv]):
    noun, unit, title = "convolution", "convolution pass", "Convolutions"
    passes_in_all, all_passes, no_pass = len(PASSES), "all three passes", "none of the three passes"
    step_calls: ClassVar[Mapping[str, str]] = {"bias-gradient": "cudnnConvolutionBackwardBias"}

    def identity(self, subject: Conv | Fragment) -> Subject:
        if isinstance(subject, Fragment):
            return subject
        groups = subject.inferred_groups if subject.well_formed else 1
        return subject.unpinned().but(
            api="both", workspace=None, alignment=None, offset=0, math="default", deterministic=False, groups=groups
        )

    def outline(self, subject: Conv | Fragment, assumed: Collection[str] = ()) -> str:
        return wording.outline(subject, assumed)

    def pass_name(self, subject: Conv | Fragment, assumed: Collection[str] = ()) -> str:
        return wording.pass_name(subject, assumed)

    def to_json(self, subject: Conv | Fragment, assumed: Collection[str] = ()) -> dict[str, Any]:
        return wording.to_json(subject, assumed)

    def pass_title(self, problem: Conv) -> str:
        return PASS_NAMES[problem.layer_pass]

    def result_name(self, problem: Conv, check: Check) -> str:
        return "y" if problem.pass_ == "fwd" else f"d{RESULTS[problem.pass_]}"

    def problems(self, subject: Conv | Fragment, assumed: Collection[str] = ()) -> list[Problem]:
        if isinstance(subject, Fragment):
            return []
        return [subject.but(pass_=name) for name in PASSES] if "pass_" in assumed else [subject]

    def completed_by(self, subject: Conv | Fragment, marks: Collection[Hashable]) -> Subject:
        biased = isinstance(subject, Conv) and subject.api == "legacy" and (subject.pass_, subject.y) in marks
        return replace(subject, bias=True) if isinstance(subject, Conv) and biased else subject

    def hooked(self, description: Mapping[str, Any]) -> list[Subject]:
        try:
            return list(describe({**description, "pass": "all"}))
        except InputError:  # a type or a rank that no convolution of cuDNN has
            return []

    def layer_of(self, subject: Conv | Fragment) -> Hashable:
        if isinstance(subject, Fragment):
            return None
        conv = subject.lifted()
        return conv.x, conv.w, conv.y, conv.pad, conv.stride, conv.dilation, conv.dtype

    def in_users_terms(self, logged: Conv | Fragment, layers: Sequence[Subject]) -> Subject:
        """A plain layer and its transposed twin do the same work, and then cuDNN's terms stay."""
        convs = [each for each in layers if isinstance(each, Conv)]
        if isinstance(logged, Fragment) or logged.activation:
            return logged
        if all(len(each.x) == 3 for each in convs):
            logged = logged.flattened()
        return logged.but(transposed=True) if all(each.transposed for each in convs) else logged

    def owner(self, part: Conv | Fragment, others: Iterable[Subject]) -> Problem | None:
        convs = (each for each in others if isinstance(each, Conv) and part.w is None)
        return next((conv for conv in convs if part.x in (conv.x, conv.y)), None)

    def explain(self, subject: Conv | Fragment, attempt: Attempt, environment: Environment) -> list[Finding]:
        found = dims.impossible(subject) or list(layout.bad_strides(subject))
        if attempt.api == "legacy" and is_kind(attempt.status, "NOT_SUPPORTED"):
            return found or list(layout.too_large(subject))
        return found

    def unlogged_faults(self, subject: Conv | Fragment, confirmed: bool, environment: Environment) -> list[Finding]:
        if isinstance(subject, Fragment):
            return dims.impossible(subject)
        found = [] if confirmed else dims.impossible(subject)
        before_9 = version_tuple(environment.cudnn_version or "9") < (9,)
        ungrouped = subject.api == "legacy" and subject.inferred_groups != subject.groups and before_9
        if ungrouped and not found and not confirmed:
            found = [dims.channel_mismatch(subject)]
        for finding in found:
            finding.details.append("The log shows no status for this call.")
        return found

    def obstacles(self, problem: Conv, api: str, environment: Environment) -> list[Finding]:
        return obstacles(problem, api, environment.sm, environment.cudnn_version)

    def pitfalls(self, problem: Conv) -> list[Finding]:
        return [*scaling.wrong_scale_type(problem), *dims.inferred_groups(problem)]

    def variations(self, problem: Conv) -> list[Candidate]:
        return candidates.variations(problem)

    def by_rules(self, problem: Conv, api: str, environment: Environment) -> Attempt:
        return predict.by_rules(problem, api, environment)

    def amended(self, problem: Conv, attempt: Attempt) -> Attempt:
        return predict.amended(problem, attempt)

    def is_blocked(self, problem: Conv, attempt: Attempt, environment: Environment) -> bool:
        version = version_number(environment.cudnn_version or "0")
        return attempt.api == "graph" and pytorch_blocks(problem, attempt.id, version, environment.sm)

    def input_sizes(self, problem: Conv) -> InputSizes:
        return replanning.input_sizes(problem)

    def against_replanning(self, padding: str, multiples: Mapping[str, int], tuned: bool) -> list[Fix]:
        return replanning.fixes(padding, multiples, tuned)

    def why_uninformative(self, problem: Conv) -> str:
        if not problem.alpha:
            return "alpha is 0, so the sums do not reach the result"
        return "the right result is nearly all zeros, as where the filter meets only padding"

    def cause_of_fault(self, problem: Conv, attempt: Attempt) -> Finding | None:
        if attempt.outcome == "wrong":
            finding = next(scaling.wrong_scale_type(problem), None)
            if finding and attempt.check and attempt.check.all_zero:
                finding.details.append("The result is all zeros.")
            return finding
        finding = next(layout.misaligned(problem, "legacy"), None)
        if attempt.logged and attempt.api == "legacy":
            return finding or next(layout.too_large(problem), None)
        return finding

    def cause_of_refusal(self, problem: Conv, attempt: Attempt) -> Finding | None:
        """The calls that compute y's size do not infer groups."""
        if "groupCount" in (attempt.reason or "") and problem.inferred_groups != problem.groups:
            return dims.channel_mismatch(problem)
        return None

    def advice(self, case: Case, problem: Conv, found: Sequence[Finding], environment: Environment) -> list[Finding]:
        advice = list(axis_order.misordered(problem))
        if problem.well_formed:
            if not any(each.code == "channel-mismatch" and each.severity == "error" for each in found):
                # Where something else stops it, cuDNN computes no layer at all.
                severity: Severity = "error" if case.having(*RUNS, *FAULTS) else "warning"
                advice += [replace(each, severity=severity) for each in dims.inferred_groups(problem)]
            advice += dtype.true_half(problem)
        return advice

    def faults_of_execution(self, problem: Conv) -> list[Finding]:
        return list(scaling.zero_alpha(problem))

    def has_known_fault(self, subject: Conv | Fragment, fault: Mapping[str, Any], attempt: Attempt) -> bool:
        if isinstance(subject, Fragment):
            return False
        return known_faults.concerns(fault, subject, attempt) and known_faults.fits(fault, subject)

    def out_of_memory(self, problem: Conv, finding: Finding, available: int) -> None:
        finding.details.append(", ".join(f"{name} {size(tensor.bytes)}" for name, tensor in problem.tensors.items()))
        fixed = problem.tensor("w").bytes
        if batch := largest_batch(finding, available, problem.x[0], problem.bytes - fixed, fixed):
            finding.candidates.append(candidates.with_batch(problem, batch))
        if problem.dtype in ("f32", "f64"):
            finding.candidates.append(candidates.with_dtype(problem, "f16" if problem.dtype == "f32" else "f32"))

    def scaled_down(self, problem: Conv, share: float) -> list[Candidate]:
        batch = int(problem.x[0] * share)
        return [candidates.with_batch(problem, batch)] if batch else []

    def relaxations(self, problem: Conv) -> list[Candidate]:
        return algo.relaxations(problem)

    def detours(self, problem: Conv, culprit: Attempt) -> list[Candidate]:
        unpinned, types = problem.unpinned(), dict.fromkeys((problem.dtype, problem.w_dtype, "f32"))
        return [
            candidates.with_api(problem, "graph" if culprit.api == "legacy" else "legacy"),
            candidates.with_other_layout(unpinned),
            *(candidates.with_dtype(unpinned, name) for name in types),
        ]

    def blocking(self, problem: Conv, culprit: Attempt, fix: Fix) -> Fix:
        # A fused graph numbers its engines differently, and no errata rule names those.
        if culprit.api != "graph" or culprit.id is None or problem.activation:
            return fix
        return with_errata(fix, problem, culprit.id)

    def timed_part(self, problem: Conv) -> Conv:
        return problem if problem.activation else problem.but(bias=False)

    def alternatives(self, problem: Conv, environment: Environment) -> list[Alternative]:
        return alternatives.alternatives(problem, environment)

    def tuning(
        self, problem: Conv, candidate: Candidate, used: Attempt, faster: Attempt, rank: int | None
    ) -> Candidate:
        return alternatives.tuning(problem, candidate, used, faster, rank)

    def pinning(self, problem: Conv, attempt: Attempt) -> str:
        if attempt.api == "legacy" and attempt.id is not None:
            return f"pass {ALGORITHM_PREFIXES[problem.pass_]}{algorithm_name(problem.pass_, attempt.id)}"
        return super().pinning(problem, attempt)

    def elements(self, problem: Conv) -> int:
        return simplify.elements(problem)

    def sizes(self, problem: Conv) -> list[Size]:
        return simplify.sizes(problem)

    def plainer(self, problem: Conv) -> dict[str, Conv]:
        return simplify.plainer(problem)

    def swapped(self, problem: Conv) -> dict[str, Conv]:
        return simplify.swapped(problem)

    def random_problem(self, random: Random, fixed: Mapping[str, object], environment: Environment) -> Conv:
        from cudnndiag.ops.conv.random_cases import random_conv

        return random_conv(random, fixed, (environment.sm or 0) >= FIRST_WITH_BF16)

    def built_in_suite(self, environment: Environment) -> list[Layer]:
        from cudnndiag.ops.conv.built_in import smoke_suite

        return smoke_suite(environment.sm)

    def smoke_test(self, environment: Environment) -> list[Conv]:
        return [conv for api in APIS for conv in describe(_SMOKE | {"api": api})]

    def program(self, language: str, problem: Conv, attempt: Attempt, about: list[str]) -> str:
        from cudnndiag.ops.conv import repro_c, repro_torch

        return (repro_c.program if language == "c" else repro_torch.program)(problem, attempt, about)

    def builds_slowly(self, problem: Conv) -> bool:
        return problem.groups > 1


OPERATION = ConvOperation()
