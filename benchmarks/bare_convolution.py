"""The least that a Python process can do to run one convolution: the floor for `conv`. Takes libcudnn's path."""

import sys
from ctypes import CDLL, byref, c_float, c_size_t, c_void_p

NCHW, FLOAT, HALF, CROSS_CORRELATION, IMPLICIT_PRECOMP_GEMM = 0, 0, 2, 1, 1
WORKSPACE = 1 << 26
cuda, cudnn = CDLL("libcuda.so.1"), CDLL(sys.argv[1])


def call(function, *arguments):
    assert function(*arguments) == 0, function.__name__


def made(function, *arguments):
    pointer = c_void_p()
    call(function, byref(pointer), *arguments)
    return pointer


call(cuda.cuInit, 0)
call(cuda.cuCtxSetCurrent, made(cuda.cuDevicePrimaryCtxRetain, 0))
handle = made(cudnn.cudnnCreate)
tensor = made(cudnn.cudnnCreateTensorDescriptor)
weights = made(cudnn.cudnnCreateFilterDescriptor)
convolution = made(cudnn.cudnnCreateConvolutionDescriptor)
call(cudnn.cudnnSetTensor4dDescriptor, tensor, NCHW, HALF, 32, 64, 56, 56)
call(cudnn.cudnnSetFilter4dDescriptor, weights, HALF, NCHW, 64, 64, 3, 3)
call(cudnn.cudnnSetConvolution2dDescriptor, convolution, 1, 1, 1, 1, 1, 1, CROSS_CORRELATION, FLOAT)
x, w, y, workspace = (made(cuda.cuMemAlloc_v2, c_size_t(WORKSPACE)) for _ in range(4))
one, zero = byref(c_float(1)), byref(c_float(0))
inputs = (handle, one, tensor, x, weights, w, convolution, IMPLICIT_PRECOMP_GEMM)
call(cudnn.cudnnConvolutionForward, *inputs, workspace, c_size_t(WORKSPACE), zero, tensor, y)
call(cuda.cuCtxSynchronize)
