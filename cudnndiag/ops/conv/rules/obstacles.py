"""Everything in a configuration that is known to stop it."""

from cudnndiag.core.results.finding import Finding
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.conv.rules import algo, dims, dtype, layout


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
