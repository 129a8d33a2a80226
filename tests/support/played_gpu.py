"""Runs an attention's printed C program with `no_gpu.c`, while the test plays cuDNN's kernels."""

import os
import subprocess
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cudnndiag.ops.attention.graphs import graph_of
from tests.support import attention_reference as textbook
from tests.support.c_programs import compiled, cudnn_folder
from tests.support.graphs import graphs_in

VERSION = 91900
_STORED = {"f16": np.float16, "bf16": np.uint16, "f32": np.float32}


def _view(memory, tensor):
    return as_strided(memory, tensor.shape, [stride * memory.itemsize for stride in tensor.strides])


class PlayedRun:
    """`spoil` may change the textbook's results before the program gets them."""

    def __init__(self, source, attention, folder, spoil=None):
        self._folder, self._attention, self._spoil = folder, attention, spoil
        self.given, self.shifts, self.output = {}, {}, ""
        program = compiled(source, folder, more=[Path(__file__).with_name("no_gpu.c"), "-ldl"])
        log = folder / "cudnn.log"
        log.unlink(missing_ok=True)
        variables = {"LD_LIBRARY_PATH": str(cudnn_folder()), "CUDNN_LOGLEVEL_DBG": "3", "CUDNN_LOGDEST_DBG": str(log)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        steps = [self._write_mask] * ("&masking" in source) + [self._compute]
        with subprocess.Popen([program], cwd=folder, env=os.environ | variables, **pipes) as self._process:
            while line := self._process.stdout.readline():
                self.output += line
                if line == "executing\n":
                    steps.pop(0)()
                    print("done", file=self._process.stdin)
        self.code, self.graphs = self._process.returncode, graphs_in(log.read_text())

    def _move(self, verb, uid, size):
        print(verb, uid, size, file=self._process.stdin)
        return int(self._process.stdout.readline().split()[1])

    def _read(self, role, uid):
        tensor = self._attention.tensor(role)
        self.shifts[role] = self._move("read", uid, tensor.span * np.dtype(_STORED[tensor.dtype]).itemsize)
        memory = np.fromfile(self._folder / "tensor", _STORED[tensor.dtype])
        if tensor.dtype == "bf16":
            memory = (memory.astype(np.uint32) << 16).view(np.float32)
        return _view(memory, tensor).astype(float)

    def _write(self, uid, memory):
        memory.tofile(self._folder / "tensor")
        self._move("write", uid, memory.nbytes)

    def _write_mask(self):
        forward = self._attention.but(pass_="fwd", stats=False, bias=None)
        self.given["kept"] = np.random.default_rng(0).random(forward.scores) >= forward.dropout
        self._write(graph_of(forward, VERSION, dump_mask=True).roles["kept"], self.given["kept"].astype(np.float32))

    def _compute(self):
        attention, roles = self._attention, graph_of(self._attention, VERSION).roles
        self.given |= {
            role: self._read(role, roles[role]) for role in attention.tensors if role not in attention.results
        }
        results = textbook.results(attention, self.given, textbook.visible(attention))
        if self._spoil:
            self._spoil(results)
        for role in attention.results:
            tensor = attention.tensor(role)
            memory = np.zeros(tensor.span, np.float32)
            _view(memory, tensor)[...] = results[role]
            narrow = memory.view(np.uint32) >> 16 if tensor.dtype == "bf16" else memory
            self._write(roles[role], narrow.astype(_STORED[tensor.dtype]))
        for role, size in results.get("overrun", {}).items():
            self._write(roles[role], np.zeros(size, np.uint8))
