"""Numbers and lists as messages print them."""

from collections.abc import Iterable


def size(count: int) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def exact_size(count: int) -> str:
    return f"{count:,} bytes" + (f" ({size(count)})" if count >= 1 << 20 else "")


def commas(numbers: Iterable[object]) -> str:
    return ",".join(map(str, numbers))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listing(items: Iterable[object], conjunction: str = "and") -> str:
    *others, last = [str(item) for item in items] or [""]
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
