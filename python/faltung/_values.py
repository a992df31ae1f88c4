"""Checks the Python types of arguments, so that an error names one. The engine checks values."""

import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any


def _wrong_type(name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{name} is {value!r}, expected {expected}")


def integer(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise _wrong_type(name, value, "an integer") from None
    if number.bit_length() > 63:
        raise ValueError(f"{name} is {number}, expected an integer that fits 63 bits")
    return number


def count(name: str, value: Any) -> int:
    number = integer(name, value)
    if number < 0:
        raise ValueError(f"{name} is {number}, expected 0 or more")
    return number


def is_series(value: Any) -> bool:
    # An array with no axes claims to be iterable, and is not.
    return (
        isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
    )


def integers(name: str, values: Any) -> list[int]:
    """One integer, or a series of them."""
    if type(values) is int or not is_series(values):
        return [integer(name, values)]
    return [integer(name, value) for value in values]


def real(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise _wrong_type(name, value, "a number")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise _wrong_type(name, value, "True or False")
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _wrong_type(name, value, "a string")
    return value


def expect_keywords(given: Mapping[str, object], known: Set[str]) -> None:
    if unknown := given.keys() - known:
        raise TypeError(
            f"got the keyword {min(unknown)!r}, expected one of {', '.join(sorted(known))}"
        )
