"""cuDNN's reason is the C condition that made it refuse. This works out which part of it held, and with what values."""

import ast
import operator
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from cudnndiag.core.dtypes import dtype_named
from cudnndiag.ops.calls.call import Call, Value, tensor_name

_SIGNS = {ast.Gt: ">", ast.GtE: ">=", ast.Lt: "<", ast.LtE: "<=", ast.Eq: "==", ast.NotEq: "!="}
_MIRRORED = {">": "<", ">=": "<=", "<": ">", "<=": ">=", "==": "==", "!=": "!="}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_TYPES_BY_NUMBER = ("f32", "f64", "f16", "i8", "i32")  # cuDNN also compares types by their numbers
# What cuDNN's source calls an argument, where its log has another name for it.
_LOGGED_AS = {"currentSeqLength": "seqLengthArray", "dst": "dest", "workSpaceSize": "workSpaceSizeInBytes"}
_MOST_AXES = 8


class Quantity(NamedTuple):
    """One side of a comparison. Without a name it is a constant, and without a value the log does not give it."""

    value: Value | None
    name: str = ""
    tensor: str | None = None
    axis: int | None = None
    offset: int = 0  # a constant that the condition adds to it; `value` includes it


class Relation(NamedTuple):
    left: Quantity
    sign: str
    right: Quantity
    accepted: tuple[Value, ...] = ()  # where the condition rules out all but some constants


class Null(NamedTuple):
    argument: str


def broken_rule(reason: str, call: Call) -> Relation | Null | None:
    """The first alternative that the arguments make true. A lone comparison held, even if its values are not known."""
    alternatives = _alternatives(reason.rpartition(" at: ")[2])
    trees = [tree for text in alternatives if (tree := _parsed(text))]
    for tree in trees:
        for index in range(_MOST_AXES):
            if rule := _Evaluation(call, index).holding(tree):
                return rule
    if len(alternatives) == len(trees) == 1:
        lone = _Evaluation(call, None).comparison(trees[0])
        if lone and None in (lone.left.value, lone.right.value):
            return lone
    return None


def _alternatives(condition: str) -> list[str]:
    """Split first, since a long reason is cut short and then only its last alternative is lost."""
    parts, depth, start = [], 0, 0
    for match in re.finditer(r"[()]|\|\|", condition):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if match[0] == "||" and depth == 0:
            parts.append(condition[start : match.start()])
            start = match.end()
    return [*parts, condition[start:]]


def _parsed(text: str) -> ast.expr | None:
    """These conditions are Python but for their operators. They are only parsed, never run."""
    text = text.replace("->", ".").replace("||", " or ").replace("&&", " and ")
    text = re.sub(r"\(\w{1,40}\.bidirectional \? 2 : 1\)", "directions", re.sub(r"!(?!=)", " not ", text))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


