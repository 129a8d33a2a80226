"""Attention without a GPU: its options, rules, fixes, suites and reports."""

import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnndiag import InputError, Settings, attention, check, diagnose, diagnose_log
from cudnndiag.core.results.evidence import Environment
from cudnndiag.ops.attention.attention import LAYOUTS, MASKS, TYPES, Attention
from cudnndiag.ops.attention.operation import OPERATION
from cudnndiag.ops.attention.rules import candidates, frameworks, frontend
from cudnndiag.ops.attention.samples import random_problem
from cudnndiag.ops.command_lines import command_of
from tests.support import ROOT, codes, convs_of, report_of, run, validated
from tests.support.graphs import log_text

H200 = Settings(target="h200")
HOPPER = Environment("9.19.0", sm=90)


def passes_of(flags):
    return convs_of(f"cudnndiag attention {flags}")


def test_defaults():
    forward, backward = passes_of("--shape 2,8,100,64")
    assert backward == Attention((2, 8, 100, 64), (2, 8, 100, 64), (2, 8, 100, 64), "bwd", "bf16", "bshd", "none")
    assert (forward.pass_, forward.stats, forward.effective_scale) == ("fwd", True, 0.125)
    assert forward.tensor("q").strides == (51200, 64, 512, 1)
    assert not passes_of("--shape 2,8,100,64 --pass fwd")[0].stats


