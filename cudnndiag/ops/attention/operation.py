"""Attention, as the rest of cudnndiag sees it."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from cudnndiag.core.cudnn.status import version_tuple
from cudnndiag.core.errors import InputError
from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import Attempt, Case, Environment, Shortage
from cudnndiag.core.results.finding import Alternative, Candidate, Finding, Fix
from cudnndiag.core.subjects import Problem, Subject
from cudnndiag.core.tensor import Tensor
from cudnndiag.core.words import listing, size
from cudnndiag.ops.attention import simplify, wording
from cudnndiag.ops.attention.attention import PASS_NAMES, PASSES, Attention, Sketch
from cudnndiag.ops.attention.command import describe
from cudnndiag.ops.attention.rules import (
    alignment,
    alternatives,
    candidates,
    faults,
    frameworks,
    frontend,
    known_faults,
    pytorch,
    reasons,
)
from cudnndiag.ops.interface import InputSizes, LayerOperation, Size
from cudnndiag.ops.suite import Layer, load_suite
from cudnndiag.rules.attempts.alloc import largest_batch

WAY_OUT = Fix(
    "keep the framework from using cuDNN's attention",
    pytorch="torch.backends.cuda.enable_cudnn_sdp(False)\n"
    "# sdpa_kernel(CUDNN_ATTENTION) overrides that. If your program or a library uses it, add:\n"
    "from torch.nn.attention import SDPBackend, sdpa_kernel\n"
    "others = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])\n"
    "F.scaled_dot_product_attention = others(F.scaled_dot_product_attention)",
    jax='implementation="xla"',
    is_way_out=True,
)
_ALSO_TOO_LARGE = "PyTorch 2.11 failed on such a batch even without cuDNN, so split the batch as well"
_FIRST_THAT_WE_BUILD_FOR = (9,)
_SMOKE = {"shape": "2,4,128,64", "dtype": "f16", "pass": "fwd"}


class AttentionOperation(LayerOperation[Attention | Sketch, Attention]):
    noun, unit, title = "attention", "attention pass", "Attentions"
    passes_in_all, all_passes, no_pass = len(PASSES), "both passes", "neither pass"
    engine_can_be_chosen = False
    needs_nvrtc = True
    rules_notice = (
        "cuDNN compiles its attention engines on the GPU's machine, so rules answer here: the limits of NVIDIA's "
        "frontend. They say nothing of the values."
    )

    def identity(self, subject: Attention | Sketch) -> Subject:
        if isinstance(subject, Sketch):
            return subject
        # Only an execution logs the scalars and the pointers, and it must share the entry of its plan.
        return subject.rebuilt(scale=None, window=subject.window and 1, bias_offset=0).unpinned()

    def outline(self, subject: Attention | Sketch, assumed: Collection[str] = ()) -> str:
        return wording.outline(subject, assumed)

    def pass_name(self, subject: Attention | Sketch, assumed: Collection[str] = ()) -> str:
        return "pass?" if "pass_" in assumed or subject.pass_ is None else subject.pass_

    def to_json(self, subject: Attention | Sketch, assumed: Collection[str] = ()) -> dict[str, Any]:
        return wording.to_json(subject, assumed)

    def pass_title(self, problem: Attention) -> str:
        return PASS_NAMES[problem.pass_]

    def problems(self, subject: Attention | Sketch, assumed: Collection[str] = ()) -> list[Problem]:
        if isinstance(subject, Sketch):
            return []
        return [subject.but(pass_=name, stats=name == "fwd") for name in PASSES] if "pass_" in assumed else [subject]

    def hooked(self, description: Mapping[str, Any]) -> list[Subject]:
        try:
            return list(describe(description))
        except InputError:
            return []

    def layer_of(self, subject: Attention | Sketch) -> Hashable:
        if isinstance(subject, Sketch):
            return None
        return subject.q, subject.k, subject.v, subject.dtype, subject.mask, bool(subject.bias), bool(subject.dropout)

    def ways_out(self, subject: Attention | Sketch, finding: Finding) -> list[Fix]:
        if finding.code == "batch-too-large":
            return [replace(WAY_OUT, summary=f"{WAY_OUT.summary}; {_ALSO_TOO_LARGE}")]
        return [] if finding.category == "alloc" or finding.code == "settings-exclude-all" else [WAY_OUT]

    def input_sizes(self, problem: Attention) -> InputSizes:
        layer = (problem.heads, problem.kv_heads, problem.head_dim, problem.value_dim, problem.dtype, problem.mask)
        sizes = {"batch size": problem.batch, "query length": problem.length, "key length": problem.kv_length}
        return InputSizes(layer, sizes, growing="key length")

    def against_replanning(self, padding: str, multiples: Mapping[str, int], tuned: bool) -> list[Fix]:
        masking = ", and mask the padding, as a cache of fixed size does" if "key length" in multiples else ""
        return [Fix(padding + masking), WAY_OUT]

    def explain(self, subject: Attention | Sketch, attempt: Attempt, environment: Environment) -> list[Finding]:
        return reasons.without_sizes(attempt, environment)

    def cause_of_refusal(self, problem: Attention, attempt: Attempt) -> Finding | None:
        return reasons.stated_cause(attempt)

    def assumptions(self, problem: Attention) -> str:
        assumed = {
            "full sequence lengths": problem.graph is not None and problem.padded,
            "the usual scale": "scale" in problem.guessed,
            f"a window of {problem.window}": "window" in problem.guessed,
        }
        words = [words for words, applies in assumed.items() if applies]
        return listing(words) if words else ""

    def obstacles(self, problem: Attention, api: str, environment: Environment) -> list[Finding]:
        found = list(faults.impossible(problem))
        return (
            found
            or frontend.refusals(problem, environment)
            or [*faults.of_a_launch(problem), *faults.wide_type(problem)]
        )

    def variations(self, problem: Attention) -> list[Candidate]:
        return candidates.variations(problem)

    def answer_unasked(self, problem: Attention, api: str, environment: Environment, on_gpu: bool) -> Attempt | None:
        """cuDNN checks little, so what the frontend refuses runs only if a log or a pinned engine asks for it."""
        forced = on_gpu and (problem.pinned is not None or problem.graph is not None)
        found = list(faults.impossible(problem)) or ([] if forced else frontend.refusals(problem, environment))
        attempt = Attempt(api, "refused", problem.pinned, environment.cudnn_version, by="rules")
        if found:
            return replace(attempt, reason=found[0].message)
        if not on_gpu:
            return self.by_rules(problem, api, environment)
        if not _is_buildable(environment) and problem.graph is None:
            return replace(attempt, outcome="skipped", reason="cudnndiag builds attention only for cuDNN 9 and later")
        if not forced and frontend.needs_chosen_engine(problem, (environment.sm or 0) // 10):
            return replace(
                attempt, outcome="skipped", reason="only NVIDIA's frontend knows the engine for this head size"
            )
        return None

    def by_rules(self, problem: Attention, api: str, environment: Environment) -> Attempt:
        attempt = Attempt(api, "predicted", problem.pinned, environment.cudnn_version, by="rules")
        if found := faults.of_a_launch(problem):
            return replace(attempt, outcome="refused", reason=found[0].message)
        if environment.memory_total and problem.bytes > environment.memory_total:
            return replace(
                attempt, outcome="refused", shortage=Shortage("tensors", problem.bytes, environment.memory_total)
            )
        doubts = {
            "no rule is broken, but there is no cuDNN whose version could be checked": not environment.cudnn_version,
            "only a GPU shows what an engine takes": problem.pinned is not None,
            "only a GPU shows what becomes of f32": problem.dtype == "f32",
        }
        doubt = next((reason for reason, applies in doubts.items() if applies), None)
        return replace(attempt, outcome="skipped", reason=doubt) if doubt else attempt

    def why_uninformative(self, problem: Attention) -> str:
        return "no query sees a key"

    def cause_of_fault(self, problem: Attention, attempt: Attempt) -> Finding | None:
        if misaligned := next(alignment.of_strides(problem), None):
            return misaligned
        if attempt.outcome != "crashed":
            return None
        return next(iter([*faults.of_a_launch(problem), *faults.wide_type(problem)]), None)

    def advice(
        self, case: Case, problem: Attention, found: Sequence[Finding], environment: Environment
    ) -> list[Finding]:
        from_a_text = problem.graph is not None or all(attempt.logged for attempt in case.attempts)
        return [
            *faults.wide_type(problem, "warning"),
            *([] if from_a_text else frameworks.limits(problem, environment)),
        ]

    def faults_of_execution(self, problem: Attention) -> list[Finding]:
        return [*faults.misaligned_bias(problem), *alignment.of_strides(problem)]

    def has_known_fault(self, subject: Attention | Sketch, fault: Mapping[str, Any], attempt: Attempt) -> bool:
        return known_faults.meets(subject, fault["where"])

    def out_of_memory(self, problem: Attention, finding: Finding, available: int) -> None:
        finding.details.append(", ".join(f"{name} {size(tensor.bytes)}" for name, tensor in problem.tensors.items()))
        if batch := largest_batch(finding, available, problem.batch, problem.bytes):
            finding.candidates.append(candidates.with_batch(problem, batch))

    def scaled_down(self, problem: Attention, share: float) -> list[Candidate]:
        batch = int(problem.batch * share)
        smaller = [candidates.with_batch(problem, batch)] if batch else []
        return smaller + ([candidates.with_other_backward(problem)] if problem.deterministic else [])

    def alternatives(self, problem: Attention, environment: Environment) -> list[Alternative]:
        return alternatives.alternatives(problem)

    def elements(self, problem: Attention) -> int:
        return simplify.elements(problem)

    def sizes(self, problem: Attention) -> list[Size]:
        return simplify.sizes(problem)

    def plainer(self, problem: Attention) -> dict[str, Attention]:
        return simplify.plainer(problem)

    def swapped(self, problem: Attention) -> dict[str, Attention]:
        return simplify.swapped(problem)

    def random_problem(self, random: Random, fixed: Mapping[str, object], environment: Environment) -> Attention:
        from cudnndiag.ops.attention.random_cases import random_attention

        return random_attention(random, fixed, environment)

    def built_in_suite(self, environment: Environment) -> list[Layer]:
        return list(load_suite(data_of("attention") / "smoke.toml")) if _has_attention(environment) else []

    def smoke_test(self, environment: Environment) -> list[Attention]:
        return describe(_SMOKE) if _has_attention(environment) else []

    def program(self, language: str, problem: Attention, attempt: Attempt, about: list[str]) -> str:
        from cudnndiag.ops.attention import repro_c, repro_torch

        return (repro_c.program if language == "c" else repro_torch.program)(problem, attempt, about)

    def kept_by_pytorch(self, problem: Attention, environment: Environment) -> list[str]:
        return pytorch.reasons(problem, environment)

    def faults_of_view(self, name: str, tensor: Tensor, offset: int) -> list[Finding]:
        return list(alignment.of_tensor(name, tensor, offset))

    def builds_slowly(self, problem: Attention) -> bool:
        return True


def _is_buildable(environment: Environment) -> bool:
    return version_tuple(environment.cudnn_version or "0") >= _FIRST_THAT_WE_BUILD_FOR


def _has_attention(environment: Environment) -> bool:
    return _is_buildable(environment) and (environment.sm or 0) >= frontend.FIRST_WITH_ATTENTION


OPERATION = AttentionOperation()
