"""Attention as a textbook has it, in float64 with the whole score matrix."""

import numpy as np


def visible(attention, shift_keys=0, shift_window=0):
    """Which keys each query sees. The shifts plant a fault."""
    batch, _, length, keys = attention.scores
    rows, columns = np.arange(length)[:, None], np.arange(keys)[None, :]
    seen = np.zeros((batch, 1, length, keys), bool)
    for item in range(batch):
        queries, count = (
            (attention.query_lengths[item], attention.kv_lengths[item]) if attention.padded else (length, keys)
        )
        diagonal = rows + (count - queries if attention.mask == "causal-bottom-right" else 0)
        seen[item] = (rows < queries) & (columns < count + shift_keys * (attention.mask == "none"))
        if attention.mask != "none":
            seen[item] &= columns <= diagonal + shift_keys
        if attention.window:
            seen[item] &= columns > diagonal - attention.window - shift_window
    return seen


def rounded(values, dtype):
    if dtype == "f16":
        return values.astype(np.float16).astype(float)
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32).astype(float)


def results(attention, given, seen, heads_of=None):
    """It rounds where cuDNN's kernels do: the weights, the gradient of the scores, and each result."""
    group = attention.heads // attention.kv_heads
    heads_of = np.arange(attention.heads) // group if heads_of is None else heads_of
    q, k, v, scale = given["q"], given["k"][:, heads_of], given["v"][:, heads_of], attention.effective_scale
    scores = np.where(seen, q @ k.swapaxes(2, 3) * scale + given.get("bias", 0), -np.inf)
    highest = np.nan_to_num(scores.max(3, keepdims=True), neginf=0)
    weights = np.exp(scores - highest)
    total = np.maximum(weights.sum(3, keepdims=True), 1e-300)
    kept = given.get("kept", 1) / (1 - attention.dropout)

    def narrow(values):
        return rounded(values, attention.dtype)

    if attention.pass_ == "fwd":
        return {"o": narrow(narrow(weights * kept) @ v / total), "stats": highest + np.log(total)}
    weights /= total
    row_sums = (given["do"] * given["o"]).sum(3, keepdims=True)
    of_scores = narrow(weights * (given["do"] @ v.swapaxes(2, 3) * kept - row_sums) * scale)

    def over_group(each_head):
        return narrow(
            narrow(each_head).reshape(attention.batch, attention.kv_heads, group, *each_head.shape[2:]).sum(2)
        )

    return {
        "dq": narrow(of_scores @ k),
        "dk": over_group(of_scores.swapaxes(2, 3) @ q),
        "dv": over_group(narrow(weights * kept).swapaxes(2, 3) @ given["do"]),
    }
