"""Pasted reports get their cure, in the reporter's own terms. Every text here was made up for this file."""

import re

import pytest

from cudnndiag import InputError, diagnose_log
from cudnndiag.commands.explain import explanation_of
from cudnndiag.core.resources import table
from cudnndiag.render import as_markdown, as_text
from tests.support import conv_of, report_of

FAILED_IN_CT2 = "RuntimeError: cuDNN failed with status CUDNN_STATUS_EXECUTION_FAILED\n"
NO_HANDLE = "E0102 03:04:05.000006 7 cuda_dnn.cc:535] Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n"
IN_TORCH = """Traceback (most recent call last):
  File "/w/learn.py", line 7, in <module>
    y = net(x)
  File "/e/site-packages/torch/nn/functional.py", line 20, in batch_norm
    return torch.batch_norm(
RuntimeError: cuDNN error: CUDNN_STATUS_{}
"""
NO_PLAN = "RuntimeError: cuDNN Frontend error: [cudnn_frontend] Error: No execution plans support the graph.\n"
NO_ENGINE = "RuntimeError: GET was unable to find an engine to execute this computation\n"
IN_JULIA = """ERROR: LoadError: CUDNNError: CUDNN_STATUS_{} (code 3)
Stacktrace:
 [1] {}(d::Ptr{{Nothing}})
   @ cuDNN ~/.julia/packages/cuDNN/xxxxx/src/libcudnn.jl:9
 [2] top-level scope
   @ ~/work/fit.jl:3
"""
HARMLESS = """CuDNN (v8302) function cudnnConvolutionBackwardData() called:
    Info: Traceback contains 2 message(s)
        Error: CUDNN_STATUS_BAD_PARAM; Reason: dimA[i] <= 0
        Error: CUDNN_STATUS_BAD_PARAM; Reason: initStatus = getXDescriptor(conv, &xDescCompat)
Time: 2022-05-01T10:00:00.000001 (0d+0h+0m+9s since start)
Process=10; Thread=10; GPU=NULL; Handle=NULL; StreamId=NULL.
"""


def text_of(paste):
    return " ".join(as_text.render(diagnose_log(text=paste)).split())


