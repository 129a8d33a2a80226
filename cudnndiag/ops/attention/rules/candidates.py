"""Changes that may mend an attention or make it faster, each worded for cuDNN's graph, for PyTorch and for JAX."""

from collections.abc import Mapping
from dataclasses import replace

from cudnndiag.core.dtypes import DTYPES
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.results.finding import Alternative, Candidate, Fix, with_heuristics
from cudnndiag.core.words import commas, listing, plural
from cudnndiag.ops.attention.attention import Attention
from cudnndiag.ops.interface import InputSizes, Speed

HEAD_MULTIPLE = 8
# A boolean mask says which keys count, and a number is added to their scores, so neither may become the other.
_WITHIN_VISIBLE = "mask & visible if mask.dtype == torch.bool else mask.masked_fill(~visible, -torch.inf)"
_MASK_AS_Q = "mask = mask if mask.dtype == torch.bool else mask.clamp(min=torch.finfo(q.dtype).min).to(q.dtype)"
_SDPA = "F.scaled_dot_product_attention"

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
_TILE = 64  # the engines work on whole tiles of a head


def _keywords(attention: Attention, mask: str = "mask") -> str:
    """What a rewritten PyTorch call must keep, besides the scale."""
    needs_mask = attention.bias or attention.window or attention.padded or attention.mask == "causal-bottom-right"
    keywords = {
        f"attn_mask={mask}": needs_mask,
        "is_causal=True": attention.mask == "causal" and not attention.window and not attention.padded,
        f"dropout_p={attention.dropout:g}": attention.dropout,
        "enable_gqa=True": attention.heads != attention.kv_heads,
    }
    return "".join(f", {keyword}" for keyword, applies in keywords.items() if applies)


def with_padded_heads(attention: Attention, multiple: int = HEAD_MULTIPLE) -> Candidate:
    size, value_size = attention.head_dim, attention.value_dim
    more, more_values = -size % multiple, -value_size % multiple
    sizes = listing(dict.fromkeys((size + more, value_size + more_values)))
    scale = f"{attention.scale:g}" if attention.scale is not None else f"{size}**-0.5"
    padded = attention.resized(head_dim=size + more, value_dim=value_size + more_values)
    return Candidate(
        f"pad the head size with zeros to {sizes}, and keep the scale",
        padded.but(scale=attention.effective_scale),
        f"pad the last axis of q and k by {more} and of v by {more_values}, and cut o back to {value_size}",
        f"{_SDPA}(F.pad(q, (0, {more})), F.pad(k, (0, {more})), "
        f"F.pad(v, (0, {more_values})), scale={scale}{_keywords(attention)})[..., :{value_size}]",
        jax=f"pad = lambda x, n: jnp.pad(x, [(0, 0)] * 3 + [(0, n)]); "
        f"jax.nn.dot_product_attention(pad(q, {more}), pad(k, {more}), "
        f"pad(v, {more_values}), scale={scale}, **other_options)[..., :{value_size}]",
        replaces_call=True,
    )


