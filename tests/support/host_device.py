"""The verification kernels compiled for the CPU, as a device. Only CUDA's built-ins are stood in for."""

import ctypes
import functools
import subprocess

from cudnndiag.worker.device import COMMON

BUILT_INS = """
#include <cmath>
#include <cstring>
#define __device__
#define __global__
static struct { unsigned x; } blockIdx, threadIdx, blockDim = {3}, gridDim = {2};
template <class T> static void atomicAdd(T *at, T value) { *at += value; }
template <class T> static void atomicMax(T *at, T value) { if (value > *at) *at = value; }
template <class T> static void atomicMin(T *at, T value) { if (value < *at) *at = value; }
template <class To, class From> static To cast(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
#define __longlong_as_double cast<double, long long>
#define __double_as_longlong cast<long long, double>
#define __popcll __builtin_popcountll
"""
GRID = """
extern "C" void select_thread(int block, int thread) { blockIdx.x = block, threadIdx.x = thread; }
"""


class HostKernels:
    missing = None

    def __init__(self, source, folder):
        whole, library = folder / f"{source.parents[1].name}.cpp", folder / f"{source.parents[1].name}.so"
        whole.write_text(BUILT_INS + source.read_text() + GRID)
        subprocess.run(
            ["g++", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", f"-I{COMMON.parent}", whole, "-o", library],
            check=True,
        )
        self._kernels = ctypes.CDLL(str(library))

    def launch(self, kernel, threads, *arguments):
        for block in range(2):
            for thread in range(3):
                self._kernels.select_thread(block, thread)
                getattr(self._kernels, kernel)(*arguments)


class HostDevice:
    double_speed = 1.0  # so that it is given the work of a GPU

    def __init__(self, folder):
        self.kernels = functools.cache(lambda source: HostKernels(source, folder))
        self._memory = {}

    def allocate(self, size):
        block = ctypes.create_string_buffer(size)
        self._memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def release(self, address):
        del self._memory[address]

    def set_bytes(self, address, value, size):
        ctypes.memset(address, value, size)

    def read(self, address, into):
        ctypes.memmove(ctypes.addressof(into), address, ctypes.sizeof(into))

    def write(self, address, data):
        ctypes.memmove(address, data, len(data))

    def timed(self, work):
        work()
        return 1.0