CURED = {
    "a bare load error": ("Error: Could not load library libcudnn_ops_infer.so.8", "missing-library", "cuDNN 8"),
    "an old driver, and a handle that is not destroyed": (
        NO_HANDLE.replace("INTERNAL_ERROR", "NOT_INITIALIZED") + "E cuda_dnn.cc:9] possibly insufficient driver "
        "version: 390.1\nE cuda_dnn.cc:3] could not destroy cudnn handle: CUDNN_STATUS_BAD_PARAM\nGTX780\n",
        "undetermined",
        "upgrade the driver",
    ),
    "JAX without cuDNN": ("Unable to load cuDNN. Is it installed? (Set", "missing-library", '"jax[cuda12]"'),
    "an old layer": ("ImportError: cannot import name 'CuDNNLSTM' from 'x'", "framework-mismatch", "layers.LSTM("),
    "a submodule": ("a.h:3:10: fatal error: cudnn_frontend.h: No such file", "does-not-compile", "git submodule"),
    "a warning of NVRTC": (
        "UserWarning: Applied workaround for CuDNN issue, install nvrtc.so (Triggered internally at a.cpp:8.)",
        "missing-dependency",
        "link libnvrtc.so",
    ),
    "two runtimes": ("RuntimeError: Multiple libcudart libraries found", "missing-dependency", "CUDART_LIB_NAME="),
    "an old header": ("a.cpp:2:5: error: 'cudnnFoo_v7' was not declared here", "does-not-compile", "other cudnn.h"),
    "a part that WhisperX lacks": (
        "whisperx says:\nCould not locate cudnn_ops_infer64_8.dll. Please make sure\nIt is not in e\\torch\\lib",
        "missing-library",
        "ctranslate2>=4.6.3",
    ),
    "a build for an older cuDNN": (
        "CUDNN\uff1a8.6.0\n(PreconditionNotMet) The third-party dynamic library (cudnn64_7.dll) that Paddle depends on",
        "framework-mismatch",
        "built for cuDNN 8.6",
    ),
    "NVRTC without its version": (
        "Could not load library libcudnn_cnn_infer.so.8. Error: libnvrtc.so: cannot open shared object file",
        "missing-dependency",
        "link libnvrtc.so to the versioned",
    ),
    "a linker": ("/usr/bin/ld: cannot find -lcudnn\ncollect2: error", "does-not-compile", "LIBRARY_PATH=FOLDER"),
    "CMake": (
        "CMake Error at cmake/Gpu.cmake:9 (message):\n  Could NOT find CUDNN (missing: CUDNN_LIBRARY)",
        "does-not-compile",
        "-DCUDNN_ROOT=",
    ),
    "Flux without cuDNN.jl": ("┌ Warning: Package cuDNN not found in current path.", "missing-library", "Pkg.add"),
    "a provider beside an old PyTorch": (
        "[E:onnxruntime:Default] LoadLibrary failed with error 126 when trying to load onnxruntime_providers_cuda.dll"
        "\n\ntorch==2.2.2+cu121\n",
        "missing-dependency",
        "upgrade PyTorch to 2.4",
    ),
    "a provider alone": (
        "[W:onnxruntime:Default] Failed to create CUDAExecutionProvider. Please reference the manual.",
        "missing-dependency",
        "and cuDNN 9, and put",
    ),
    "an old PyTorch from conda": (
        "RuntimeError: cuDNN version mismatch: PyTorch was compiled against 7005 but linked against 7201",
        "framework-mismatch",
        'conda install "cudnn=7.0.5"',
    ),
    "TensorFlow's words alone": (
        "Failed to get convolution algorithm. This is probably because cuDNN failed to initialize",
        "undetermined",
        "TF_FORCE_GPU_ALLOW_GROWTH=true",
    ),
    "PyTorch under JAX": ("import torch\nfrom jaxlib.xla_extension import x\n" + NO_HANDLE, "undetermined", "whl/cpu"),
    "negative padding in PyTorch": ("RuntimeError: negative padding is not supported", "bad-padding", "F.pad(x"),
    "two copies on Windows": (
        'OSError: [WinError 127] The specified procedure could not be found. Error loading "D:\\v\\Lib\\site-packages'
        '\\torch\\lib\\cudnn_cnn64_9.dll" or one of its dependencies.\n\nnvidia-cudnn-cu12==9.5.1.17\ntorch==2.6.0\n',
        "mixed-installation",
        "pip uninstall nvidia-cudnn-cu12",
    ),
    "link time reference": (
        "Could not load library libcudnn_cnn_train.so.8. Error: /srv/cuda/lib64/libcudnn_cnn_train.so.8: symbol _Z1fv, "
        "version libcudnn_cnn_infer.so.8 not defined in file libcudnn_cnn_infer.so.8 with link time reference\n",
        "mixed-installation",
        "take /srv/cuda/lib64 off LD_LIBRARY_PATH",
    ),
    "a framework for the other major version": (
        "Could not load library libcudnn_ops_infer.so.8. Error: libcudnn_ops_infer.so.8: cannot open shared object "
        "file\n\n[pip3] ctranslate2==4.3.1\n[pip3] nvidia-cudnn-cu12==9.1.0.70\n",
        "framework-mismatch",
        'pip install -U "ctranslate2>=4.6.3"',
    ),
    "a wheel off the path": (
        "[E:onnxruntime:Default] Failed to load library libonnxruntime_providers_cuda.so with error: libcudnn.so.9: "
        "cannot open shared object file\n\nonnxruntime-gpu    1.22.0\nnvidia-cudnn-cu12    9.10.2.21\n",
        "library-off-path",
        "onnxruntime.preload_dlls()",
    ),
    "two wheels": (
        FAILED_IN_CT2 + "\nnvidia-cudnn-cu11==9.1.0.70\nnvidia-cudnn-cu12==9.1.0.70\nctranslate2==4.5.0\n",
        "wheel-conflict",
        "pip uninstall -y nvidia-cudnn-cu11 nvidia-cudnn-cu12",
    ),
    "a dropped GPU": (
        FAILED_IN_CT2 + "GPU 0: Tesla V100-SXM2\nnvidia-cudnn-cu12    9.12.0.46\n",
        "unsupported-gpu",
        "nvidia-cudnn-cu12<9.11",
    ),
    "a GPU newer than the build": (
        "PyTorch version: 2.4.1+cu121\nGPU 0: NVIDIA GeForce RTX 5090\n" + IN_TORCH.format("EXECUTION_FAILED"),
        "unsupported-gpu",
        "for CUDA 12.8 or later",
    ),
    "an old driver": (
        "| NVIDIA-SMI 470.57.02   Driver Version: 470.57.02   CUDA Version: 11.4 |\nnvidia-cudnn-cu12   9.1.0.70\n"
        + FAILED_IN_CT2,
        "driver-too-old",
        "525.60.13",
    ),
    "memory in TensorFlow": (
        "E tensorflow/stream_executor/cuda/cuda_dnn.cc:329] Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED",
        "out-of-memory",
        "TF_FORCE_GPU_ALLOW_GROWTH=true",
    ),
    "memory in Julia": (IN_JULIA.format("ALLOC_FAILED", "check"), "out-of-memory", "CUDA.reclaim()"),
    "padding in Julia": (
        IN_JULIA.format("BAD_PARAM", "cudnnSetConvolutionNdDescriptor"),
        "undetermined",
        "if the padding is negative, crop the input",
    ),
    "a mask in Keras": (
        "InvalidArgumentError: You are passing a RNN mask that does not correspond to right-padded sequences, while "
        "using cuDNN, which is not supported.",
        "sequence-lengths",
        "use_cudnn=False",
    ),
    "attention in Transformer Engine": (
        "RuntimeError: /TransformerEngine/transformer_engine/common/fused_attn/fused_attn_fp8.cu:12 in function f: "
        "cuDNN Error: [cudnn_frontend] Error: No execution plans support the graph.",
        "undetermined",
        "NVTE_FUSED_ATTN=0",
    ),
    "a feature of a later version": (
        'File "/e/flashinfer/gemm.py", line 1\nRuntimeError: cuDNN mm_fp4 requires backend version >= 91002, '
        "found 90701.\nnvidia-cudnn-cu13    9.7.1.26",
        "framework-mismatch",
        '"nvidia-cudnn-cu13>=9.10,<10"',
    ),
    "zlib": (
        "Could not locate zlibwapi.dll. Please make sure it is in your library path!",
        "missing-dependency",
        "PATH",
    ),
    "a jax newer than its jaxlib": (
        "Outdated cuDNN installation found.\nVersion JAX was built against: 8907\nMinimum supported: 9100\n"
        "Installed version: 8907\n",
        "framework-mismatch",
        "jax<=0.4.28",
    ),
    "MIOpen": ("RuntimeError: miopenStatusUnknownError", "other-library", "cuDNN is not involved"),
    "a removed function": (
        "rnn.cc:40:3: error: 'cudnnSetRNNDescriptor_v6' was not declared in this scope",
        "does-not-compile",
        "cuDNN 8.9",
    ),
    "an XLA convolution without its library": (
        "RuntimeError: Failed to determine best cudnn convolution algorithm for:\n"
        "%c = (f32[1,8,8,4]{2,1,3,0}, u8[0]{0}) custom-call(f32[1,8,8,2]{2,1,3,0} %a, f32[1,1,2,4]{1,0,2,3} %b), "
        "window={size=1x1}, dim_labels=b01f_01io->b01f, "
        'custom_call_target="__cudnn$convForward"\n\nOriginal error: UNIMPLEMENTED: DNN library is not found.\n',
        "undetermined",
        "if the GPU's memory is taken",
    ),
    "a handle of an unnamed framework": (NO_HANDLE, "undetermined", "TF_FORCE_GPU_ALLOW_GROWTH=true"),
    "no DNN in TensorFlow": ("tensorflow.python.errors: No DNN in stream executor.", "undetermined", "[and-cuda]"),
    "a CUDA from before the GPU": (
        IN_TORCH.format("MAPPING_ERROR") + "I have CUDA 9.2 and a Tesla T4. With a GTX 1070, it works.\n",
        "undetermined",
        "for CUDA 10.0 or later",
    ),
    "an old PyTorch": (IN_TORCH.format("EXECUTION_FAILED") + "torch==1.3.1\n", "undetermined", "the GPU is newer"),
    "a warning of TensorRT": (
        "[W] TensorRT was linked against cuDNN 8.4.1 but loaded cuDNN 8.2.0",
        "framework-mismatch",
        "install cuDNN 8.4.1",
    ),
    "a warning of Paddle": (
        "The installed Paddle is compiled with CUDNN 9.7, but CUDNN version in your machine is 9.1, which",
        "framework-mismatch",
        '"nvidia-cudnn-cu12>=9.7,<10"',
    ),
    "a later cuDNN under MXNet": (
        "cuDNN lib mismatch: linked-against version 8302 != compiled-against version 8005.",
        "framework-mismatch",
        "ignore the warning",
    ),
    "a number that OpenCV misreads": (
        "cuDNN reports version 91.2 which is not compatible with the version 9.12 with which OpenCV was built",
        "harmless-message",
        "misreads the version number of cuDNN 9.12",
    ),
    "Theano's header": (
        "Mixed dnn version. The header is version 6020 while the library is version 7003.",
        "framework-mismatch",
        "install cuDNN 6.0.20",
    ),
    "a status by TensorRT's number": (
        "[TRT] a.cpp (9) - Cudnn Error in execute: 7",
        "undetermined",
        "two CUDA contexts",
    ),
    "a status as a class": ("wrapper.cudnnStatusArchMismatch", "unsupported-gpu", "none runs below sm30"),
    "a slow layer of Keras": (
        "Layer gru_2 will not use cuDNN kernels since it doesn't meet the criteria.",
        "not-used",
        "recurrent_dropout=0",
    ),
    "Flux without its import": (
        "using Flux, CUDA\nConv((1, 1), 2 => 2)\nERROR: Scalar indexing is disallowed.",
        "not-used",
        "using CUDA, cuDNN",
    ),
    "scattered weights": (
        "UserWarning: RNN module weights are not part of single contiguous chunk of memory.",
        "slow-layout",
        "flatten_parameters()",
    ),
    "one header of several": (
        "/opt/c/cudnn.h:61:10: fatal error: cudnn_ops_infer.h: No such file or directory",
        "does-not-compile",
        "every cudnn*.h",
    ),
    "a changed signature": (
        "a.c:4:1: error: too few arguments to function 'cudnnStatus_t cudnnSetPooling2dDescriptor(int)'",
        "does-not-compile",
        "update the source",
    ),
    "no link flag": ("a.c:(.text+0x1): undefined reference to `cudnnCreate'", "does-not-compile", "-lcudnn"),
    "an old CMake script": (
        'Could NOT find CUDNN: Found unsuitable version "..", but',
        "does-not-compile",
        "version.h",
    ),
    "a short file": ("OSError: /opt/c/libcudnn.so.9: file too short", "broken-library", "cp -P"),
    "a dialog of Windows": ("It cannot proceed because cudnn64_8.dll was not found.", "missing-library", "on PATH"),
    "no wheel": ("ERROR: No matching distribution found for nvidia-cudnn-cu13==9.1", "no-cudnn", "index versions"),
    "no package": ("E: Unable to locate package libcudnn9-cuda-12", "no-cudnn", "NVIDIA's repository"),
    "no NVIDIA GPU": (
        "OSError: libcudnn.so.8: cannot open shared object file\nMy laptop does not have an NVIDIA GPU.",
        "missing-library",
        "run it on the CPU",
    ),
    "a file that is shown to be there": (
        "faster-whisper: libcudnn_ops.so.9: cannot open shared object file\nI see /e/site-packages/x/libcudnn_ops.so.9",
        "library-off-path",
        "LD_LIBRARY_PATH=/e/site-packages/x:",
    ),
    "no zlib, and no NVIDIA GPU in another machine": (
        "Could not locate zlibwapi.dll. Please make sure it is in your library path!\nMy AMD GPU needs none.",
        "missing-dependency",
        "zlibwapi.dll",
    ),
    "a path that only the error shows": (
        "OSError: /v/site-packages/nvidia/cudnn/lib/libcudnn.so.8: cannot open shared object file: No such file",
        "missing-library",
        "cuDNN 8",
    ),
    "a path that ls does not find": (
        "libcudnn.so.8: cannot open shared object file\n"
        "ls: cannot access '/v/site-packages/nvidia/cudnn/lib/libcudnn.so.8': No such file or directory",
        "missing-library",
        "cuDNN 8",
    ),
    "a permuted input": (
        "x = y.permute(0, 2, 1)\nRuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED",
        "undetermined",
        "x.contiguous()",
    ),
    "a call from before cuDNN 6": (
        "a.c:4:1: error: too few arguments to function 'cudnnSetConvolution2dDescriptor'",
        "does-not-compile",
        "CUDNN_DATA_FLOAT",
    ),
    "an archive of ONNX Runtime": (
        "onnxruntime-linux-x64-gpu-1.16.3, cuDNN version: 9.2\nFailed to create CUDAExecutionProvider.",
        "framework-mismatch",
        "needs cuDNN 8",
    ),
    "an old NVRTC on the path": (
        "Could not load library libcudnn_cnn_train.so.8. Error: /opt/c9/libnvrtc.so: undefined symbol: nvrtcX",
        "broken-library",
        "take /opt/c9 off LD_LIBRARY_PATH",
    ),
    "a linker and a short file": ("/opt/c/libcudnn.so: file not recognized: File truncated", "broken-library", "again"),
    "CMake that goes on": ("-- Could NOT find CUDNN (missing: CUDNN_LIBRARY)", "not-used", "-DCUDNN_ROOT"),
    "the driver's name under WSL": (
        "WSL2, cuDNN 8\nOSError: libcuda.so: cannot open shared object file",
        "missing-dependency",
        "/usr/lib/wsl/lib",
    ),
    "a GPU from before cuDNN": (
        IN_TORCH.format("ARCH_MISMATCH") + "Its compute capability is 2.1.",
        "unsupported-gpu",
        "enabled = False",
    ),
    "TF32": (
        "conv2d on A100\nAssertionError: Tensor-likes are not close!\nGreatest absolute difference: 0.004 at",
        "values-differ",
        "allow_tf32 = False",
    ),
    "a status as people type it": ("It stops with cudnn status alloc failed", "out-of-memory", "smaller batch"),
    "a status by dlib's number": (
        "Error while calling cudnnCreate(&h) in file /s/cudnn_dlibapi.cpp:7. code: 2, reason: CUDA Resources",
        "out-of-memory",
        "nvidia-smi",
    ),
    "memory in Caffe": (
        "F1 m.cpp:1] Check failed: error == cudaSuccess (2 vs. 0) out of memory\ncaffe::X",
        "out-of-memory",
        "without cuDNN",
    ),
    "two versions in Caffe2": (
        "cuDNN compiled (7301) and runtime (7104) versions mismatch",
        "framework-mismatch",
        "install cuDNN 7.3.1",
    ),
    "a JAX for cuDNN 8": (NO_HANDLE + "jaxlib.xla\njax==0.4.20\ncuDNN version: 9.1\n", "undetermined", '>=8,<9"'),
    "PyTorch 1.8.0": (IN_TORCH.format("NOT_INITIALIZED") + "torch==1.8.0\n", "undetermined", "to 1.8.1"),
    "PyTorch 1.8 by its traceback": (
        'File "/e/torch/nn/modules/module.py", line 889, in _call_impl\n' + IN_TORCH.format("NOT_INITIALIZED"),
        "undetermined",
        "to 1.8.1",
    ),
    "attention in PyTorch 2.5.0": (NO_PLAN + "torch==2.5.0\n", "undetermined", "to 2.5.1"),
    "bf16 before Ampere": (NO_ENGINE + "bfloat16 on a Tesla V100\n", "undetermined", "in place of bf16"),
    "a second cuDNN under PyTorch": (NO_ENGINE, "undetermined", "in a new environment"),
    "no algorithm in an old PyTorch": (
        "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution",
        "undetermined",
        "support this GPU",
    ),
    "an RNN under autocast": ("with autocast(): LSTM(x)\n" + IN_TORCH.format("BAD_PARAM"), "undetermined", "in f32"),
    "an RNN's state": (
        "out = GRU(x, h0)\nRuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "undetermined",
        "move the state",
    ),
    "a masked RNN in TensorFlow": ("CUDNN_STATUS_BAD_PARAM [Op:CudnnRNNV3]", "undetermined", 'padding="post"'),
    "a fork": ("under gunicorn\n" + IN_TORCH.format("NOT_INITIALIZED"), "undetermined", "with `spawn`"),
    "an update": (FAILED_IN_CT2 + "It began after upgrading.\nGPU: T4\n", "undetermined", "go back to the release"),
    "PyTorch's own word on the GPU": (
        "UserWarning: Some GPU with CUDA capability sm_120 is not compatible with the current PyTorch installation.\n"
        + IN_TORCH.format("EXECUTION_FAILED"),
        "unsupported-gpu",
        "support this GPU",
    ),
    "the runtime's word on the driver": (
        "before creating cudnn handle: CUDA driver version is insufficient for CUDA runtime version",
        "driver-too-old",
        "upgrade the driver",
    ),
    "a label out of range": (
        "nll.cu:1: k: block: [0,0,0], thread: [1,0,0] Assertion `t >= 0 && t < n_classes` failed.\n"
        + IN_TORCH.format("INTERNAL_ERROR"),
        "earlier-fault",
        "number the labels from 0",
    ),
    "two GPUs": (
        "RuntimeError: Expected tensor for argument #1 'input' to have the same device as tensor for argument #2 "
        "'weight'; but device 3 does not equal 2 (while checking arguments for cudnn_convolution)",
        "mixed-types",
        "nn.ModuleList",
    ),
    "no cuBLASLt": ("Invalid handle. Cannot load symbol cublasLtCreate", "missing-dependency", "nvidia/cublas/lib"),
    "a symbol of another copy": (
        "Could not load symbol cudnnGetMaxDeviceVersion. Error code 127",
        "mixed-installation",
        "import PyTorch before",
    ),
    "the first DLL of cuDNN 8": (
        "faster-whisper\nCould not load library cudnn_ops_infer64_8.dll. Error code 126",
        "missing-library",
        "install cuDNN 8",
    ),
    "a wheel without tensor_ir": (
        "calling init: /v/site-packages/nvidia/cudnn/lib/libcudnn.so.9\n"
        "calling init: /usr/lib64/libcudnn_engines_tensor_ir.so.9\nCUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
        "mixed-installation",
        "remove the system's cuDNN in /usr/lib64",
    ),
    "a container without cuDNN": (
        "docker: libcudnn.so.9: cannot open shared object",
        "missing-library",
        "cudnn in its tag",
    ),
    "no image": ("manifest for nvidia/cuda:11.1-cudnn8-devel not found", "no-cudnn", "hub.docker.com"),
    "no package of conda": (
        "packages are not available from current channels:\n\n  - cudnn=8.1\n",
        "no-cudnn",
        "conda search",
    ),
    "no wheel for uv": (
        "Because nvidia-cudnn-cu12==9.1.0.70 has no wheels with a matching tag",
        "no-cudnn",
        "nvidia-* lines",
    ),
    "two pins": (
        "The conflict is caused by:\n    a 1.0 depends on nvidia-cudnn-cu12==8.9.2.26\n",
        "wheel-conflict",
        "its own environment",
    ),
    "no module of the wheel": (
        "ModuleNotFoundError: No module named 'nvidia.cudnn'",
        "no-cudnn",
        "pip install nvidia-cudnn-cu12",
    ),
    "no module of the frontend": (
        "ModuleNotFoundError: No module named 'cudnn'",
        "missing-dependency",
        "nvidia-cudnn-frontend",
    ),
    "a build of Transformer Engine": (
        "TransformerEngine/setup.py\nCMake Error at f.cmake:1:\n  Could not find cudnn_LIBRARY using the names: cudnn",
        "does-not-compile",
        "export CUDNN_PATH=",
    ),
    "a header that a script misses": (
        "Could not find any cudnn.h in /opt",
        "does-not-compile",
        "where cuDNN's headers are",
    ),
    "a header that Theano misses": (
        "Can not use cuDNN on context None\nt.c:4:1: fatal error: cudnn.h: No such file or directory",
        "does-not-compile",
        ".theanorc",
    ),
    "arguments that nvcc refuses": (
        "conv_cudnn.cu(9): error: too many arguments in function call",
        "does-not-compile",
        "update the source",
    ),
    "dlib without cuDNN": ("-- *** cuDNN V5.0 OR GREATER NOT FOUND.", "not-used", "-DCMAKE_PREFIX_PATH="),
    "OpenCV without cuDNN": ("setUpNet DNN module was not built with CUDA backend", "not-used", "-DOPENCV_DNN_CUDA=ON"),
    "the fallback of ONNX Runtime": (
        "[W:onnxruntime:Default] OP Conv(c) running in Fallback mode. May be extremely slow.",
        "slow-engine",
        "HEURISTIC",
    ),
    "a Julia that saw no GPU": (
        "Error: cuDNN is not available for your platform (x86_64-linux-gnu-cuda+none)",
        "missing-library",
        "set_runtime_version!",
    ),
    "an early TensorFlow without cuDNN": (
        "could not find cudnnCreate in cudnn DSO",
        "missing-library",
        "on LD_LIBRARY_PATH",
    ),
    "versions in Chinese": (
        IN_TORCH.format("EXECUTION_FAILED") + "显卡是RTX 3080而且cuda版本是10.1\n",
        "undetermined",
        "for CUDA 11.0",
    ),
}


