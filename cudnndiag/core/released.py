"""Keeps the keywords that release 0.1.0's classes took."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def also_taking(keyword: str, convert: Callable[[Any], dict[str, Any]]) -> Callable[[_Class], _Class]:
    """`convert` gives today's keywords for the value of the former one."""

    def decorate(cls: Any) -> Any:
        initialise = cls.__init__

        @wraps(initialise)
        def with_former(self: object, *arguments: object, **keywords: object) -> None:
            if keyword in keywords:
                keywords |= convert(keywords.pop(keyword))
            initialise(self, *arguments, **keywords)

        cls.__init__ = with_former
        return cls

    return decorate
