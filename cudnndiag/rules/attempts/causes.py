"""The usual causes of a status, less those that cannot apply to the call that failed."""

import re

from cudnndiag.core.results.catalog import causes_of

# The first that matches a call's name gives its stage, which the causes in data/statuses.toml refer to.
_STAGES = {
    "handle": r"cudnn(?:Create|Destroy|SetStream)$",
    "tensor": r"cudnn(?:Set|Get)(?:Tensor|Filter)",
    "descriptor": r"cudnn(?:Set|Create|Destroy|Get\w+Descriptor|BackendSetAttribute|Get\w+OutputDim)",
    "planning": r"cudnn(?:Get|Backend(?!Execute))",
    "execution": r"cudnn",
}


def stage_of(call: str | None) -> str | None:
    return next((stage for stage, names in _STAGES.items() if re.match(names, call or "")), None)


def usual_causes(status: str | None, call: str | None = None, sizes_checked: bool = False) -> list[str]:
    """A sentence, or nothing. With `sizes_checked`, the rules have ruled out what sizes and types can show."""
    stage = stage_of(call)
    of_another_operation = stage == "execution" and not re.search("Convolution|Backend", call or "")
    causes = [
        cause["cause"]
        for cause in (causes_of(status) if status else [])
        if (stage is None or stage in cause.get("stages", _STAGES))
        and not (sizes_checked and cause.get("in_sizes"))
        and not (of_another_operation and cause.get("convolution"))
    ]
    where = f" in {call}" if stage and "Backend" not in (call or "") else ""
    return [f"Usual causes of this status{where}: {'; '.join(causes)}."] if causes else []