@pytest.mark.parametrize(("paste", "code", "cure"), CURED.values(), ids=CURED)
def test_a_report_is_one_finding_with_its_cure_in_the_default_text(paste, code, cure):
    (finding,) = (each for each in diagnose_log(text=paste).findings if each.severity != "note")
    assert (finding.code, cure in text_of(paste), len(finding.fixes) <= 3) == (code, True, True)
    assert report_of(["log", "-"], input=paste)[1]["verdict"] != "ok"


@pytest.mark.parametrize("name", [name for name in CURED if re.search("Julia|Keras|TensorFlow|Engine", name)])
def test_no_other_framework_is_spoken_of(name):
    assert not re.search("PyTorch|torch\\.|JAX", text_of(CURED[name][0]))


def test_a_guess_at_the_wheels_cuda_is_said_to_be_one():
    paste = CURED["a feature of a later version"][0]
    assert ("never install both" in text_of(paste), "never install both" in text_of(paste.rpartition("\n")[0])) == (
        False,
        True,
    )


def test_no_version_is_taken_from_a_file_that_did_not_load():
    paste = "Unable to load any of {libcudnn_cnn.so.9.1.0, libcudnn_cnn.so.9.1, libcudnn_cnn.so.9, libcudnn_cnn.so}"
    assert diagnose_log(text=paste).environment.cudnn_version is None


