"""Attention as language models use it: paged, ragged, padded, with ALiBi, dropout or a bias's gradient, and in fp8."""

import math
from types import SimpleNamespace

import torch

from benchmarks.frontend_graphs import trial as trials
from benchmarks.frontend_graphs.trial import TYPES, Trial, laid_out, normal

BSHD = (0, 2, 1, 3)
SOFT_CAP = 5.0
FEATURES = ("paged", "paged", "ragged", "ragged", "padded", "alibi", "bias", "bias", "dropout", "capped", "sums")
QUANTISING = {"s": 128.0, "dP": 64.0, "o": 16.0, "dQ": 16.0, "dK": 16.0, "dV": 4.0}


def _drawn(random, features, head_sizes):
    kv_heads, length = random.choice((1, 2)), random.choice((1, 16, 64, 77, 128, 192, 300))
    masks = ["none", "causal", "window", *([] if features & {"bias", "dropout"} else ["bottom right"])]
    drawn = SimpleNamespace(
        features=features,
        batch=random.randint(1, 3),
        kv_heads=kv_heads,
        heads=kv_heads * random.choice((1, 1, 2, 4)),
        length=length,
        kv_length=max(length, random.choice((32, 64, 128, 200, 256, 640))),
        size=random.choice(head_sizes),
        mask="causal" if "alibi" in features else "none" if "capped" in features else random.choice(masks),
        order=BSHD if "ragged" in features else random.choice((BSHD, None)),
        page=random.choice((16, 32, 64)),
    )
    if "paged" in features:
        drawn.kv_length += -drawn.kv_length % drawn.page
    drawn.padded = bool(features & {"paged", "ragged", "padded"})
    drawn.queries, drawn.keys = [drawn.length] * drawn.batch, [drawn.kv_length] * drawn.batch
    if drawn.padded:
        drawn.queries = [random.randint(1, drawn.length) for _ in drawn.queries]
        drawn.keys = [random.randint(least, drawn.kv_length) for least in drawn.queries]
        if drawn.batch > 1:  # as in a replay, since some faults are in the last rows alone
            drawn.queries[1], drawn.keys[1] = drawn.length, drawn.kv_length
    return drawn


def _described(drawn, dtype):
    sizes = f"{drawn.batch}x{drawn.heads}/{drawn.kv_heads}x{drawn.length}/{drawn.kv_length}x{drawn.size}"
    return " ".join([f"attention {dtype} {sizes} mask {drawn.mask}", *sorted(drawn.features)])


def _column(numbers, dtype=torch.int32):
    return torch.tensor(numbers, dtype=dtype, device=trials.DEVICE).view(-1, 1, 1, 1)


def _within(values, lengths):
    """NaN in the padding."""
    rows = torch.arange(values.shape[2], device=trials.DEVICE).view(-1, 1)
    return values.where(rows < _column(lengths), math.nan)


