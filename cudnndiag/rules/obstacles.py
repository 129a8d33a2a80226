"""Everything in a configuration that is known to stop it, and candidates that clear it all."""

from dataclasses import replace

from cudnndiag.model.conv import Conv
from cudnndiag.model.finding import Candidate, Finding
from cudnndiag.rules import algo, dims, dtype, layout, numerics
from cudnndiag.rules.changes import variations

_MOST_CHANGES = 5


def obstacles(conv: Conv, api: str, sm: int | None, version: str | None = None) -> list[Finding]:
    """The most basic first. They explain a refusal; they never overrule cuDNN."""
    if found := dims.impossible(conv):
        return found
    found = [*dtype.unsupported(conv, api, sm), *layout.bad_strides(conv), *layout.misaligned(conv, api)]
    if api == "legacy":
        found += [*dims.legacy_limits(conv), *layout.too_large(conv)]
        found = found or list(layout.legacy_layouts(conv)) or list(algo.limits(conv, sm))
        found = found or list(dtype.refused_by_old_versions(conv, version))
    return found


def is_clear(conv: Conv, sm: int | None, version: str | None = None) -> bool:
    return any(not obstacles(conv, api, sm, version) for api in conv.apis)


def single_changes(conv: Conv, sm: int | None) -> list[Candidate]:
    return [candidate for candidate in variations(conv) if is_clear(candidate.conv, sm)]


def completed(candidate: Candidate, sm: int | None) -> Candidate:
    """With further changes while other obstacles remain, since mending one of two faults proves nothing."""
    for _ in range(_MOST_CHANGES):
        misread = list(numerics.wrong_scale_type(candidate.conv))
        remaining = [obstacles(candidate.conv, api, sm) or misread for api in candidate.conv.apis]
        if not all(remaining) or not remaining[-1][0].candidates:
            break
        further = remaining[-1][0].candidates[0]
        candidate = replace(
            candidate,
            summary=f"{candidate.summary}, and {further.summary}",
            conv=further.conv,
            cudnn_call=f"{candidate.cudnn_call}; {further.cudnn_call}",
            pytorch="; ".join(filter(None, (candidate.pytorch, further.pytorch))) or None,
            changes_layer=candidate.changes_layer or further.changes_layer,
        )
    return candidate