@pytest.mark.parametrize(("free", "blamed"), [(7_900_000_000, False), (9_000_000, True)])
def test_memory_that_is_free_is_not_blamed(free, blamed):
    paste = f"{NO_HANDLE}Memory usage: {free} bytes free, 8000000000 bytes total.\njaxlib.xla_extension.XlaRuntimeError"
    assert ("PREALLOCATE" in text_of(paste)) == blamed


def test_two_causes_come_with_the_command_that_tells_them_apart():
    (finding,) = diagnose_log(text="Could not load library cudnn_cnn_infer64_8.dll. Error code 126").findings
    assert [(fix.is_guess, fix.is_next_step) for fix in finding.fixes] == [(True, False), (True, False), (False, True)]


def test_a_limit_that_pytorch_keeps_from_cudnn_is_not_offered_to_it():
    of_another = "init.lua:1: Error in CuDNN: CUDNN_STATUS_NOT_SUPPORTED (cudnnBatchNormalizationForwardInference)"
    assert ("65,535" in text_of(IN_TORCH.format("NOT_SUPPORTED")), "65,535" in text_of(of_another)) == (False, True)


@pytest.mark.parametrize(
    ("paste", "place", "start"),
    [
        (IN_JULIA.format("BAD_PARAM", "check"), "fit.jl:3", "JULIA_DEBUG=CUDNN,cuDNN julia fit.jl"),
        (IN_TORCH.format("BAD_PARAM"), "learn.py:7", "CUDNN_LOGERR_DBG=1 python learn.py"),
        ("C:\\w> python learn.py\n" + IN_TORCH.format("BAD_PARAM"), "learn.py:7", 'set "CUDNN_LOGLEVEL_DBG=3" &&'),
        ("OS: Windows 11\n" + IN_TORCH.format("BAD_PARAM"), "learn.py:7", "$env:CUDNN_LOGLEVEL_DBG = '3'; $env:"),
        (
            "thread 'main' panicked at src/net.rs:5:9:\nCudnnError(CUDNN_STATUS_BAD_PARAM)",
            "src/net.rs:5",
            "=1 cargo run",
        ),
        ("cuDNN failure at layers.cu:77: CUDNN_STATUS_BAD_PARAM", "layers.cu:77", "=1 ./your_program"),
        (
            "Error using vl_nnconv\ncuDNN error (CUDNN_STATUS_BAD_PARAM)\nError in vl_simplenn (line 9)\n"
            "Error in demo (line 4)\n",
            "demo:4",
            "=1 matlab -batch demo",
        ),
    ],
)
def test_the_next_step_is_in_the_reporters_shell_and_needs_nothing_installed(paste, place, start):
    lines = [line.strip() for line in as_text.render(diagnose_log(text=paste)).splitlines()]
    step = next(line for line in lines if start in line)
    assert (place in text_of(paste), "cudnndiag" in step) == (True, False)
    assert lines[lines.index(step) + 2].startswith("cudnndiag run -- ")