def with_smaller_heads(attention: Attention, most: int) -> Candidate:
    parts = -(-max(attention.head_dim, attention.value_dim) // most)
    sizes = {
        name: -(-getattr(attention, name) // (parts * HEAD_MULTIPLE)) * HEAD_MULTIPLE
        for name in ("head_dim", "value_dim")
    }
    heads = attention.heads * parts
    return Candidate(
        f"use {heads} heads of size {sizes['head_dim']}",
        attention.resized(heads=heads, kv_heads=attention.kv_heads * parts, **sizes),
        f"describe q as {[attention.batch, heads, attention.length, sizes['head_dim']]}, and k and v to match",
        f"num_heads={heads}",
        changes_layer=True,
        jax=f"num_heads={heads}",
    )


def with_expanded_bias(attention: Attention) -> Candidate:
    """On the query axis, with a stride of 0, so that no memory is needed."""
    assert attention.bias
    shape, strides, _ = attention.tensor("bias")
    full = (*shape[:2], attention.length, shape[3])
    return Candidate(
        f"expand the bias to {commas(full)}, which needs no copy",
        attention.rebuilt(bias=full, bias_strides=(*strides[:2], 0, strides[3])),
        f"describe the bias as {list(full)}, with a stride of 0 on the query axis",
        f"mask = mask.expand(*mask.shape[:-2], {attention.length}, -1)",
        jax=f"bias = jnp.broadcast_to(bias, {full})",
    )


def with_copied_bias(attention: Attention) -> Candidate:
    return Candidate(
        "copy the mask to memory of its own",
        attention.rebuilt(bias_offset=0, bias_strides=None),
        "copy the bias to a fresh, packed allocation, which is aligned to 256 bytes",
        "mask = mask.clone(memory_format=torch.contiguous_format)",
        jax="bias = jnp.array(bias, copy=True)",
    )


def with_fitting_bias(attention: Attention) -> Candidate:
    assert attention.bias
    shape = tuple(1 if size == 1 else full for size, full in zip(attention.bias, attention.scores, strict=True))
    return Candidate(
        f"make the bias {commas(shape)}",
        attention.rebuilt(bias=shape, bias_strides=None),
        f"describe the bias as {list(shape)}",
        f"give attn_mask the shape {shape}",
        changes_layer=True,
        jax=f"give bias the shape {shape}",
    )


def with_band_as_bias(attention: Attention) -> Candidate:
    """The causal mask and the window, written into the bias."""
    length, keys = attention.length, attention.kv_length
    diagonal = keys - length if attention.mask == "causal-bottom-right" else 0
    cuts = [] if attention.mask == "none" else [("tril", diagonal)]
    cuts += [("triu", diagonal - attention.window + 1)] if attention.window else []
    visible = f"torch.ones({length}, {keys}, dtype=torch.bool, device=q.device)"
    in_jax = f"jnp.ones(({length}, {keys}), bool)"
    for name, at in cuts:
        visible += f".{name}({at})"
        in_jax = f"jnp.{name}({in_jax}, {at})"
    leading = (attention.bias or (1, 1))[:2]
    # With lengths of its own, each item has its own diagonal.
    if attention.padded and attention.mask == "causal-bottom-right":
        leading = (attention.batch, leading[1])
        band = "(j <= i)" + (f" & (j > i - {attention.window})" if attention.window else "")
        shift = "(kv_lengths - query_lengths).reshape(-1, 1, 1, 1)"
        visible = (
            f"(lambda i, j: {band})(torch.arange({length}, device=q.device)[:, None] + {shift}, "
            f"torch.arange({keys}, device=q.device))"
        )
        in_jax = f"(lambda i, j: {band})(jnp.arange({length})[:, None] + {shift}, jnp.arange({keys}))"
    else:
        in_jax += "[None, None]"
    if attention.padded:  # PyTorch has no argument for the lengths
        visible += f" & (torch.arange({keys}, device=q.device) < kv_lengths.reshape(-1, 1, 1, 1))"
    return Candidate(
        "pass the mask as an additive bias",
        attention.rebuilt(mask="none", window=None, bias=(*leading, length, keys), bias_strides=None, bias_offset=0),
        "build the graph without a diagonal band, and add a bias that is -inf where a key is hidden",
        f"visible = {visible}; is_causal = False; attn_mask = mask = "
        + (_WITHIN_VISIBLE if attention.bias else "visible"),
        jax=f"is_causal=False, local_window_size=None, mask={in_jax}",
    )


def with_batch(attention: Attention, batch: int) -> Candidate:
    part = f"[i : i + {batch}]"
    # The log does not show which axes the program's own mask leaves out.
    whole_mask = f"mask.expand(len(q), {attention.bias[1] if attention.bias else 1}, q.shape[2], k.shape[2])"
    keywords = _keywords(attention, whole_mask + part)
    of_each_item = ["q", "k", "v"]
    of_each_item += ["bias"] if attention.bias and attention.bias[0] > 1 else []
    of_each_item += ["query_lengths", "kv_lengths"] if attention.padded else []
    keywords += f", scale={attention.scale:g}" if attention.scale is not None else ""
    return Candidate(
        f"run it in batches of {batch:,}",
        attention.resized(batch=batch),
        f"set the batch to {batch} in every tensor, and step through the whole",
        f"torch.cat([{_SDPA}(q{part}, k{part}, v{part}{keywords}) for i in range(0, len(q), {batch})])",
        jax=f"jnp.concatenate([attend({', '.join(name + part for name in of_each_item)}) "
        f"for i in range(0, len(q), {batch})])",
        replaces_call=True,
    )


def with_dtype(attention: Attention, dtype: str) -> Candidate:
    name = DTYPES[dtype].torch
    return Candidate(
        f"use {dtype}",
        attention.rebuilt(dtype=dtype),
        f"describe q, k, v and the bias as {DTYPES[dtype].cudnn}",
        f"q, k, v = (x.to(torch.{name}) for x in (q, k, v))" + (f"; {_MASK_AS_Q}" if attention.bias else ""),
        changes_layer=True,
        jax=f"q, k, v = (x.astype(jnp.{name}) for x in (q, k, v))",
    )


def with_16_bits(attention: Attention) -> list[Candidate]:
    """Never f32, which cuDNN accepts and then often gets wrong."""
    return [with_dtype(attention, dtype) for dtype in ("bf16", "f16") if dtype != attention.dtype]


def with_other_layout(attention: Attention) -> Candidate:
    other = "bhsd" if attention.layout == "bshd" else "bshd"
    copy = "x.contiguous()" if other == "bhsd" else "x.transpose(1, 2).contiguous().transpose(1, 2)"
    return Candidate(
        f"store the tensors as {other}",
        attention.rebuilt(layout=other),
        f"copy q, k and v to {other.upper()} order",
        f"q, k, v = ({copy} for x in (q, k, v))",
        jax=f"qkv_layout={'BNTH' if other == 'bhsd' else 'BTNH'!r}, in cuDNN's own dot_product_attention",
    )


def with_repeated_heads(attention: Attention) -> Candidate:
    group = attention.heads // attention.kv_heads
    return Candidate(
        "repeat the keys and values for each head of a group",
        attention.resized(kv_heads=attention.heads),
        f"copy k and v to {attention.heads} heads, and sum dk and dv over each group",
        f"k, v = (x.repeat_interleave({group}, dim=1) for x in (k, v))",
        jax=f"k, v = (jnp.repeat(x, {group}, axis=2) for x in (k, v))",
    )


def with_dividing_heads(attention: Attention) -> Candidate:
    kv_heads = max(count for count in range(1, min(attention.kv_heads, 1024) + 1) if attention.heads % count == 0)
    return Candidate(
        f"use {plural(kv_heads, 'head')} for the keys and values",
        attention.resized(kv_heads=kv_heads),
        f"describe k and v with {plural(kv_heads, 'head')}",
        f"num_key_value_heads={kv_heads}",
        changes_layer=True,
        jax=f"num_kv_heads={kv_heads}",
    )


def with_other_backward(attention: Attention) -> Candidate:
    wanted = not attention.deterministic
    return Candidate(
        f"use the {'deterministic' if wanted else 'usual'} backward pass",
        attention.rebuilt(deterministic=wanted),
        f"call set_deterministic_algorithm({str(wanted).lower()}) on the frontend's backward attributes",
        f"torch.use_deterministic_algorithms({wanted})",
        jax=f"XLA_FLAGS=--xla_gpu_deterministic_ops={str(wanted).lower()}",
    )


def variations(attention: Attention) -> list[Candidate]:
    """One change at a time. Those that keep the result come first."""
    if attention.dtype == "f32":
        return with_16_bits(attention.unpinned())
    candidates = [with_heuristics(attention)]
    attention = attention.unpinned()
    if attention.bias:
        candidates += [with_expanded_bias(attention)] if attention.bias[2] == 1 < attention.length else []
        candidates.append(with_copied_bias(attention))
    if attention.pass_ == "bwd":
        candidates.append(with_other_backward(attention))
    candidates.append(with_other_layout(attention))
    if attention.heads > attention.kv_heads:
        candidates.append(with_repeated_heads(attention))
    if attention.head_dim % _TILE or attention.value_dim % _TILE:
        candidates.append(with_padded_heads(attention, _TILE))
    if attention.mask != "none" or attention.window:
        candidates.append(with_band_as_bias(attention))
    candidates.append(with_batch(attention, 1))
    return [each for each in candidates + with_16_bits(attention) if each.problem != attention.rebuilt()]


class AttentionSpeed(Speed[Attention]):
    def alternatives(self, attention: Attention, environment: Environment) -> list[Alternative]:
        layout = with_other_layout(attention)
        found = [Alternative("slow-layout", f"the attention is slow as {attention.layout}", layout, copies=True)]
        for multiple in (HEAD_MULTIPLE, _TILE):
            if attention.head_dim % multiple or attention.value_dim % multiple:
                cause = f"the attention is slow with a head size of {attention.head_dim}"
                found.append(Alternative("slow-size", cause, with_padded_heads(attention, multiple), copies=True))
                break
        if attention.deterministic and attention.pass_ == "bwd":
            usual = replace(
                with_other_backward(attention),
                summary="do without determinism, so that the rounding may vary from run to run",
                changes_layer=True,
            )
            found.append(Alternative("slow-deterministic", "determinism makes the attention slow", usual))
        return found

    def input_sizes(self, problem: Attention) -> InputSizes:
        layer = (problem.heads, problem.kv_heads, problem.head_dim, problem.value_dim, problem.dtype, problem.mask)
        sizes = {"batch size": problem.batch, "query length": problem.length, "key length": problem.kv_length}
        return InputSizes(layer, sizes, _against_replanning, growing="key length")


def _against_replanning(padding: str, multiples: Mapping[str, int], tuned: bool) -> list[Fix]:
    masking = ", and mask the padding, as a cache of fixed size does" if "key length" in multiples else ""
    return [Fix(padding + masking), WAY_OUT]
