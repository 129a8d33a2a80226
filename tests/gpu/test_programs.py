"""Real PyTorch programs under `run`, on a GPU. They all start at once, since most of their time is PyTorch's start."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import codes, compiled_layers, report_of
from tests.support.programs import line_of, written

pytestmark = pytest.mark.gpu
MODELS = ("resnet", "vit", "llama", "unet")
TRAINING = Path(__file__).with_name("training.py")
PROGRAMS = {
    "engine-70": """
        net = nn.Sequential(nn.Identity(), nn.Conv2d(128, 8, 3, 2, 1, bias=False)).cuda().bfloat16()
        net(torch.randn(3, 128, 28, 28, device="cuda").bfloat16()).float().square().sum().backward()
    """,
    "overflow": """
        net = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(4))).cuda()
        net[0].weight.data *= 300; net[1].weight.data *= 3000
        with torch.autocast("cuda"):
            print("loss", net(torch.randn(2, 16, 16, 16, device="cuda")).float().mean().item())
    """,
    "ranks": """
        torch.distributed.init_process_group("gloo")
        class Attend(nn.Module):
            def forward(self, x):
                with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
                    return F.scaled_dot_product_attention(x, x, x)
        net = nn.Sequential(nn.Conv2d(1, 1, 1), Attend()).cuda().half()
        for step in range(300):
            batch = 70000 if step == 299 and torch.distributed.get_rank() == 1 else 2
            net(torch.randn(batch, 1, 16, 16, device="cuda").half()).sum().backward()
    """,
    "late": """
        net = nn.Sequential(nn.Conv2d(8, 8, 3)).cuda()
        for step in range(3000):
            net(torch.randn(2, 8, 9, 9, device="cuda")).sum().backward()
        q = torch.randn(70000, 1, 16, 16, device="cuda", dtype=torch.half, requires_grad=True)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
            F.scaled_dot_product_attention(q, q, q).sum().backward()
    """,
    "sliced": """
        q, mask = (torch.randn(shape, device="cuda").half() for shape in ((2, 4, 128, 64), (2, 1, 128, 136)))
        for step in range(400):
            F.scaled_dot_product_attention(q, q, q, mask[..., :128])
        F.scaled_dot_product_attention(q, q, q, mask[..., 1:129]).sum().item()
    """,
    "f32-mask": """
        q, mask = torch.randn(2, 4, 128, 64).cuda().half(), torch.randn(2, 1, 128, 128).cuda()
        F.scaled_dot_product_attention(q, q, q, mask)
    """,
    "label": """
        net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()
        for step in range(3):
            F.cross_entropy(net(torch.randn(2, 3, 9, 9).cuda()), torch.tensor([1, 99]).cuda()).backward()
    """,
    "nan-loss": """
        net = nn.Sequential(nn.Conv2d(3, 8, 3)).cuda()
        print("loss", net(torch.randn(2, 3, 9, 9).cuda()).log().mean().item())
    """,
    "dead-scaler": """
        net = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)).cuda()
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler()
        for step in range(40):
            with torch.autocast("cuda"):
                loss = (net(torch.randn(2, 8, 9, 9).cuda()).float() * 0).sqrt().sum()
            optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
    """,
    "busy-scaler": """
        import torchvision
        torch.backends.cudnn.benchmark = True
        net = torchvision.models.resnet18(num_classes=10).cuda()
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.01), torch.amp.GradScaler(growth_interval=2)
        for step in range(80):
            with torch.autocast("cuda"):
                loss = F.cross_entropy(net(torch.randn(16, 3, 64, 64).cuda()), torch.randint(10, (16,)).cuda())
            optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
    """,
    "grid": """
        x, grid = torch.randn(70000, 1, 16, 16).cuda(), torch.rand(70000, 16, 16, 2).cuda()
        F.grid_sample(x, grid, align_corners=True).sum().item()
    """,
    "64-keys": """
        q = torch.randn(2, 4, 64, 64, device="cuda", dtype=torch.half, requires_grad=True)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
            F.scaled_dot_product_attention(q, q, q).square().sum().backward()
    """,
    "direct": """
        aten, one = torch.ops.aten, [1, 1]
        x, w, b = (torch.randn(shape).cuda() for shape in ((2, 8, 9, 9), (8, 8, 3, 3), 8))
        aten.cudnn_convolution(x, w[:4], one, one, one, 1, False, False, True)
        aten.cudnn_convolution_transpose(x, w[:, :2], one, [0, 0], one, one, 1, False, False, True)
        aten.cudnn_convolution_relu(x[:1], w, b, one, one, one, 1)
        aten.cudnn_convolution_add_relu(x, w, x, 2, b, one, one, one, 1)
        q, k, v, do = (torch.randn(2, 4, 128, 64).cuda().half() for _ in range(4))
        o, sums, *ends, seed, offset, _ = aten._cudnn_attention_forward(q, k, v, None, None, None, 128, 128, True)
        aten._cudnn_attention_backward(do, q, k, v, o, sums, seed, offset, None, None, None, 128, 128, 0.0, False)
    """,
    # PyTorch 2.11 with cuDNN 9.19 gets these gradients wrong, so the program says whether they are right.
    "packed": """
        aten, ends = torch.ops.aten, torch.tensor([0, 128, 384], dtype=torch.int32).cuda()
        q, k, v, do = (torch.randn(384, 4, 64).cuda().half() for _ in range(4))
        o, sums, *_, seed, offset, _ = aten._cudnn_attention_forward(q, k, v, None, ends, ends, 256, 256, True)
        got = aten._cudnn_attention_backward(do, q, k, v, o, sums, seed, offset, None, ends, ends, 256, 256, 0.0, False)
        wide = [each.double().requires_grad_() for each in (q, k, v)]
        parts = zip(*(each.transpose(0, 1).split([128, 256], 1) for each in wide))
        true = torch.cat([F.scaled_dot_product_attention(*part) for part in parts], 1).transpose(0, 1)
        pairs = zip(got, torch.autograd.grad(true, wide, do.double()))
        open("packed.txt", "w").write("ok" if all((a - b).abs().max() < 0.05 for a, b in pairs) else "failed")
    """,
    "uneven": """
        of_q, of_k = (torch.tensor(ends, dtype=torch.int32).cuda() for ends in ([0, 128, 256], [0, 128, 384]))
        q, k, v = (torch.randn(tokens, 4, 64).cuda().half() for tokens in (256, 384, 384))
        torch.ops.aten._cudnn_attention_forward(q, k, v, None, of_q, of_k, 128, 256, True, 0.0, True)
    """,
    "compiled-names": compiled_layers.PROGRAM,
    "compiled": """
        net = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).cuda()
        x = torch.randn(2, 8, 16, 16, device="cuda")
        expected = net(x).detach()
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph):
            captured = net(x)
        graph.replay()
        compiled = torch.compile(net)(x)
        compiled.sum().backward()
        assert torch.equal(captured, expected) and torch.allclose(compiled, expected, atol=1e-2)
    """,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module")
def results(folder):
    pytest.importorskip("torch")
    paths = {name: written(folder, source, f"{name}.py") for name, source in PROGRAMS.items()}
    others = [engine for engine in range(128) if engine != 70]
    rules = [
        {
            "rule_id": str(engine),
            "operation": "ConvBwdFilter",
            "engine": engine,
            "cudnn_version_start": 8000,
            "cudnn_version_end": -1,
        }
        for engine in others
    ]
    (folder / "errata.json").write_text(json.dumps({"version": 1, "rules": rules}))
    forcing = {"CUDNN_ERRATA_JSON_FILE": str(folder / "errata.json")}

    def under_run(flags, *words, **more):
        return report_of(["run", *flags.split(), "--", sys.executable, *map(str, words)], cwd=folder, **more)

    with ThreadPoolExecutor(20) as pool:
        started = {
            "engine-70": pool.submit(under_run, "--verify --save-tensors kept", paths["engine-70"], env=forcing),
            "engine-70, plain": pool.submit(under_run, "", paths["engine-70"], env=forcing),
            "64-keys, verified": pool.submit(under_run, "--verify", paths["64-keys"]),
            **{name: pool.submit(under_run, "", paths[name]) for name in ("grid", "64-keys")},
            **{
                name: pool.submit(under_run, "--verify", paths[name])
                for name in ("dead-scaler", "busy-scaler", "direct", "packed", "uneven", "f32-mask")
            },
            "ranks": pool.submit(
                under_run, "", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", paths["ranks"]
            ),
            **{name: pool.submit(under_run, "", paths[name]) for name in ("late", "sliced", "label", "compiled-names")},
            **{name: pool.submit(under_run, "--verify", paths[name]) for name in ("overflow", "compiled", "nan-loss")},
        }
        for name in MODELS:
            started[name] = pool.submit(under_run, "--verify", TRAINING, name, f"{name}.any")
            started[name, "run"] = pool.submit(under_run, "", TRAINING, name, f"{name}.run", "exact")
            pool.submit(subprocess.run, [sys.executable, TRAINING, name, f"{name}.alone", "exact"], cwd=folder)
    return started


def told(report):
    return (
        report["summary"],
        report["notices"],
        [(each["message"], each["details"], each["where"]) for each in report["findings"]],
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_raises_no_alarm(results, name):
    code, report = results[name].result()
    assert (code, {each["severity"] for each in report["findings"]} - {"note"}) == (0, set()), told(report)
    assert bool(report["attentions"]) == (name in ("vit", "llama"))
    assert all(case["where"][0]["module"] for key in ("convolutions", "attentions", "calls") for case in report[key])


@pytest.mark.parametrize("name", MODELS)
def test_the_losses_are_the_same_bit_for_bit(results, folder, name):
    assert (folder / f"{name}.run").read_text() == (folder / f"{name}.alone").read_text()


def test_a_wrong_engine_is_found_at_its_module_and_line(results, folder):
    code, report = results["engine-70"].result()
    finding = report["findings"][0]
    line = line_of(folder / "engine-70.py", "net(torch")
    assert (code, finding["code"]) == (1, "wrong-result"), told(report)
    assert finding["where"] == [{"module": "1", "file": "engine-70.py", "line": line, "rank": None}]
    assert (finding["fixes"][0]["proof"], finding["fixes"][0]["errata"]["rules"][0]["engine"]) == ("executed", 70)
    assert len(list((folder / "kept").glob("*.pt"))) == 1


def test_only_the_layer_that_overflows_is_named(results):
    _, report = results["overflow"].result()
    alarms = [(each["code"], each["where"][0]["module"]) for each in report["findings"] if each["severity"] != "note"]
    assert alarms == [("overflow", "1")], told(report)


def test_a_failure_on_one_rank_names_that_rank(results):
    finding = results["ranks"].result()[1]["findings"][0]
    assert (finding["category"], [(each["module"], each["rank"]) for each in finding["where"]]) == ("limit", [("1", 1)])


def test_a_new_shape_after_settling_is_diagnosed_in_full(results, folder):
    _, report = results["late"].result()
    assert codes(report)[0] == "batch-too-large", told(report)
    assert report["findings"][0]["where"][0]["line"] == line_of(folder / "late.py", "F.scaled_dot")
    assert max(case["executions"] for case in report["convolutions"]) < 200
    assert any("counts of executions" in notice for notice in report["notices"])


def test_a_new_alignment_after_settling_is_diagnosed_in_full(results, folder):
    _, report = results["sliced"].result()
    assert codes(report)[0] == "misaligned-pointer", told(report)
    assert line_of(folder / "sliced.py", "1:129") in [each["line"] for each in report["findings"][0]["where"]]


def test_an_earlier_fault_gives_the_programs_own_command(results):
    _, report = results["label"].result()
    assert codes(report)[0] == "earlier-fault", told(report)
    assert report["findings"][0]["fixes"][-1]["command"] == f"CUDA_LAUNCH_BLOCKING=1 {report['command']}"


def test_right_layers_do_not_make_a_nan_loss_ok(results):
    code, report = results["nan-loss"].result()
    assert (code, codes(report)[0]) == (3, "nan-loss"), told(report)


def test_compiled_code_and_cuda_graphs_run_and_the_report_says_what_it_did_not_see(results):
    code, report = results["compiled"].result()
    assert (code, "CUDA graph" in " ".join(report["notices"])) == (0, True), told(report)


def test_compiled_layers_have_their_names_and_lines(results, folder):
    code, report = results["compiled-names"].result()
    path = folder / "compiled-names.py"
    expected = {
        "convolutions": compiled_layers.layers_of(path, first="self.first(x)", second="self.second(x)"),
        "attentions": compiled_layers.layers_of(path, attention="F.scaled_dot_product_attention"),
    }
    for key, layers in expected.items():
        found = [{(each["module"], each["line"]) for each in case["where"]} for case in report[key]]
        assert (code, found) == (0, [layers] * 4), told(report)


def test_plain_run_fails_a_wrong_engine(results):
    code, report = results["engine-70, plain"].result()
    assert (code, codes(report)[0], report["findings"][0]["where"][0]["module"]) == (1, "wrong-result", "1"), told(
        report
    )


@pytest.mark.parametrize("name", MODELS)
def test_plain_run_verifies_a_healthy_model(results, name):
    code, report = results[name, "run"].result()
    assert (code, bool(re.search(r"[1-9]\d* verified|values not checked", report["summary"]))) == (0, True), told(
        report
    )


def test_only_a_dead_scaler_fails(results):
    (dead_code, dead), (busy_code, busy) = results["dead-scaler"].result(), results["busy-scaler"].result()
    assert (dead_code, codes(dead)[0]) == (1, "scaler-stalled"), told(dead)
    assert (busy_code, "overflow" in codes(busy)) == (0, True), told(busy)


def test_too_many_images_for_the_grid_sampler(results):
    _, report = results["grid"].result()
    assert (codes(report)[0], "70,000" in report["summary"]) == ("size-limit", True), told(report)


def test_the_programs_own_values_decide_on_a_fault_of_extreme_inputs(results):
    reports = [results[name].result()[1] for name in ("64-keys", "64-keys, verified")]
    assert [report["verdict"] for report in reports] == ["undetermined", "ok"], list(map(told, reports))


def test_direct_calls_of_cudnns_operators_are_verified(results):
    code, report = results["direct"].result()
    assert (code, "in 6 distinct passes" in report["summary"]) == (0, True), told(report)


def test_causal_sequences_of_two_lengths_earn_no_ok(results):
    _, report = results["uneven"].result()
    assert (report["verdict"], "ambiguous causal mask" in report["summary"]) == ("undetermined", True), told(report)


def test_packed_sequences_are_judged_as_autograd_judges_them(results, folder):
    _, report = results["packed"].result()
    assert report["verdict"] == (folder / "packed.txt").read_text(), told(report)
    assert "output" not in report["summary"]


def test_a_mask_of_another_type_is_pytorchs_fault_and_one_cast_cures_it(results):
    code, report = results["f32-mask"].result()
    finding = report["findings"][0]
    assert (code, finding["blame"]) == (1, "framework"), told(report)
    assert finding["fixes"][0]["pytorch"] == "attn_mask = attn_mask.to(query.dtype)"
    assert any("cudnndiag fix --verify" in each for each in report["notices"])