def test_the_versions_of_a_form_are_shown():
    form = "**GPU Type**: T4\n**Nvidia Driver Version**: 455.23.05\n**CUDNN Version**: 8.0.5\n"
    table_rows = as_markdown.render(diagnose_log(text=f"[TensorRT] ERROR: CUDNN_STATUS_MAPPING_ERROR\n{form}"))
    assert all(each in table_rows for each in ("| 8.0.5 |", "| T4 (sm75) |", "| 455.23.05 |", "| TensorRT |"))


def test_a_version_that_someone_advises_is_not_taken_for_the_one_in_use():
    assert diagnose_log(text=f"{FAILED_IN_CT2}\nYou should try cuDNN 9.12, I think.").environment.cudnn_version is None


@pytest.mark.parametrize(
    ("comment", "verdict"),
    [
        ("I get the same cuDNN error, CUDNN_STATUS_BAD_PARAM, but my model trains well.", "ok"),
        ("I see this error from cuDNN too, and then my process crashes.", "undetermined"),
        ("For me the results are wrong after this, any idea?", "undetermined"),
    ],
)
def test_a_thread_on_a_harmless_traceback_leads_with_the_answer(comment, verdict):
    thread = f"Errors from cuDNN\n\nWe get this in every step:\n\n```\n{HARMLESS}```\n\n{comment}\n"
    report = diagnose_log(text=thread)
    assert (report.verdict, re.search("harmless|no failure", report.summary) is not None) == (verdict, True)
    assert comment not in text_of(thread)


def test_a_failure_that_people_repeat_is_one_finding():
    error = IN_JULIA.format("ALLOC_FAILED", "check")
    thread = f"I get CUDNN_STATUS_ALLOC_FAILED:\n{error}\nMine is CUDNN_STATUS_INTERNAL_ERROR, is it the same?\n"
    assert [each.code for each in diagnose_log(text=thread).findings] == ["out-of-memory"]


@pytest.mark.parametrize(("version", "code"), [("CUDNN6.0", "known-fault"), ("cuDNN 8.1", "values-differ")])
def test_a_known_fault_is_recognised_from_prose(version, code):
    thread = (
        f"The bias is off with {version}\n\nIn my float16 net cudnnAddTensor gives wrong output from a batch of 4.\n"
    )
    report = diagnose_log(text=thread)
    assert (report.verdict, [each.code for each in report.findings]) == ("undetermined", [code])


def test_prose_about_something_else_is_refused():
    with pytest.raises(InputError):
        diagnose_log(text="My printer crashes when I send it a long letter.\n")


def test_markdown_has_the_cause_and_the_fix_before_the_versions():
    page = as_markdown.render(diagnose_log(text=CURED["a dropped GPU"][0]))
    positions = [page.index(each) for each in ("does not support", "pip install", "| cuDNN |")]
    assert (positions, "Trace" in page) == (sorted(positions), False)


@pytest.mark.parametrize(
    ("reason", "code"),
    [("dimA[i] <= 0", "nonpositive-size"), ("padA[i]<0", "bad-padding"), ("nbDims < 3", "bad-argument")],
)
def test_a_reason_of_cudnn_is_explained(reason, code):
    assert explanation_of(reason)["code"] == code


def test_julias_sizes_are_taken_as_it_prints_them():
    julias = conv_of("--shape 30\u00d728\u00d76\u00d72 --filter 5,3,6,12 --stride 2,1 --pad 1,2,0,0 --layout whcn")
    assert julias == conv_of("--shape 2,6,28,30 --filter 12,6,3,5 --stride 1,2 --pad 0,1 --post-pad 0,2")


def test_every_cure_that_a_table_names_has_its_words():
    dialects = table("dialects")
    worded = {name for each in dialects["dialects"].values() for name in each.get("cures", ())} | set(dialects["cures"])
    rows = [*table("messages").values(), *table("complaints").values()]
    named = {name for each in rows for name in each.get("cures", ())}
    named |= {row["cure"] for row in table("suspects")["suspect"]}
    problems = {problem for row in table("suspects")["suspect"] for problem in row.get("problems", ())}
    named -= {f"suspects of {problem}" for problem in problems}
    worked_out = {
        "at_least",
        "attention_backend",
        "built_version",
        "latest_cudnn",
        "matching_cudnn",
        "missing",
        "newer_gpu",
        "onnx_runtime",
        "other_architecture",
        "tf32",
        "unserved_gpu",
    }
    assert named - worded == worked_out


def test_every_hint_that_a_table_names_is_defined():
    rows = [*table("messages").values(), *table("complaints").values(), *table("suspects")["suspect"]]
    named = {hint for row in rows for hint in (*row.get("hints", ()), *row.get("unless", ()), row.get("or_hint"))}
    assert named - table("dialects")["hints"].keys() == {None}


PLAN_FAILED = "conv.py:4: UserWarning: Plan failed with a cudnnException: CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR\n"
TOO_OLD = "E0101 1 cuda_dnn.cc:5] Loaded runtime CuDNN library: {} but source was compiled with: {}.\njaxlib.xla\n"
NOISE = "2025-01-01 E external/local_xla/xla/cuda_dnn.cc:9] Unable to register cuDNN factory: Attempting to register\n"


@pytest.mark.parametrize(
    "ending",
    [
        "Then I get a segmentation fault.",
        "After this warning I get a RuntimeError and nothing is generated.",
        "I ran out of memory right after that line.",
        "For me it is stuck forever after this line.",
        "The kernel appears to have died. It will restart automatically.",
        "Error occurred when executing KSampler:",
    ],
)
def test_a_failure_that_follows_a_harmless_message_is_not_ok(ending):
    assert [diagnose_log(text=text).verdict for text in (PLAN_FAILED, PLAN_FAILED + ending)] == ["ok", "undetermined"]


