"""`check MODEL.onnx`, on models that are built here."""

import random

import numpy
import pytest

import cudnndiag
from cudnndiag.core.suite import load_suite
from cudnndiag.models.inputs import onnx_suite
from tests.support import codes, report_of, run

onnx = pytest.importorskip("onnx")
helper = onnx.helper
node = helper.make_node
pytestmark = pytest.mark.models
H200 = cudnndiag.Settings(target="h200")
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]


def info(name, shape=None, kind=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def saved(folder, nodes, x=(2, 4, 9, 10), w=(4, 4, 3, 3), inputs=(), functions=(), **how):
    weights = onnx.numpy_helper.from_array(numpy.ones(w, "f"), "w")
    graph = helper.make_graph(nodes, "g", [info("x", x), *inputs], [info(nodes[-1].output[0])], [weights])
    path = str(folder / "model.onnx")
    onnx.save(helper.make_model(graph, opset_imports=OPSETS, functions=functions), path, **how)
    return path


def conv(source="x", result="y", kind="Conv", **attributes):
    return node(kind, [source, "w"], [result], name=f"to-{result}", **attributes)


@pytest.mark.parametrize(
    ("kind", "attributes", "pads", "result"),
    [
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, (1, 0, 1, 1), (5, 5)),
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [2, 2]}, (1, 1, 1, 0), (5, 5)),
        ("Conv", {"auto_pad": "VALID", "dilations": [2, 1]}, (0, 0, 0, 0), (5, 8)),
        ("Conv", {"pads": [0, 1, 2, 3]}, (0, 1, 2, 3), (9, 12)),
        ("ConvTranspose", {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 0]}, (1, 1, 1, 1), (18, 19)),
        ("ConvTranspose", {"strides": [2, 2], "auto_pad": "SAME_UPPER"}, (0, 0, 1, 1), (18, 20)),
        ("ConvTranspose", {"strides": [2, 2], "output_shape": [20, 20]}, (0, 1, 0, 0), (20, 20)),
    ],
)
def test_padding(kind, attributes, pads, result, tmp_path):
    report = cudnndiag.check(saved(tmp_path, [conv(kind=kind, **attributes)]), H200)
    (layer,) = (case.subject for case in report.cases)
    assert (layer.pad + layer.post_pad, (layer.x if layer.transposed else layer.y)[2:]) == (pads, result)
    assert report.verdict == "ok", report.render()


def test_open_sizes_external_weights_and_the_command(tmp_path):
    how = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = saved(tmp_path, [conv(group=2)], x=("n", 8, "h", None), **how)
    for flags, words in [
        ("", "x [n,8,h,?]"),
        ("--input-shape z=1,8,9,9", "no input 'z'"),
        ("--input-shape x=1,3,9,9", "does not fit"),
        ("--input-shape 1,8,9,9", "name and sizes"),
        (f"--input-shape x=1,8,9,9 --emit-suite {path}", "overwrite"),
        (f"--input-shape x=1,8,9,9 --output {tmp_path}/weights", "overwrite"),
    ]:
        done = run(f"check {path} --target h200 {flags}")
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    (tmp_path / "weights").unlink()
    (tmp_path / "old.json").write_text('{"schema_version": 1}')
    flags = "--input-shape x=3,8,9,9 --baseline old.json --target h200"
    code, report = report_of(f"check model.onnx {flags} --emit-suite s.toml", cwd=tmp_path)
    assert (code, report["convolutions"][0]["where"][0]["module"]) == (0, "to-y")
    assert report["command"] == f"cudnndiag check model.onnx {flags}"
    assert [(each.name, each.problems[0].x) for each in load_suite(tmp_path / "s.toml")] == [("to-y", (3, 8, 9, 9))]


def test_subgraphs_and_functions(tmp_path):
    flag = onnx.TensorProto.BOOL

    def branch(name, step):
        return helper.make_graph([conv(result=name, strides=[step] * 2)], name, [], [info(name)])

    loop = helper.make_graph(
        [conv("carried", "next", pads=[1] * 4)],
        "loop",
        [info("i", [], onnx.TensorProto.INT64), info("go", [], flag), info("carried", ["n", 4, 9, 10])],
        [info("go", [], flag), info("next")],
    )
    scan = helper.make_graph([conv("frame", "seen")], "scan", [info("frame")], [info("seen")])
    function = helper.make_function("own", "Block", ["x", "w"], ["f"], [conv(result="f", dilations=[2, 2])], OPSETS)
    nodes = [
        node("If", ["c"], ["either"], then_branch=branch("a", 2), else_branch=branch("b", 3)),
        node("Loop", ["", "c", "x"], ["looped"], body=loop),
        node("Scan", ["film"], ["scanned"], body=scan, num_scan_inputs=1),
        node("Block", ["x", "w"], ["y"], domain="own"),
    ]
    inputs = [info("c", [], flag), info("film", [5, "n", 4, 7, 7])]
    path = saved(tmp_path, nodes, x=("n", 4, 9, 10), inputs=inputs, functions=[function])
    suite = onnx_suite(path, {"x": (2, 4, 9, 10)})
    assert sorted(each.name.split("_")[0] for each in suite.layers) == ["to-a", "to-b", "to-f", "to-next", "to-seen"]
    assert not suite.gaps


def test_what_is_not_checked_is_never_ok(tmp_path):
    nodes = [conv(), node("Mystery", ["y"], ["m"], domain="own"), conv("m", "z")]
    report = cudnndiag.check(saved(tmp_path, nodes), H200)
    assert (report.verdict, len(report.cases), "to-z" in report.notices[0]) == ("undetermined", 1, True)
    assert cudnndiag.check(saved(tmp_path, [node("Relu", ["x"], ["y"])]), H200).verdict == "undetermined"
    assert codes(cudnndiag.check(saved(tmp_path, [conv()], w=(4, 3, 3, 3)), H200))[0] == "channel-mismatch"


def test_inline_weights_are_not_loaded(tmp_path):
    from cudnndiag.models.onnx_file import read_model

    path = saved(tmp_path, [conv()], w=(4096, 4, 3, 3))
    assert read_model(path).ByteSize() < 500
    assert onnx_suite(path, {}).layers[0].problems[0].w == (4096, 4, 3, 3)


def test_damaged_files(tmp_path):
    path, damaged, chance = tmp_path / "model.onnx", 0, random.Random(1)
    saved(tmp_path, [conv(auto_pad="SAME_UPPER", strides=[2, 2]), conv("y", "z", "ConvTranspose")], w=(4, 4, 1, 1))
    whole = path.read_bytes()
    for content in (b"", b"[[conv]]\n", whole[:-12]):
        path.write_bytes(content)
        with pytest.raises(cudnndiag.InputError, match="no ONNX model"):
            onnx_suite(str(path), {})
    for _ in range(1500):
        at = chance.randrange(len(whole))
        path.write_bytes(whole[:at] + chance.randbytes(1) + whole[at + 1 :])
        try:
            onnx_suite(str(path), {})
        except cudnndiag.InputError:
            damaged += 1
    assert damaged