class _Evaluation:
    def __init__(self, call: Call, index: int | None) -> None:
        self._call = call
        self._index = index  # of the loop that the condition may stand in

    def holding(self, node: ast.expr) -> Relation | Null | None:
        match node:
            case ast.BoolOp(ast.Or(), parts):
                return next(filter(None, map(self.holding, parts)), None)
            case ast.BoolOp(ast.And(), parts):
                return _joined([self.holding(part) for part in parts])
            case ast.UnaryOp(ast.Not(), ast.Name(name)):
                return Null(name) if name in self._call.nulls else None
            case ast.UnaryOp(ast.Not(), ast.Call(ast.Name("isTensorSameDims"), [ast.Name(one), ast.Name(other)])):
                found: Relation | None = Relation(self._member(one, "dimA"), "!=", self._member(other, "dimA"))
            case _:
                found = self.comparison(node)
        return found if found and _holds(found) else None

    def comparison(self, node: ast.expr) -> Relation | None:
        match node:
            case ast.Compare(first, [sign], [second]) if type(sign) in _SIGNS:
                left, right = self._quantity(first), self._quantity(second)
                if left and right and left.name:
                    return Relation(left, _SIGNS[type(sign)], right)
                if left and right and right.name:
                    return Relation(right, _MIRRORED[_SIGNS[type(sign)]], left)
        return None

    def _quantity(self, node: ast.expr) -> Quantity | None:
        match node:
            case ast.Constant(int() | float() as number) if abs(number) < 1e20:
                return Quantity(number)
            case ast.Name(name) if name.startswith("CUDNN_"):
                return Quantity(dtype_named(name) or name)
            case ast.Name("directions"):
                mode = self._call.setting("bidirectional")
                return Quantity(mode and (2 if mode == "CUDNN_BIDIRECTIONAL" else 1), "directions")
            case ast.Name("currentSeqLength"):
                return self._item(self._member("", "currentSeqLength"), self._index)._replace(axis=None)
            case ast.Name(name) if name not in ("true", "false", "nullptr", "__null", "NULL"):
                return self._member("", name)
            case ast.Attribute(ast.Name(owner), name):
                return self._member(owner, name)
            case ast.Subscript(inner, ast.Constant(int(axis))) if whole := self._quantity(inner):
                return self._item(whole, axis)
            case ast.Subscript(inner, ast.Name(loop)) if loop.islower() and (whole := self._quantity(inner)):
                return self._item(whole, self._index)
            case ast.BinOp(first, sign, second) if type(sign) in _ARITHMETIC:
                left, right = self._quantity(first), self._quantity(second)
                return _computed(left, sign, right) if left and right else None
        return None

    def _member(self, owner: str, name: str) -> Quantity:
        short = tensor_name(owner)
        if tensor := self._call.tensor(short) or self._call.tensor(_LOGGED_AS.get(short, "")):
            values: dict[str, Value | None] = {
                "dimA": tensor.shape,
                "strideA": tensor.strides,
                "nbDims": len(tensor.shape),
                "dataType": tensor.dtype,
            }
            return Quantity(values.get(name), name, tensor.name)
        # The other descriptors' fields are among the settings.
        if owner and not re.match("rnn|pooling|st|ctc|reduce|activation|dropout|norm|lrn", owner):
            return Quantity(None, name, short)
        name = name if self._call.setting(name) is not None else _LOGGED_AS.get(name, name)
        return Quantity(self._call.setting(name), name)

    @staticmethod
    def _item(whole: Quantity, axis: int | None) -> Quantity:
        items = whole.value if isinstance(whole.value, tuple) else ()
        return whole._replace(value=items[axis] if axis is not None and axis < len(items) else None, axis=axis)


def _computed(left: Quantity, sign: ast.operator, right: Quantity) -> Quantity | None:
    value = None
    if isinstance(left.value, int) and isinstance(right.value, int):
        value = _ARITHMETIC[type(sign)](left.value, right.value)
    if not left.name and not right.name:
        return None if value is None else Quantity(value)
    if not right.name and isinstance(right.value, int) and not isinstance(sign, ast.Mult):
        return left._replace(value=value, offset=_ARITHMETIC[type(sign)](left.offset, right.value))
    if left.name and right.name and isinstance(sign, ast.Mult) and not (left.tensor or right.tensor):
        return Quantity(value, f"{left.name}*{right.name}")
    return None


def _holds(comparison: Relation) -> bool:
    left, right = comparison.left.value, comparison.right.value
    if left is None or right is None:
        return False
    if isinstance(left, str) != isinstance(right, str) or comparison.sign in _ORDERS:
        ranks = list(_ranks(left, right))
        if len(ranks) < 2:
            return False
        if comparison.sign in _ORDERS:
            return bool(_ORDERS[comparison.sign](*ranks))
        left, right = ranks
    return (left == right) == (comparison.sign == "==")


def _ranks(*values: Value) -> Iterator[float]:
    for value in values:
        if isinstance(value, int | float):
            yield value
        elif value in _TYPES_BY_NUMBER:
            yield _TYPES_BY_NUMBER.index(value)
        elif value in ("bf16", "u8", "i64"):  # they come after all of those
            yield len(_TYPES_BY_NUMBER)


def _joined(parts: list[Relation | Null | None]) -> Relation | None:
    """Conditions that all held make one rule only if they are about one quantity, as in `t != A && t != B`."""
    held = [part for part in parts if isinstance(part, Relation)]
    if len(held) < len(parts) or len({part.left for part in held}) > 1:
        return None
    if all(part.sign == "!=" and not part.right.name for part in held):
        return held[0]._replace(accepted=tuple(part.right.value for part in held if part.right.value is not None))
    return held[0]