@pytest.mark.parametrize("ending", ["Segmentation fault (core dumped)", "Then my program crashes, and I see no image."])
def test_a_warning_with_a_cure_hides_no_failure_beside_cudnns_work(ending):
    text = PLAN_FAILED + CURED["scattered weights"][0] + "\n"
    assert [diagnose_log(text=each).verdict for each in (text, text + ending)] == ["ok", "undetermined"]


@pytest.mark.parametrize(
    ("paste", "wanted", "harmful"),
    [
        ("a.cpp:9: CUDNN_STATUS_NOT_INITIALIZED\nterminate called", "the program was built for", "C++ was built"),
        (IN_TORCH.format("EXECUTION_FAILED") + "CUDA 11.8 on my RTX 3090\n", "undetermined", "has no code"),
        (TOO_OLD.format("8.9.2", "9.1.1") + "nvidia-cudnn-cu12  8.9.2.26\ntorch  2.3.1\n", "of its own", "cudnn-cu12>"),
        (TOO_OLD.format("9.10.2", "9.12.0") + "jax-cuda13-plugin  0.8.0\n", "cudnn-cu13", "cudnn-cu12"),
        (TOO_OLD.format("9.5.1", "9.8.0") + "GPU: Tesla V100\n", ">=9.8,<9.11", "<10"),
        ("cuDNN version: cudnn-9.0-linux-x64-v7.1\n" + NO_HANDLE, "cuDNN 7.1", "cuDNN 9"),
        ("Error: Cannot load cudnn shared library. (/paddle/a.cc:6)", "libcudnn.so.N", "cuDNN 8"),
        ("onnxruntime-win-x64-cuda12-1.17.3\nFailed to create CUDAExecutionProvider.", "cu12==8", "cu11"),
        (NO_HANDLE + "CUDA 10.0\n", "memory is taken", "GPU is newer"),
        (NO_HANDLE + "GPU: GTX780\n", "cudnnCreate", "sm780"),
        ("CUDA: 10.1\nOSError: libcudnn.so.8: cannot open shared object file", "from NVIDIA", "cu10"),
        (NOISE + IN_TORCH.format("INTERNAL_ERROR"), "PyTorch:", "TF_FORCE"),
        (IN_TORCH.format("BAD_PARAM") + "torch==2.9.0+cu130\nIt worked on our V100.\n", "undetermined", "V100"),
        (IN_TORCH.format("EXECUTION_FAILED") + "I am not using ZLUDA here.\n", "undetermined", "ZLUDA"),
        (IN_TORCH.format("BAD_PARAM").replace("/w/", "/home/u/") + "Same on Windows 11.", "=1 python", "$env"),
        (
            "thread 'main' panicked at src/a.rs:4:1:\ncuDNN error: CUDNN_STATUS_INTERNAL_ERROR at aten/src/H.cpp:9",
            "cargo run",
            "DataLoader",
        ),
        (
            NO_HANDLE.replace("INTERNAL_ERROR", "ALLOC_FAILED") + "Memory usage: 700 bytes free, 800 bytes total",
            "is not the cause",
            "out-of-memory",
        ),
        (CURED["two copies on Windows"][0] + "paddlepaddle-gpu==3.2.2\n", "which Paddle needs", "pip uninstall"),
        ("libcudnn.so.8: cannot open shared object file\nonnxruntime-gpu  1.17.1\n", ">=1.19,<1.27", "cu12=="),
        (NO_PLAN + "torch==2.7.0\n", "enable_cudnn_sdp", "2.5.1"),
        (NO_ENGINE + "bfloat16 on an A100\n", "LD_LIBRARY_PATH", "in place of bf16"),
        (IN_TORCH.format("NOT_INITIALIZED") + "torch==1.8.1\n", "undetermined", "1.8.0"),
        (IN_TORCH.format("EXECUTION_FAILED") + "torch==2.4.0+cu121\nGPU: A100\n", "benchmark", "support this GPU"),
        (IN_TORCH.format("INTERNAL_ERROR") + "I lowered the batch size; it still fails.", "benchmark", "smaller batch"),
        (NO_HANDLE + "tensorflow==2.15.0\nOS: Windows 11\n", "memory is taken", "uses no GPU"),
    ],
)  # fmt: skip
def test_advice_that_would_mislead_or_do_harm_is_not_given(paste, wanted, harmful):
    assert (wanted in text_of(paste), harmful in text_of(paste)) == (True, False)


@pytest.mark.parametrize(
    "sentence",
    [
        "cudnnAddTensor gives wrong f16 results on cuDNN 6",
        "cudnnAddTensor returns incorrect values for CUDNN_DATA_HALF. I use cuDNN v6.",
        "With cuDNN 6, cudnnAddTensor in Float16 produces zeros. With cuDNN 7.0.3 it is right.",
    ],
)
def test_one_sentence_can_name_a_known_fault(sentence):
    assert [each.code for each in diagnose_log(text=sentence).findings] == ["known-fault"]


@pytest.mark.parametrize(("said", "is_blamed"), [('x.to("cuda:1")', False), ("CUDA: 9", True)])
def test_a_devices_number_is_no_version_of_cuda(said, is_blamed):
    text = f"{said}\nGPU: RTX 3090\ntorch==1.2.0\nRuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR\n"
    assert ("has no code for" in diagnose_log(text=text).render("text", verbose=True)) == is_blamed


NO_LIBRARY = "OSError: libcudnn.so.{}: cannot open shared object file\n"
IN_ONNX_RUNTIME = "[E:onnxruntime:Default] CUDNN failure {}: CUDNN_STATUS_EXECUTION_FAILED ; GPU=0\n"
IN_PADDLE = "OSError: (External) CUDNN error(9), CUDNN_STATUS_NOT_SUPPORTED.\n"
NO_ALGORITHM = "UnknownError: Failed to get convolution algorithm.\n"
OLD_MISMATCH = "tensorflow/core/a.cc:3] Loaded runtime CuDNN library: {} but source was compiled with: {}.\n"
BARE = "RuntimeError: cuDNN error: CUDNN_STATUS_{}\n"
HEADER = "#define CUDNN_MAJOR 8\n#define CUDNN_MINOR 4\n#define CUDNN_PATCHLEVEL 1\n"


def offered(paste):
    fixes = diagnose_log(text=paste).findings[0].fixes
    assert len(fixes) <= 3
    lines = ((fix.summary, fix.command, fix.code, fix.pytorch, fix.jax) for fix in fixes if not fix.is_next_step)
    return [" ".join(filter(None, words)) for words in lines]


