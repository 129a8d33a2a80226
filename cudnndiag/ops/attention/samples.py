"""The attentions that `hunt`, `check` and `doctor` run when the user names none."""

from collections.abc import Mapping
from itertools import count
from random import Random
from typing import Any

from cudnndiag.core.resources import data_of
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.suites import Layer
from cudnndiag.ops.attention.attention import LAYOUTS, MASKS, PASSES, Attention
from cudnndiag.ops.attention.command import describe
from cudnndiag.ops.attention.operation import is_buildable
from cudnndiag.ops.attention.rules import frontend
from cudnndiag.ops.suite_files import read_suite

_SMOKE = {"shape": "2,4,128,64", "dtype": "f16", "pass": "fwd"}
# Round and awkward sizes both come up, since kernels treat them differently.
_LENGTHS = (1, 2, 7, 16, 33, 63, 64, 65, 77, 100, 127, 128, 129, 197, 256, 257, 384, 500, 512, 577, 1024, 1025)
_HEAD_SIZES = (8, 16, 24, 32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 192, 256)
_MOST_TRIES = 1000


def _options(random: Random) -> dict[str, Any]:
    batch, kv_heads = random.randint(1, 3), random.randint(1, 4)
    length, size = random.choice(_LENGTHS), random.choice(_HEAD_SIZES)
    heads = kv_heads * random.choice((1, 1, 1, 2, 4))
    kv_length = random.choice((length, random.choice(_LENGTHS)))
    options = {
        "shape": (batch, heads, length, size),
        "kv-heads": kv_heads,
        "kv-length": kv_length,
        "value-dim": random.choice((size, size, size, random.choice(_HEAD_SIZES))),
        "dtype": random.choice(("f16", "bf16")),
        "layout": random.choice(LAYOUTS),
        "mask": random.choice(("none", *MASKS)),
        "pass": random.choice(PASSES),
        "stats": random.random() < 0.5,
        "deterministic": random.random() < 0.2,
    }
    if random.random() < 0.2:
        options["window"] = random.choice((1, 16, 64, 100, 128, 512))
    if random.random() < 0.3:
        options["bias-shape"] = (*(random.choice((1, full)) for full in (batch, heads, length)), kv_length)
    if random.random() < 0.2:
        for name, most in (("query-lengths", length), ("kv-lengths", kv_length)):
            options[name] = [random.randint(1, most) for _ in range(batch)]
    if random.random() < 0.1:
        options["dropout"] = random.choice((0.1, 0.5))
    return options


def random_problem(random: Random, fixed: Mapping[str, object], environment: Environment) -> Attention:
    for tries in count():
        attention = random.choice(describe(_options(random) | dict(fixed)))
        if not frontend.refusals(attention, environment) or tries > _MOST_TRIES:
            break
    return attention


def _has_attention(environment: Environment) -> bool:
    return is_buildable(environment) and (environment.sm or 0) >= frontend.FIRST_WITH_ATTENTION


def built_in_suite(environment: Environment) -> list[Layer]:
    return list(read_suite(data_of("attention") / "smoke.toml").layers) if _has_attention(environment) else []


def smoke_test(environment: Environment) -> list[Attention]:
    return describe(_SMOKE) if _has_attention(environment) else []
