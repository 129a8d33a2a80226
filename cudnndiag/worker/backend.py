"""The graph API's descriptors: create, set, finalize, get."""

import ctypes
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from ctypes import byref, c_int, c_int64, c_void_p
from typing import Any

from cudnndiag.worker.constants import Attr, Kind, Type
from cudnndiag.worker.library import Cudnn

# Every other attribute type is an enum, or an integer of that size.
_C_TYPES: dict[Type, Any] = {
    Type.HANDLE: c_void_p,
    Type.BOOLEAN: ctypes.c_bool,
    Type.INT64: c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.VOID_PTR: c_void_p,
    Type.BACKEND_DESCRIPTOR: c_void_p,
    Type.CHAR: ctypes.c_char,
    Type.FRACTION: c_int64 * 2,  # numerator and denominator
}
_MOST_JSON_BYTES = 1 << 14

Values = tuple[Type, Sequence[Any]]


def int64s(*numbers: int) -> Values:
    return Type.INT64, numbers


def descriptors(*each: c_void_p) -> Values:
    return Type.BACKEND_DESCRIPTOR, each


class Backend:
    """Descriptors made here live until `cleanup` closes."""

    def __init__(self, cudnn: Cudnn, cleanup: ExitStack) -> None:
        self.cudnn, self._cleanup = cudnn, cleanup

    def create(self, kind: int) -> c_void_p:
        descriptor = c_void_p()
        self.cudnn.call("cudnnBackendCreateDescriptor", kind, byref(descriptor))
        self._cleanup.callback(self.cudnn.status_of, "cudnnBackendDestroyDescriptor", descriptor)
        return descriptor

    def make(self, kind: int, attributes: Mapping[Any, Values]) -> c_void_p:
        descriptor = self.create(kind)
        for name, (type_, values) in attributes.items():
            array = (_C_TYPES.get(type_, c_int) * len(values))(*values)
            self.cudnn.call("cudnnBackendSetAttribute", descriptor, name, type_, c_int64(len(values)), array)
        self.finalize(descriptor)
        return descriptor

    def finalize(self, descriptor: c_void_p) -> None:
        self.cudnn.call("cudnnBackendFinalize", descriptor)

    def count(self, descriptor: c_void_p, name: Attr, type_: Type) -> int:
        return self._get(descriptor, name, type_, 0, None)

    def values(self, descriptor: c_void_p, name: Attr, type_: Type, most: int = 1) -> Any:
        array = (_C_TYPES.get(type_, c_int) * most)()
        return array[: self._get(descriptor, name, type_, most, array)]

    def children(self, descriptor: c_void_p, name: Attr, kind: Kind, most: int) -> list[c_void_p]:
        """cuDNN fills descriptors that the caller has created."""
        if not most:
            return []
        created = [self.create(kind) for _ in range(most)]
        filled = self._get(descriptor, name, Type.BACKEND_DESCRIPTOR, most, (c_void_p * most)(*created))
        return created[:filled]

    def _get(self, descriptor: c_void_p, name: Attr, type_: Type, most: int, array: object) -> int:
        count = c_int64()
        self.cudnn.call("cudnnBackendGetAttribute", descriptor, name, type_, c_int64(most), byref(count), array)
        return count.value

    def described_device(self, description: Mapping[str, Any]) -> c_void_p:
        text = json.dumps(description).encode() + b"\0"
        return self.make(Kind.DEVICEPROP_DESCRIPTOR, {Attr.DEVICEPROP_JSON_REPRESENTATION: (Type.CHAR, text)})

    def describe_real_device(self) -> Any:
        device = self.make(Kind.DEVICEPROP_DESCRIPTOR, {Attr.DEVICEPROP_HANDLE: (Type.HANDLE, [self.cudnn.handle])})
        text = self.values(device, Attr.DEVICEPROP_JSON_REPRESENTATION, Type.CHAR, _MOST_JSON_BYTES)
        return json.loads(text.rstrip(b"\0"))
