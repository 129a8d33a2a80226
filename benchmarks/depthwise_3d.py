"""Prints the milliseconds of a training step of a depthwise 3-D layer. An argument is Python to run first."""

import statistics
import sys
import time

import torch

conv = torch.nn.Conv3d(64, 64, 3, padding=1, groups=64, bias=False).cuda().half()
conv.to(memory_format=torch.channels_last_3d)
x = torch.randn(2, 64, 32, 56, 56, device="cuda", dtype=torch.half).contiguous(memory_format=torch.channels_last_3d)
exec("".join(sys.argv[1:]))
x.requires_grad_()
times = []
for _ in range(8):
    started = time.perf_counter()
    y = conv(x)
    y.backward(y)
    torch.cuda.synchronize()
    times.append(time.perf_counter() - started)
print(1000 * statistics.median(times[2:]))