@pytest.mark.parametrize(
    ("paste", "cures"),
    [
        (OLD_MISMATCH.format("7.4.2", "7.6.0"), ["install cuDNN 7.6", "tensorflow-gpu>=", "its folder first"]),
        (OLD_MISMATCH.format("8.2.1", "8.6.0"), ["unset LD_LIBRARY_PATH", "install cuDNN 8", "tensorflow>=2.4,<2.12"]),
        ("onnxruntime\n" + NO_LIBRARY.format(9), ["install cuDNN 9", "preload_dlls()", "onnxruntime-gpu>=1.15,<1.19"]),
        ("onnxruntime\n" + NO_LIBRARY.format(8), ["install cuDNN 8", "LD_LIBRARY_PATH=FOLDER", ">=1.19"]),
        ("tensorflow\n" + NO_LIBRARY.format(7), ["install cuDNN 7", "PATH=FOLDER", "a release of TensorFlow"]),
        ("whisperx\ntorch==2.6.0\nCould not locate cudnn_ops_infer64_8.dll.", ["PyTorch 2.3", "cuDNN 8", "PATH"]),
        (NO_ENGINE + "Could not locate cudnn_ops_infer64_8.dll.", ["--force-reinstall", "PATH", "--target"]),
        (NO_ENGINE, ["remove the system's", "smaller batch", "this GPU"]),
        (IN_ONNX_RUNTIME.format(5000), ["or go back", "less memory", "this GPU"]),
        ("faster-whisper\nUnable to load any of {libcudnn_ops.so.9}\n", ["go back to 4.4.0", "cu12==9", "wheel"]),
        (BARE.format("SUBLIBRARY_VERSION_MISMATCH"), ["remove the system's", "wheel", "upgrade cuDNN, or install"]),
        (NO_ALGORITHM, ["ALLOW_GROWTH", "or use a release of TensorFlow", "its folder first"]),
        ("tensorflow/core/a.cc:3] DNN library is not found.\n", ["was built for", "ALLOW_GROWTH", "its folder first"]),
        (BARE.format("EXECUTION_FAILED"), ["smaller batch", "enabled = False", "benchmark"]),
        ('File "rnn.py", line 3, in flatten_parameters\n' + BARE.format("EXECUTION_FAILED"), ["GPU", "small", "bench"]),
        (BARE.format("NOT_SUPPORTED"), ["contiguous()", "another release of PyTorch", "benchmark"]),
        (BARE.format("NOT_SUPPORTED") + "torch==1.4.0\n", ["permuted", "another release of PyTorch", "benchmark"]),
        (BARE.format("BAD_PARAM") + "It used to work for me.\n", ["release that worked", "autocast", "another"]),
        ("Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED\n", ["nvidia-smi", "ALLOW_GROWTH"]),
        ("RuntimeError: backward_input can only be called in training mode\n", ["rnn.train()", "enabled=False"]),
        ("No OpKernel was registered to support Op 'CudnnRNN'\n", ["LSTMCell", "for GPUs", "built for"]),
        ("I have a libcudnn_ops.so.9.3 problem when I start the container.\n", ["no cuDNN 9", "wheel", "image"]),
        (BARE.format("SUCCESS"), ["support this GPU", "smaller batch"]),
        (IN_PADDLE + "[operator < conv2d_fusion > error]\n", ["was built for", "switch_ir_optim(False)", "batch"]),
        ("a.cpp:2:5: error: use of undeclared identifier 'cudnnFooBar'", ["other cudnn.h", "the source", "CUDNN=0"]),
        ("a.cpp(2): error C3861: 'cudnnFooBar': identifier not found", ["other cudnn.h", "the source", "CUDNN=0"]),
        ("a.o: undefined reference to `cudnnSetFooMode'", ["the same cuDNN", "-lcudnn"]),
        ("a.o: undefined reference to `cudnnCreateTensorDescriptor'", ["-lcudnn"]),
    ],
)  # fmt: skip
def test_each_cure_of_a_cause_is_offered_in_its_order(paste, cures):
    assert [cure in fix for cure, fix in zip(cures, offered(paste), strict=True)] == [True] * len(cures)


@pytest.mark.parametrize(
    "status", ["NOT_INITIALIZED", "INTERNAL_ERROR", "EXECUTION_FAILED", "BAD_PARAM", "NOT_SUPPORTED"]
)
@pytest.mark.parametrize(
    "form",
    [
        "Error: CUDNN_STATUS_{}",
        "jaxlib.xla_extension.XlaRuntimeError: UNKNOWN: CUDNN_STATUS_{}",
        "E tensorflow/stream_executor/a.cc:8] CUDNN_STATUS_{}",
        "RuntimeError: cuDNN failed with status CUDNN_STATUS_{}",
        "OSError: (External) CUDNN error(1), CUDNN_STATUS_{}.",
    ],
)
def test_a_bare_status_gets_two_or_three_causes_to_try(form, status):
    assert len(offered(form.format(status))) >= (2 if status in ("BAD_PARAM", "NOT_SUPPORTED") else 3)


@pytest.mark.parametrize(
    ("paste", "wanted", "harmful"),
    [
        (NO_ALGORITHM + "I set allow_growth, but it did not help.\n", "its folder first", "ALLOW_GROWTH"),
        (NO_ALGORITHM + "I set allow_growth, and it is cured.\n", "ALLOW_GROWTH", "upgrade the driver"),
        (IN_ONNX_RUNTIME.format(5000), "9.11 dropped", "algorithm"),
        (IN_ONNX_RUNTIME.format(8), "memory", "9.11"),
        (FAILED_IN_CT2 + "nvidia-cudnn-cu12==9.1.0.70\n", "memory", "9.11"),
        (BARE.format("NOT_SUPPORTED") + "torch==2.6.0\n", "smaller batch", "contiguous"),
        ("cudnnSetConvolutionGroupCount(d, g): CUDNN_STATUS_BAD_PARAM\n", "another release", "padding"),
        (OLD_MISMATCH.format("8.1.0", "8.6.0") + "OS: Windows 10\n", ">=2.4,<2.11", "<2.12"),
        (OLD_MISMATCH.format("8.9.2", "9.3.0") + "OS: Windows 10\n", "cuDNN 9", "tensorflow>="),
        (TOO_OLD.format("9.1.0", "9.8.0") + "nvidia-cudnn-cu12  9.1.0.70\n", "jax[cuda12]", '"jax>='),
        (TOO_OLD.format("8.5.0", "8.6.0") + "nvidia-cudnn-cu11  8.5.0.96\n", "jax[cuda12]", "jax[cuda11]"),
        (TOO_OLD.format("9.1.0", "9.8.0") + "CUDA 11.8\n", "that `pip list` shows", "cu13"),
        (IN_PADDLE + "paddlepaddle-gpu==2.6.0\n", "install cuDNN 8", "pip install --target"),
    ],
)
def test_what_the_text_rules_out_is_not_offered(paste, wanted, harmful):
    fixes = " ".join(offered(paste))
    assert (wanted in fixes, harmful in fixes) == (True, False)


def test_three_cures_to_try_keep_the_command_that_tells_them_apart():
    report = diagnose_log(text="onnxruntime\n" + NO_LIBRARY.format(9))
    command = "find / -name 'libcudnn.so.9*' 2>/dev/null"
    assert f"\n      {command}\n" in report.render().rpartition("to try")[2]
    assert f"```sh\n{command}\n```" in report.render("markdown")


def test_the_versions_of_a_header_and_of_pip_show_are_read():
    finding = diagnose_log(text=f"{NO_ALGORITHM}{HEADER}\nName: tensorflow\nVersion: 2.13.0\n").findings[0]
    assert finding.message == "TensorFlow 2.13.0 is built for cuDNN 8.6, but 8.4.1 is installed"


def test_a_header_of_the_right_version_points_to_a_second_copy():
    warning = "The installed Paddle is compiled with CUDNN 8.4, but CUDNN version in your machine is 8.1, which\n"
    assert "its folder first" in offered(warning + HEADER)[0]


