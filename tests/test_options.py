"""Flags to convolutions and back."""

import pytest
from hypothesis import given

from cudnndiag import InputError, convolution
from cudnndiag.ops.command_lines import command_of
from tests.support import conv_of, convs_of
from tests.support.strategies import small_convs


def test_defaults():
    convs = convs_of("--shape 32,64,56,56")
    assert [conv.pass_ for conv in convs] == ["fwd", "dgrad", "wgrad"]
    assert (convs[0].w, convs[0].y, convs[0].compute, convs[0].api) == ((64, 64, 3, 3), (32, 64, 54, 54), "f32", "both")
    assert [(conv.pass_, conv.compute) for conv in convs_of("--shape 2,8,9,9 --dtype int8")] == [("fwd", "i32")]
    assert conv_of("--shape 2,8,9,9 --dtype double").compute == "f64"
    assert conv_of("--shape 2,8,9,9 --groups 4 --out-channels 12 --kernel 1,5").w == (12, 2, 1, 5)


@pytest.mark.parametrize("spelling", ["f16", "half", "FP16", "float16", "torch.float16", "CUDNN_DATA_HALF"])
def test_spellings_of_a_type(spelling):
    assert conv_of(f"--shape 2,8,9,9 --dtype {spelling}").dtype == "f16"


@pytest.mark.parametrize("shape", ["2,8,9,9", "2x8x9x9", "[2, 8, 9, 9]", "(2,8,9,9,)", "2 8 9 9", (2, 8, 9, 9)])
def test_spellings_of_a_shape(shape):
    assert convolution(shape=shape)[0].x == (2, 8, 9, 9)


def test_a_transposed_layer_is_the_data_gradient():
    conv = conv_of("--transposed --shape 1,4,32,32 --filter 4,2,4,4 --stride 2 --pad 1 --output-pad 1 --pass fwd")
    assert (conv.pass_, conv.y, conv.x, conv.well_formed) == ("dgrad", (1, 4, 32, 32), (1, 2, 65, 65), True)


@pytest.mark.parametrize(
    ("flags", "api"),
    [("--algo 1", "legacy"), ("--scale-type f32", "legacy"), ("--engine 3", "graph"), ("--alignment 16", "graph")],
)
def test_a_flag_of_one_api_implies_it(flags, api):
    assert conv_of(f"--shape 2,8,9,9 {flags}").api == api


def test_an_algorithm_name_has_a_number_in_each_pass():
    assert [conv.algo for conv in convs_of("--shape 2,8,9,9 --algo fft")] == [4, 2, 2]


def test_one_axis_is_lifted_to_two():
    conv = conv_of("--shape 2,8,9 --pad 1 --stride 2 --input-strides 100,10,1").lifted()
    assert (conv.x, conv.w, conv.y, conv.pad, conv.stride) == ((2, 8, 1, 9), (8, 8, 1, 3), (2, 8, 1, 5), (0, 1), (1, 2))
    assert conv.x_strides == (100, 10, 9, 1)


@given(small_convs())
def test_a_printed_command_gives_the_same_convolution(conv):
    assert convs_of(command_of([conv])) == [conv]


@pytest.mark.parametrize(
    "flags",
    [
        "--transposed --shape 1,4,8,8 --filter 2,2,4,4 --stride 2 --output-pad 1,0 --bias --output-dtype f16",
        "--transposed --shape 1,4,8,8 --filter 4,2,4,4 --output-shape 2,3,4,5 --input-strides 999,99,9,1",
        "--shape 0,8,9,9 --filter 4,3,3 --pad -1 --stride 0 --groups 0 --output-shape 1,2,3,4,5",
        "--shape 2,8,9,9 --engine 3 --knob k2=1 --knob SPLIT_K=-1 --knob 99=0 --alignment 32 --workspace 1.5KiB",
        "--shape 2,8,9,9 --algo FFT --activation relu --bias --deterministic --alpha 1e-7",
    ],
)
def test_so_does_that_of_an_unusual_or_impossible_one(flags):
    assert sorted(convs_of(command_of(convs_of(flags))), key=repr) == sorted(convs_of(flags), key=repr)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": None}, "needs --shape"),
        ({"shape": "2,8,a"}, "whole numbers"),
        ({"shape": "2,8"}, "3 to 5 numbers"),
        ({"shape": "2,8,9,99999999999999999999999"}, "numbers up to"),
        ({"pad": "1,2,3"}, "one for each spatial axis"),
        ({"dtype": "f17"}, "f16, bf16"),
        ({"alpha": "nan"}, "a finite number"),
        ({"workspace": "-1"}, "a size in bytes"),
        ({"groups": True}, "whole number"),
        ({"filter": "8,8,3,3", "kernel": 3}, "either --filter"),
        ({"output_pad": 1}, "transposed layer"),
        ({"knob": "TILE_SIZE=1"}, "needs the engine"),
        ({"engine": 1, "knob": "TILESIZE=1"}, "Did you mean TILE_SIZE"),
        ({"engine": 1, "algo": 1}, "--algo is for the legacy API and --engine for the graph API"),
        ({"algo": "GEMM"}, "the dgrad pass has no algorithm 'GEMM'"),
        ({"input_strides": "1,2,3"}, "needs 4 numbers"),
        ({"strides": 2}, "Did you mean stride?"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(InputError) as error:
        convolution(**{"shape": "2,8,9,9"} | options)
    assert words in str(error.value)