def _textbook(drawn, q, k, v, bias=None, kept=1.0):
    """The output, and the scores with minus infinity for what a query does not see."""
    rows, columns = (torch.arange(size, device=trials.DEVICE) for size in (drawn.length, drawn.kv_length))
    ahead = columns - rows.view(-1, 1)
    k, v = (each.repeat_interleave(drawn.heads // drawn.kv_heads, 1) for each in (k, v))
    scores = q @ k.mT * drawn.size**-0.5
    scores = (scores / SOFT_CAP).tanh() * SOFT_CAP if "capped" in drawn.features else scores
    scores = scores if bias is None else scores + bias
    if "alibi" in drawn.features:  # the number of heads is a power of two
        slopes = 2 ** (-8 * torch.arange(1, drawn.heads + 1, device=trials.DEVICE).double() / drawn.heads)
        scores = scores + slopes.view(-1, 1, 1) * ahead
    seen = (columns < _column(drawn.keys)) & (rows.view(-1, 1) < _column(drawn.queries))
    shift = _column(drawn.keys) - _column(drawn.queries) if drawn.mask == "bottom right" else 0
    seen = seen if drawn.mask == "none" else seen & (ahead <= shift)
    seen = seen & (ahead > -24) if drawn.mask == "window" else seen
    weights = scores.masked_fill(~seen, -1e300).softmax(-1) * seen
    return weights * kept @ v, scores.masked_fill(~seen, -math.inf).detach()


class _Attention(Trial):
    def __init__(self, drawn, dtype):
        super().__init__(dtype)
        self._drawn, self._ragged = drawn, "ragged" in drawn.features
        self.options = {"attn_scale": drawn.size**-0.5}
        if drawn.mask != "none":
            self.options["use_causal_mask" + "_bottom_right" * (drawn.mask == "bottom right")] = True
        if drawn.mask == "window":
            self.options["sliding_window_length"] = 24
        if "alibi" in drawn.features:
            self.options["use_alibi_mask"] = True
        if drawn.padded:
            lengths = {"seq_len_q": drawn.queries, "seq_len_kv": drawn.keys}
            self.options |= {name: self.given(_column(each)) for name, each in lengths.items()}
            self.options["use_padding_mask"] = True
        if "dropout" in drawn.features:
            self.options["dropout"] = (0.25, *(self.given(_column([each], torch.int64)) for each in (1234, 8)))

    def _offsets(self, shape, lengths):
        starts = [sum(lengths[:item]) * shape[1] * shape[3] for item in range(len(lengths) + 1)]
        return self.given(_column(starts))

    def rows(self, values, lengths):
        if not self._ragged:
            return self.given(values)
        values = laid_out(values, BSHD)
        tokens = torch.cat([item[:, :length].transpose(0, 1) for item, length in zip(values, lengths, strict=True)])
        memory = values.new_zeros(values.numel())
        memory[: tokens.numel()] = tokens.flatten()
        return self.given(values, memory).set_ragged_offset(self._offsets(values.shape, lengths))

    def result_rows(self, name, tensor, expected, dtype, lengths):
        def unpack(memory):
            tokens, whole = memory.transpose(1, 2).flatten(0, 1).double(), torch.zeros_like(expected)
            for item, length in enumerate(lengths):
                whole[item, :, :length] = tokens[sum(lengths[:item]) :][:length].transpose(0, 1)
            return whole

        if self._ragged:
            tensor.set_ragged_offset(self._offsets(expected.shape, lengths))
            self.result(name, tensor, _within(expected, lengths), dtype, BSHD, unpack)
        else:
            self.result(name, tensor, _within(expected, lengths), dtype, self._drawn.order if name != "stats" else None)

    def cache(self, name, values):
        drawn = self._drawn
        if "paged" not in drawn.features:
            return self.rows(values, drawn.keys)
        pages = values.float().unflatten(2, (-1, drawn.page)).transpose(1, 2).flatten(0, 1)
        places = torch.randperm(len(pages), device=trials.DEVICE)
        self.options[f"paged_attention_{name}_table"] = self.given(laid_out(places.int().view(drawn.batch, 1, -1, 1)))
        self.options["paged_attention_max_seq_len_kv"] = drawn.kv_length
        return self.given(laid_out(pages[places.argsort()].to(values.dtype), drawn.order))


def _inputs(drawn, dtype, of_gradient):
    of_q, of_k = (
        (drawn.batch, drawn.heads, drawn.length, drawn.size),
        (drawn.batch, drawn.kv_heads, drawn.kv_length, drawn.size),
    )
    return [
        normal(shape, each, drawn.order)
        for shape, each in ((of_q, dtype), (of_k, dtype), (of_k, dtype), (of_q, of_gradient))
    ]


def _kept(drawn, dtype, q, k, v):
    """Dropout's mask, from a forward pass that writes it, with the growth that makes up for it."""
    if "dropout" not in drawn.features:
        return 1.0
    trial = _Attention(drawn, dtype)
    shape = (*q.shape[:3], drawn.kv_length)
    dump = trial.graph.tensor(list(shape), [1] * 4)
    mask = trial.written(dump, shape, "f32")
    q, k, v = (each.to(TYPES[dtype]) for each in (q, k, v))
    given = trial.rows(q, drawn.queries), trial.cache("k", k), trial.cache("v", v)
    o, _ = trial.graph.sdpa(*given, generate_stats=False, rng_dump=dump, **trial.options)
    trial.result_rows("o", o, q.double(), dtype, drawn.queries)
    trial.errors()
    return mask.double().nan_to_num() / 0.75


def attention(random):
    features, dtype = set(random.sample(FEATURES, random.choice((1, 1, 2)))), random.choice(("f16", "bf16"))
    features = {"capped"} if "capped" in features else features  # the frontend allows nothing beside it
    drawn = _drawn(random, features, (32, 64, 64, 80, 128))
    q, k, v, do = _inputs(drawn, dtype, dtype)
    bias = []
    if "bias" in features:
        sizes = (drawn.batch, drawn.heads, drawn.length)
        bias = [normal((*(size if random.random() < 0.65 else 1 for size in sizes), drawn.kv_length), dtype)]
    wide = [each.double().requires_grad_() for each in (q, k, v, *bias)]
    o, scores = _textbook(drawn, *wide, kept=_kept(drawn, dtype, q, k, v))
    stats, described = (
        scores.logsumexp(-1, True),
        _described(drawn, dtype) + (f" {list(bias[0].shape)}" if bias else ""),
    )

    trial, trains = _Attention(drawn, dtype), "paged" not in features and random.random() < 0.7
    given = trial.rows(q, drawn.queries), trial.cache("k", k), trial.cache("v", v)
    trial.options |= {"bias": trial.given(bias[0])} if bias else {}
    if "capped" in features:
        cap = trial.scalar(SOFT_CAP, on_host=True)
        trial.options["score_mod"] = lambda graph, x: graph.mul(graph.tanh(graph.div(x, cap)), cap)
    if "sums" in features:
        highest = scores.amax(-1, True)
        for name, expected in (("score_max", highest), ("score_sum_exp", (scores - highest).exp().sum(-1, True))):
            trial.options[name] = trial.graph.tensor(list(expected.shape), [1] * 4)
            trial.result_rows(name, trial.options[name], expected, "f32", drawn.queries)
    of_o, of_stats = trial.graph.sdpa(*given, generate_stats=trains, **trial.options)
    trial.result_rows("o", of_o, o.detach(), dtype, drawn.queries)
    if trains:
        trial.result_rows("stats", of_stats, stats, "f32", drawn.queries)
    yield f"{described}, forward", trial
    if features & {"paged", "capped", "sums"}:
        return

    trial, gradients = _Attention(drawn, dtype), torch.autograd.grad(o, wide, do.double())
    of_queries = (laid_out(o.detach().to(q.dtype), drawn.order), do, laid_out(stats.nan_to_num(neginf=0).float()))
    given = [trial.rows(q, drawn.queries), trial.rows(k, drawn.keys), trial.rows(v, drawn.keys)]
    given += [trial.rows(each, drawn.queries) for each in of_queries]
    if bias:
        trial.options["bias"] = trial.given(bias[0])
        if random.random() < 0.6:
            trial.options["dBias"] = trial.graph.tensor(list(bias[0].shape), [1] * 4)
            trial.result("dbias", trial.options["dBias"], gradients[3], dtype)
            described += " with its gradient"
    if "ragged" in features and random.random() < 0.5:
        trial.options["max_total_seq_len_q"] = 64 * -(-drawn.batch * drawn.length // 64)
        trial.options["max_total_seq_len_kv"] = 64 * -(-drawn.batch * drawn.kv_length // 64)
    results = trial.graph.sdpa_backward(*given, use_deterministic_algorithm=random.random() < 0.2, **trial.options)
    for name, tensor, expected in zip(("dq", "dk", "dv"), results, gradients, strict=False):
        trial.result_rows(name, tensor, expected, dtype, drawn.queries if name == "dq" else drawn.keys)
    yield f"{described}, backward", trial


def fp8_attention(random):
    features = set(random.choice(((), (), (), ("padded",), ("dropout",))))
    drawn, of_gradient = _drawn(random, features, (64, 128, 128, 128)), random.choice(("e4m3", "e5m2"))
    drawn.mask = random.choice(("none", "causal"))
    q, k, v, do = _inputs(drawn, "e4m3", of_gradient)
    descales = {"q": 0.5, "k": 1.5, "v": 0.75}
    wide = [
        (each.double() * descale).requires_grad_() for each, descale in zip((q, k, v), descales.values(), strict=True)
    ]
    o, scores = _textbook(drawn, *wide, kept=_kept(drawn, "bf16", q, k, v))
    stats, described = scores.logsumexp(-1, True), _described(drawn, "e4m3")

    def scales(trial, quantised, more):
        values = {f"descale_{name}": value for name, value in (descales | more).items()}
        values |= {f"scale_{name}": QUANTISING[name] for name in quantised}
        return {name: trial.scalar(value) for name, value in values.items()}

    trial = _Attention(drawn, "e4m3")
    given = scales(trial, ("s", "o"), {"s": 1 / QUANTISING["s"]})
    of_o, of_stats, of_weights, of_peak = trial.graph.sdpa_fp8(
        *map(trial.given, (q, k, v)), generate_stats=True, **given, **trial.options
    )
    trial.result_rows("o", of_o, o.detach() * QUANTISING["o"], "e4m3", drawn.queries)
    trial.result_rows("stats", of_stats, stats, "f32", drawn.queries)
    trial.result("amax of o", of_peak, o.abs().amax((0, 1, 2, 3), True), "f32")
    trial.result("amax of s", of_weights, (scores - stats).exp().nan_to_num().amax((0, 1, 2, 3), True), "f32")
    yield f"{described}, forward", trial

    trial = _Attention(drawn, "e4m3")
    more = {name: 1 / QUANTISING[name] for name in ("s", "dP", "o")} | {"dO": 1.0}
    rounded = laid_out((o.detach() * QUANTISING["o"]).to(q.dtype), drawn.order)
    given = map(trial.given, (q, k, v, rounded, do, laid_out(stats.nan_to_num(neginf=0).float())))
    results = trial.graph.sdpa_fp8_backward(
        *given, **scales(trial, ("s", "dP", "dQ", "dK", "dV"), more), **trial.options
    )
    gradients = torch.autograd.grad(o, wide, do.double())
    for name, tensor, peak, expected in zip(("dQ", "dK", "dV"), results, results[3:], gradients, strict=False):
        lengths = drawn.queries if name == "dQ" else drawn.keys
        trial.result_rows(name.lower(), tensor, expected * QUANTISING[name], of_gradient, lengths)
        trial.result(f"amax of {name.lower()}", peak, expected.abs().amax((0, 1, 2, 3), True), "f32")
    trial.written(results[6], (1, 1, 1, 1), "f32")
    yield f"{described}, backward in {of_gradient}", trial
