"""The forms in which people have their text. Each function turns a text into the bytes of a file."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import textwrap
import zipfile


def lines_in(text):
    return text.removesuffix("\n").split("\n")


def each_line(change):
    return lambda text: "\n".join(map(change, text.split("\n"))).encode()


def time_of(number):
    return f"2026-03-01T10:{number // 6000 % 60:02}:{number // 100 % 60:02}.{number % 100:02}7919042Z"


def prefixed(prefix):
    """`prefix` may hold {time}, {clock} and {number}, which change from line to line."""

    def wrap(text):
        starts = (prefix.format(time=time_of(n), clock=time_of(n)[11:19], number=n) for n in range(1, 1 << 30))
        return "".join(f"{start}{line}\n" for start, line in zip(starts, lines_in(text), strict=False)).encode()

    return wrap


def interleaved(texts):
    """The lines of several writers in turn. `texts` maps each prefix to its writer's text."""
    own = [prefixed(prefix)(text).splitlines(keepends=True) for prefix, text in texts.items()]
    return b"".join(lines[turn] for turn in range(max(map(len, own))) for lines in own if turn < len(lines))


def parts_of(line, size):
    return [line[start : start + size] for start in range(0, len(line), size)] or [""]


def hard_wrapped(width):
    return each_line(lambda line: "\n".join(parts_of(line, width)))


def word_wrapped(width):
    return each_line(lambda line: textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False))


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tarred(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def notebook(*outputs, source="train()", indent=1):
    cell = {"cell_type": "code", "metadata": {}, "outputs": outputs, "source": source.splitlines(keepends=True)}
    return json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}, indent=indent).encode()


def stream(text):
    return {"output_type": "stream", "name": "stderr", "text": text.splitlines(keepends=True)}


def json_lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def docker(text, size=1 << 14):
    parts = (part for line in lines_in(text) for part in parts_of(line + "\n", size))
    return json_lines({"log": part, "stream": "stderr", "time": time_of(n)} for n, part in enumerate(parts))


def cloud_entries(text):
    resource = {"type": "k8s_container", "labels": {"pod_name": "train-0"}}
    return [
        {"textPayload": line, "resource": resource, "timestamp": time_of(number)}
        for number, line in enumerate(lines_in(text))
    ]


def kubernetes_parts(text):
    lines = []
    for number, line in enumerate(lines_in(text)):
        *first, last = parts_of(line, 90)
        lines += [f"{time_of(number)} stderr P {part}\n" for part in first] + [f"{time_of(number)} stderr F {last}\n"]
    return "".join(lines).encode()


QUESTION = b"here is what I get when I run the training script on our cluster, any idea what is going on here\n"
WRAPPINGS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: ("d\xe9but\n" + text.replace("  ", " \xa0")).encode("cp1252", "replace"),
    "code page 437": lambda text: text.encode("cp437", "replace"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz in gzip": lambda text: gzip.compress(lzma.compress(text.encode(), preset=0)),
    "bzip2 at level 1": lambda text: bz2.compress(text.encode(), 1),
    "zip": lambda text: zipped({"logs/": "", "logs/empty.txt": "", "logs/job.txt": text}),
    "gzip in zip in zip": lambda text: zipped({"inner.zip": zipped({"job.gz": gzip.compress(text.encode())})}),
    "tar.gz": lambda text: gzip.compress(tarred({"job.txt": text.encode()})),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "colours": each_line(lambda line: f"\x1b[1;31m{line[:9]}\x1b[0m{line[9:]}"),
    "no indentation": each_line(lambda line: re.sub(" +", " ", line).strip()),
    "trailing spaces": each_line(lambda line: line + " "),
    "blank lines": each_line(lambda line: line + "\n"),
    "quoted": prefixed("> > "),
    "ci and rank": prefixed("{time} trainer-1  | [rank3]: "),
    "logger": prefixed("2025-01-02 {clock},678 INFO worker.py:12] "),
    "unknown logger": prefixed("<job 17/node 4> -- "),
    "kubernetes": prefixed("{time} stderr F "),
    "kubernetes with partial lines": kubernetes_parts,
    "kubectl": prefixed("[pod/train-7d9f8b-x2x4q/main] "),
    "sagemaker": prefixed("[1,mpirank:0,algo-1]<stderr>:"),
    "host": prefixed("gpu-node-b: "),
    "syslog": prefixed("Mar  1 {clock} node7 python[4121]: "),
    "numbered": prefixed("job|{number}| "),
    "prefix on most lines": lambda text: b"$ launch train.py\n" + prefixed("{clock} node7> ")(text) + b"$\n",
    "notebook": lambda text: notebook(stream(text[:50]), stream(text[50:]), source="raise RuntimeError('cuDNN error')"),
    "notebook on one line": lambda text: notebook(stream(text), indent=None),
    "docker": docker,
    "docker with partial lines": lambda text: docker(text, 60),
    "cloud lines": lambda text: json_lines({"level": "info", "message": line} for line in lines_in(text)),
    "cloud array": lambda text: json.dumps(cloud_entries(text), indent=2).encode(),
    "cloud array, newest first": lambda text: json.dumps(cloud_entries(text)[::-1]).encode(),
    "json string": lambda text: json.dumps(text).encode(),
    "python string": lambda text: repr(text).encode(),
    "wrapped": hard_wrapped(80),
    "wrapped at 100": hard_wrapped(100),
    "wrapped, with one long line": lambda text: QUESTION + hard_wrapped(80)(text),
    "kubectl, then wrapped": lambda text: hard_wrapped(120)(prefixed("[pod/a/main] ")(text).decode()),
    "wrapped at spaces": word_wrapped(80),
    "wrapped at spaces, at 100": word_wrapped(100),
}