def test_keywords_are_the_flags():
    described = attention(shape=(2, 8, 9, 64), kv_heads=2, kv_length=30, kv_lengths=[30, 4], dtype="half", pass_="bwd")
    assert described == passes_of(
        "--shape 2,8,9,64 --kv-heads 2 --kv-length 30 --kv-lengths 30,4 --dtype f16 --pass bwd"
    )
    assert (described[0].k, described[0].query_lengths) == ((2, 2, 30, 64), (9, 9))
    with pytest.raises(InputError, match=r"kv[-_]heads"):
        attention(shape=(2, 8, 9, 64), kv_head=2)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shape": "2,8,64"}, "four numbers"),
        ({"shape": "2,0,64,64"}, "at least 1"),
        ({"dtype": "f64"}, "bf16"),
        ({"mask": "upper"}, "causal"),
        ({"window": 0}, "--window"),
        ({"dropout": 1}, "below 1"),
        ({"scale": "nan"}, "--scale"),
        ({"pass_": "dgrad"}, "bwd"),
        ({"bias_offset": 2}, "needs the bias"),
        ({"bias_shape": "1,1,8,8", "bias_strides": "0,0,-8,1"}, "at least 0"),
        ({"kv_lengths": "8,8,8"}, "each of the 2 batch items"),
        ({"query_lengths": "8,-1"}, "at least 0"),
        ({"knob": "KERNEL_CFG=7"}, "needs the engine"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(InputError, match=said):
        attention(**{"shape": "2,4,8,8"} | options)


def test_bad_usage_is_no_traceback():
    done = run("attention --mask causal")
    assert (done.returncode, "--shape" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


SIZE = st.integers(1, 300)
LENGTHS = st.tuples(st.integers(0, 300), st.integers(0, 300))
OPTIONS = st.fixed_dictionaries(
    {"shape": st.tuples(st.just(2), SIZE, SIZE, SIZE)},
    optional={
        **dict.fromkeys(("kv_heads", "kv_length", "value_dim", "window"), SIZE),
        **dict.fromkeys(("query_lengths", "kv_lengths"), LENGTHS),
        **dict.fromkeys(("deterministic", "stats"), st.booleans()),
        "dtype": st.sampled_from(TYPES),
        "layout": st.sampled_from(LAYOUTS),
        "mask": st.sampled_from(MASKS),
        "scale": st.floats(-4, 4),
        "dropout": st.floats(0, 0.99),
        "pass_": st.sampled_from(["fwd", "bwd", "fwd,bwd"]),
    },
)
BIAS = st.just({}) | st.fixed_dictionaries(
    {"bias_shape": st.tuples(*[SIZE] * 4)},
    optional={"bias_strides": st.tuples(*[st.integers(0, 999)] * 4), "bias_offset": st.integers(0, 64)},
)


@given(OPTIONS, BIAS, st.sampled_from([{}, {"engine": 0}, {"engine": 8, "knob": ["KERNEL_CFG=7", "TILE_M=2"]}]))
def test_commands_and_messages_give_the_same_attention(options, bias, engine):
    passes = attention(**options, **bias, **engine)
    assert convs_of(command_of(passes)) == passes
    for each in passes:
        assert convs_of(command_of([each])) == [each]
        assert Attention.from_message(json.loads(json.dumps(each.to_message()))) == each


FROM_THE_END = "--mask causal-bottom-right"
# The flags, where they are refused, the finding and its numbers, and the nearest place where they are not.
LIMITS = [
    ("2,4,64,64", ("9.19.0", 75), "unsupported-gpu", "sm75", ("9.19.0", 80)),
    ("2,8,64,64 --kv-heads 3", ("9.19.0", 90), "head-groups", "8 query heads cannot be shared out among 3", None),
    ("2,4,64,36", ("9.19.0", 90), "head-size", "the head size is 36", None),
    ("2,4,64,64 --value-dim 20", (None, None), "head-size", "the values' head size is 20", None),
    ("2,4,64,264 --pass bwd", ("9.19.0", 90), "head-too-large", "264, and the backward pass takes at most 256", None),
    ("2,4,64,136 --pass bwd", ("9.19.0", 86), "head-too-large", "at most 128 on sm8x", ("9.19.0", 90)),
    ("2,4,64,192 --value-dim 128 --pass bwd", ("9.10.2", 100), "head-too-large", "192", ("9.11.0", 100)),
    ("2,4,64,136 --pass fwd", ("9.9.0", 80), "head-too-large", "with cuDNN 9.9.0", ("9.10.2", 80)),
    ("2,4,64,264 --pass fwd", ("9.9.0", 90), "head-too-large", "at most 256", ("9.10.2", 90)),
    (f"2,4,1100,64 --kv-length 64 {FROM_THE_END}", ("9.19.0", 90), "mask-lengths", "1,100 and 64", None),
    ("2,4,128,64 --kv-length 64 --window 8", ("9.19.0", 90), "mask-lengths", "a window", None),
    (f"2,4,64,64 --bias-shape 1,1,64,64 {FROM_THE_END}", ("9.19.0", 90), "mask-combination", "a bias", None),
    (f"2,4,64,64 --dropout 0.1 {FROM_THE_END}", ("9.19.0", 90), "mask-combination", "dropout", None),
    ("2,4,8,8 --deterministic --dropout 0.1 --pass bwd", ("9.19.0", 100), "mask-combination", "drop", ("9.19.0", 90)),
    ("2,4,1,64 --pass bwd", ("9.19.0", 90), "sequence-length", "one query with one key", None),
    ("2,4,64,64", ("8.9.2", 90), "cudnn-too-old", "8.9.3", ("8.9.3", 90)),
    ("2,4,64,64 --bias-shape 1,1,64,64", ("8.9.5", 90), "cudnn-too-old", "8.9.6", ("8.9.6", 90)),
    ("2,4,64,64 --kv-length 77", ("8.9.6", 90), "cudnn-too-old", "a key length of 77", ("8.9.7", 90)),
    ("2,4,70,64 --dropout 0.1", ("8.9.7", 90), "cudnn-too-old", "70 and 70", ("9.0.0", 90)),
    ("2,4,32,64 --pass bwd", ("8.9.7", 90), "cudnn-too-old", "fewer than 64 queries", ("9.0.0", 90)),
    ("2,4,64,64 --mask causal --window 8", ("9.1.0", 90), "cudnn-too-old", "this is 9.1.0", ("9.2.0", 90)),
    (f"2,4,64,64 {FROM_THE_END}", ("9.2.1", 90), "cudnn-too-old", "9.3.0", ("9.3.0", 90)),
    (f"2,4,64,64 --kv-length 100 {FROM_THE_END}", ("9.5.1", 90), "cudnn-too-old", "64 and 100", ("9.6.0", 90)),
    ("2,4,1,64 --kv-length 64 --mask causal --pass fwd", ("9.9.0", 90), "cudnn-too-old", "one query", ("9.10.2", 90)),
    (f"2,4,64,64 --window 8 {FROM_THE_END}", ("9.9.0", 90), "cudnn-too-old", "Hopper", ("9.9.0", 80)),
    ("2,4,64,64 --window 8", ("9.10.1", 90), "cudnn-too-old", "9.10.2", ("9.10.2", 90)),
    ("2,4,64,160 --value-dim 96 --pass bwd", ("9.12.0", 90), "cudnn-too-old", "9.13.0", ("9.13.0", 90)),
    ("2,4,64,64 --deterministic --pass bwd", ("9.17.0", 100), "cudnn-too-old", "9.18.0", ("9.18.0", 100)),
    ("2,4,64,256 --pass bwd", ("9.22.0", 100), "head-too-large", "at most 128 on sm10x", ("9.23.0", 100)),
    ("2,4,64,256 --pass bwd", ("9.29.0", 120), "head-too-large", "at most 128 on sm12x", ("9.29.0", 103)),
    ("2,4,64,256 --value-dim 128 --pass bwd", ("9.29.0", 100), "head-too-large", "256", ("9.29.0", 90)),
    ("2,4,64,192 --pass bwd", ("9.29.0", 100), "head-too-large", "192", ("9.29.0", 90)),
    ("2,4,64,512 --pass bwd", ("9.29.0", 100), "head-too-large", "512", None),
    ("2,4,64,256 --dropout 0.1 --pass bwd", ("9.23.0", 100), "mask-combination", "256", ("9.23.0", 90)),
    ("2,4,1,256 --kv-length 64 --pass fwd", ("9.9.0", 100), "head-too-large", "9.9.0", ("9.10.2", 100)),
    ("2,4,64,64 --bias-shape 1,1,64,64", ("8.9.7", 80), "cudnn-too-old", "before Hopper", ("8.9.7", 90)),
    (f"2,4,64,64 --kv-length 128 --window 8 {FROM_THE_END}", ("9.5.1", 90), "cudnn-too-old", "unequal", ("9.6.0", 90)),
    ("2,4,64,64 --bias-shape 1,1,64,64 --bias-strides 0,0,1,64", ("9.19.0", 90), "unsupported-layout", "of 64", None),
    ("2,4,64,64", ("9.10.0", 90), "known-fault", "9.10.0", ("9.9.0", 90)),
    ("2,4,64,64 --pass bwd", ("9.10.1", 80), "known-fault", "9.10.1", ("9.10.2", 80)),
]  # fmt: skip


@pytest.mark.parametrize(("flags", "refused", "code", "said", "accepted"), LIMITS)
def test_the_frontends_limits(flags, refused, code, said, accepted):
    def refusals(version, sm):
        return frontend.refusals(passes_of(f"--shape {flags}")[0], Environment(version, sm=sm))

    (finding,) = refusals(*refused)
    assert (finding.code, said in finding.message) == (code, True), finding.message
    assert any("NVIDIA's frontend" in detail for detail in finding.details)
    assert not accepted or refusals(*accepted) == []


FAILING = {
    **{flags: code for flags, where, code, _, _ in LIMITS if where == ("9.19.0", 90) and code != "sequence-length"},
    "2,4,64,64 --bias-shape 2,1,64,60": "bias-shape",
    "2,4,64,64 --kv-lengths 64,70": "padded-lengths",
    "2,4,64,64 --bias-shape 2,1,64,64 --bias-offset 2": "misaligned-pointer",
    "70000,1,16,16": "batch-too-large",
    "2,8,64,36 --kv-heads 3": "head-groups",
}


@pytest.mark.parametrize(("flags", "code"), FAILING.items())
def test_a_fix_is_clear_of_what_it_mends(flags, code):
    report = diagnose(passes_of(f"--shape {flags}"), H200)
    validated(json.loads(report.render("json")))
    finding = next(each for each in report.findings if each.code == code)
    runnable = [fix for fix in finding.fixes if fix.command]
    assert (report.verdict, bool(runnable)) == ("failed", True)
    for fix in runnable:
        left = {
            each.code
            for problem in convs_of(fix.command)
            for each in OPERATION.rules.obstacles(problem, "graph", HOPPER)
        }
        assert left <= set(codes(report)) - {code}, fix.command
        assert "f32" not in fix.command
    assert all(fix.pytorch and fix.jax for fix in finding.fixes)
    assert finding.fixes[-1].pytorch.startswith("torch.backends.cuda.enable_cudnn_sdp(False)\n")


def test_the_engine_for_wide_heads_on_blackwell_is_not_guessed():
    (backward,), blackwell = passes_of("--shape 2,4,64,256 --pass bwd"), Environment("9.23.0", sm=100)
    outcomes = [
        OPERATION.predictions.without_asking(backward, "graph", blackwell, on_gpu).outcome for on_gpu in (False, True)
    ]
    assert outcomes == ["predicted", "skipped"]


@pytest.mark.parametrize(
    ("shape", "role", "strides", "found"),
    [
        ("2,4,64,64", "q", (17408, 4352, 68, 1), ["misaligned-strides"]),
        ("2,4,64,64", "v", (16388, 64, 256, 1), ["misaligned-strides"]),
        ("2,4,64,64", "dk", (16400, 4100, 64, 1), ["misaligned-strides"]),
        ("2,4,64,64", "k", (16384, 4096, 1, 64), ["unsupported-layout", "misaligned-strides"]),
        ("2,4,64,64", "q", (18432, 4608, 72, 1), []),
        ("1,4,64,64", "q", (16385, 64, 256, 1), []),
    ],
)
def test_strides_must_be_aligned(shape, role, strides, found):
    problem = passes_of(f"--shape {shape} --pass bwd")[0].but(strides=((role, strides),))
    assert [each.code for each in OPERATION.rules.obstacles(problem, "graph", HOPPER)] == found


def test_a_logged_execution_with_misaligned_strides_fails():
    healthy = log_text("attention-inference")
    sliced, aligned = (healthy.replace("32768,64,256,1", f"{128 * row},64,{row},1") for row in (260, 264))
    assert diagnose_log(text=aligned).verdict == "ok"
    for text in (sliced, sliced + healthy + healthy):
        report = diagnose_log(text=text)
        assert (report.verdict, codes(report)[0]) == ("failed", "misaligned-strides")


@pytest.mark.parametrize(
    ("reason", "code", "said"),
    [
        (
            "dK: stride 68 of dimension 2 times element size 2 bytes is not a multiple of the tensor's 16-byte "
            "alignment",
            "misaligned-strides",
            "dK has a stride of 68",
        ),
        ("SDPA FP16/BF16 requires SM80 (Ampere) or newer architecture", "unsupported-gpu", "sm80"),
        ("cuDNN SDPA on SM 10.7 requires cuDNN 9.25.0 or newer.", "cudnn-too-old", "sm107 needs cuDNN 9.25.0"),
        ("cuDNN attention requires attn_bias data pointer to be aligned to 16 bytes", "misaligned-pointer", "mask"),
        ("For cuDNN version below 9.12.0, a non-ragged Stats output must be packed", "unsupported-layout", "9.12.0"),
        ("cuDNN SDPA before version 9.26 can produce non-finite query gradients on SM90", "known-fault", "9.26"),
    ],
)
def test_the_words_of_recent_releases(reason, code, said):
    frames = "Traceback (most recent call last):\n    y = F.scaled_dot_product_attention(q, k, v)\n"
    finding = diagnose_log(text=f"{frames}RuntimeError: cuDNN Frontend error: {reason}").findings[0]
    assert (finding.code, said in finding.message) == (code, True), finding.message


@pytest.mark.parametrize(
    ("flags", "version", "pytorch", "who"),
    [
        ("2,4,64,64 --dropout 0.1", "9.19.0", "2.11.0+cu130", []),
        ("2,4,64,64 --dropout 0.1", "9.19.0", "2.12.1", ["PyTorch"]),
        ("2,4,128,64 --dropout 0.1", "9.19.0", None, ["PyTorch"]),
        ("2,4,2048,64 --window 8", "9.14.0", None, ["NVIDIA's frontend"]),
        ("2,4,2048,64 --window 8", "9.15.0", None, []),
    ],
)
def test_notes_go_by_the_versions(flags, version, pytorch, who):
    environment = Environment(version, sm=90, frameworks={"PyTorch": pytorch} if pytorch else {})
    notes = frameworks.limits(passes_of(f"--shape {flags}")[0], environment)
    assert [each.message.partition(" would not")[0] for each in notes] == who


def random_cases(seed, count=300, **fixed):
    random = Random(seed)
    return [random_problem(random, fixed, HOPPER) for _ in range(count)]


def test_random_cases_are_valid_varied_and_seeded():
    cases = random_cases(1)
    assert cases == random_cases(1) != random_cases(2)
    assert [each for each in cases if not each.well_formed or OPERATION.rules.obstacles(each, "graph", HOPPER)] == []
    assert len({(each.mask, each.pass_, each.dtype, each.layout) for each in cases}) == 24
    assert all(any(getattr(each, name) for each in cases) for name in ("window", "bias", "padded", "dropout"))
    assert {(each.dtype, each.mask) for each in random_cases(1, 20, dtype="f16", mask="causal")} == {("f16", "causal")}


def test_variations_are_valid_and_never_f32():
    for case in random_cases(3, 100) + random_cases(3, 20, dtype="f32"):
        for candidate in candidates.variations(case):
            assert candidate.problem.well_formed
            assert candidate.problem.dtype != "f32"
            assert candidate.pytorch
            assert candidate.jax


def test_resizing_takes_the_bias_and_the_lengths_along():
    (layer,) = passes_of("--shape 2,4,64,64 --bias-shape 2,1,1,64 --kv-lengths 64,9 --query-lengths 5,60 --pass bwd")
    small = layer.resized(batch=3, length=16, kv_length=32, head_dim=8)
    assert (small.q, small.k, small.v) == ((3, 4, 16, 8), (3, 4, 32, 8), (3, 4, 32, 64))
    assert (small.bias, small.query_lengths, small.kv_lengths) == ((3, 1, 1, 32), (5, 16, 5), (32, 9, 32))
    expanded = candidates.with_expanded_bias(layer).problem.resized(kv_length=32)
    assert (expanded.bias, expanded.bias_strides[2:]) == ((2, 1, 64, 32), (0, 1))
    assert all(case.resized(batch=1, length=3, kv_length=5).well_formed for case in random_cases(4, 100))


def test_the_json_says_that_rules_answered():
    code, report = report_of("attention --shape 2,8,64,64 --kv-heads 2 --mask causal --window 9 --target h200")
    schema = json.loads((ROOT / "cudnndiag/data/report.schema.json").read_text())["$defs"]
    forward, backward = report["attentions"]
    assert (code, report["evidence"], report["convolutions"]) == (0, "rules", [])
    assert any("rules answer" in notice for notice in report["notices"])
    assert (forward["pass"], backward["pass"], backward["k"], backward["window"]) == ("fwd", "bwd", [2, 2, 64, 64], 9)
    assert [(each["by"], each["verified"]) for each in forward["attempts"]] == [("rules", False)]
    assert set(forward) <= {*schema["attention"]["properties"], *schema["case"]["properties"]}


@pytest.mark.parametrize("flags", ["--dtype f32", "--engine 1"])
def test_what_only_a_gpu_shows_is_undetermined(flags):
    assert diagnose(passes_of(f"--shape 2,4,64,64 {flags}"), H200).verdict == "undetermined"


SUITE = """
[[conv]]
shape = [2, 8, 9, 9]
pass = "fwd"

[[attention]]
name = "wide"
shape = [2, 4, 64, 256]

[[attention]]
shape = [2, 4, 64, 36]
expect = "head-size"
"""


def test_a_suite_holds_both_operations_and_has_a_baseline(tmp_path):
    suite, old = tmp_path / "suite.toml", tmp_path / "old.json"
    suite.write_text(SUITE)
    report = validated(json.loads(check(suite, H200).render("json")))
    assert (report["verdict"], len(report["convolutions"]), len(report["attentions"])) == ("ok", 1, 4)
    old.write_text(json.dumps(report))
    on_ampere = check(suite, Settings(target="sm80"), baseline=old)
    assert (on_ampere.verdict, codes(on_ampere)[0]) == ("failed", "head-too-large")
    old.write_text(on_ampere.render("json"))
    assert check(suite, Settings(target="sm80"), baseline=old).verdict == "ok"
    suite.write_text(SUITE.replace("64, 256", "65, 256"))
    assert check(suite, Settings(target="sm80"), baseline=old).verdict == "failed"
    suite.write_text(SUITE + "stride = 2")
    with pytest.raises(InputError, match="stride"):
        check(suite, H200)