@pytest.mark.parametrize(
    ("answer", "cudnn"), [("7.6.0", None), ("10.1.243", None), ("10.1 / 7.6.5", "7.6.5"), ("10.1, 7", "7")]
)
def test_one_number_for_cuda_and_cudnn_is_not_split_between_them(answer, cudnn):
    report = diagnose_log(text=f"- CUDA/cuDNN version: {answer}\n- GPU model: GTX 1660 Ti\n{NO_ALGORITHM}")
    assert (report.environment.cudnn_version, "has no code for" in report.render()) == (cudnn, False)


@pytest.mark.parametrize(
    "paste",
    [
        "My program stops with a cuDNN arch mismatch, and I get an error at the start.\n",
        "starting cuDNN\nfatal: architecture mismatch\n",
        "Error: Cudnn(ArchMismatch)\n",
        BARE.format("ARCH_MISMATCH"),
    ],
)
def test_a_mismatch_of_the_architecture_is_cured_for_a_gpu_too_old_or_too_new(paste):
    assert [each.code for each in diagnose_log(text=paste).findings] == ["unsupported-gpu"]
    older, newer, way_out = offered(paste)
    assert ("an earlier CUDA" in older, "a later CUDA" in newer, "cuDNN" in way_out) == (True, True, True)


IN_CAFFE = "F0101 1 cudnn_relu_layer.cpp:9] Check failed: status == CUDNN_STATUS_SUCCESS (4 vs. 0)\n"
NO_DLL = '[ONNXRuntimeError] : 1 : FAIL : LoadLibrary failed with error 126 "" when trying to load "{}"\n'
NO_PROVIDER = NO_DLL.format("onnxruntime_providers_cuda.dll")
OF_CONDA = "Could not load library libcudnn_adv_train.so.8. Error: /c/envs/e/bin/../lib/libcudnn_ops_train.so.8"
OLD_HANDLE = "E tensorflow/core/a.cc:3] could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n"
WARNED = "The installed Paddle is compiled with CUDNN 8.4, but CUDNN version in your machine is 8.1, which\n"


@pytest.mark.parametrize(
    ("paste", "wanted", "harmful"),
    [
        (BARE.format("ARCH_MISMATCH") + "GPU: RTX 4090\n", "a later CUDA", "an earlier CUDA"),
        (BARE.format("ARCH_MISMATCH") + "bfloat16 on a T4\n", "in place of bf16", "an earlier CUDA"),
        (IN_CAFFE.replace("(4", "(6") + "compute capability: 2.1\n", "without USE_CUDNN", "a later CUDA"),
        (IN_CAFFE, "end what else holds", "PyTorch"),
        (IN_CAFFE, "or get or make a build of Caffe", "PyTorch"),
        (NO_DLL.format("..."), "CUDA 11 and cuDNN 8", "LD_LIBRARY_PATH"),
        (NO_DLL.format("onnxruntime_providers_tensorrt.dll"), "install the TensorRT", "LD_LIBRARY_PATH"),
        (NO_PROVIDER + "onnxruntime-gpu==1.17.0\nCUDA: 12.3\ncuDNN: 8.9\n", ">=1.19", "CUDA 12 and cuDNN 8"),
        (NO_PROVIDER + "at Demo.Main() in Demo.cs:line 4\n", "Visual C++", "pip install"),
        (TOO_OLD.format("9.1.0", "9.8.0"), "if cuDNN 9.1 must stay", "TensorFlow"),
        (WARNED + IN_PADDLE, "Paddle that was made for cuDNN 8.1", "ignore"),
        (PLAN_FAILED, "upgrade PyTorch to 2.3.1", "cuDNN off"),
        (BARE.format("INTERNAL_ERROR"), "another release of PyTorch", "~/.nv"),
        ("My training ends in a cuDNN internal error, and I do not know why.\n", "smaller batch", "missing"),
        (BARE.format("ALLOC_FAILED"), "benchmark = False", "install"),
        ("cudnn.benchmark = True\nRuntimeError: CUDA error: an illegal memory access\n", "benchmark = False", "batch"),
        ("tensorflow\ncudnn64_8.dll not found\n", "add_dll_directory", "LD_LIBRARY_PATH"),
        (NO_HANDLE + "jax\nI turned preallocate off, but no luck.\n", "jax[cuda12]", "PREALLOCATE"),
        (OLD_HANDLE, "rm -rf ~/.nv", "sudo"),
        (OLD_HANDLE + "I have removed ~/.nv already.\n", "its folder first", "rm -rf"),
        ("cupy.cuda.cudnn.CuDNNError: CUDNN_STATUS_INTERNAL_ERROR\n", "CuPy", "PyTorch"),
        ("I have torch1.2.0 here.\nError: CUDNN_STATUS_BAD_PARAM\n", "of PyTorch", "the program"),
        ("import pycuda.autoinit\n" + BARE.format("MAPPING_ERROR"), "primary context", "TensorRT"),
        ("tensorflow/core/a.cc:3] dnn PoolForward launch failed\n", "ALLOW_GROWTH", "PyTorch"),
        (IN_TORCH.format("NOT_SUPPORTED"), "another release of PyTorch", "contiguous"),
        (BARE.format("SUBLIBRARY_LOADING_FAILED"), "a second cuDNN", "smaller batch"),
        (OF_CONDA + ": undefined symbol: _Zx\n", "conda's package cudnn", "take /c/envs"),
        (OF_CONDA + "\n", "conda's package cudnn", "you have no cuDNN"),
        ("OSError: libcudnn-0a1b2c3d.so.7.1.2: cannot open shared object file\n", "install cuDNN 7", "batch"),
        (NO_LIBRARY.format("6.5"), "install cuDNN 2", "cuDNN 6"),
        ("[WinError 126] Not found. Error loading\n..\\torch\\lib\\cudnn_adv_train64_8.dll", "same PyTorch", "zlib"),
        ("a.o: undefined reference to `cudnnOpsTrainVersionCheck'\n", "against cuDNN 8.9", "-lcudnn"),
        ("java.lang.IllegalStateException: cuDNN status = 4\n", "smaller batch", "missing"),
        ("CUDA error: initialization error (net_cudnn.cu:3)\n", "upgrade the driver", "batch"),
        ("Non-zero status code returned while running Conv: CUDNN failure 3: x\n", "ONNX Runtime", "PyTorch"),
        ("Can not use cuDNN on context dev0: cannot compile with cuDNN.\n", ".theanorc", "batch"),
        ("error before creating cudnn handle (302): cudaGetErrorName symbol not found\n", "the CUDA that", "memory"),
    ],
)  # fmt: skip
def test_a_kind_of_report_gets_the_cure_that_people_use(paste, wanted, harmful):
    fixes = " ".join(offered(paste))
    assert (wanted in fixes, harmful in fixes) == (True, False)


@pytest.mark.parametrize(
    "line",
    [
        "a.h:2:1: warning: enumeration value 'CUDNN_STATUS_RUNTIME_PREREQUISITE_MISSING' not handled in switch",
        "a.h:2:1: error: 'CUDNN_STATUS_RUNTIME_IN_PROGRESS' was not declared in this scope",
    ],
)
def test_a_status_that_a_compiler_names_is_no_failure_of_a_call(line):
    paste = f"{line}\nb.cu:9:1: error: too many arguments to function 'cudnnAddTensor(int)'\n"
    assert [each.code for each in diagnose_log(text=paste).findings] == ["does-not-compile"]
