"""Prints megabytes as fast as it can, and then the seconds that it took: `fast_printer.py KIND MEGABYTES`."""

import sys
import time

LINES = {
    "counters": "step {0} on cuda:0 loss 0.{0} weight decay 0.01 val error 0.{0}\n",
    "words": "INFO loaded shard {1:x} to cuda:0\n",
    "errors": "ValueError: sample {0} is not on cuda:0\n",
}

line, left, step = LINES[sys.argv[1]], float(sys.argv[2]) * 1e6, 0
started = time.perf_counter()
while left > 0:
    step += 1
    left -= sys.stdout.write(line.format(step, step * 0x9E3779B97F4A7C15 % 2**64))
sys.stdout.flush()
print(time.perf_counter() - started, file=sys.stderr)
