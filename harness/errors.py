"""The exceptions that users and adapters see."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """The harness was given bad input. The message is one line that names the cause."""


class InvalidCall(UsageError):
    """An op's reference refuses these inputs or attributes."""


class CheckFailed(AssertionError):
    """A kernel is wrong, or nothing could be checked."""


class Unsupported(Exception):
    """Raised by a kernel for a case that it does not handle: counted, never passed."""


class MissingBackward(Unsupported):
    """Raised by a place's autograd for a function that it has no derivative for."""


class ProcessDied(RuntimeError):
    """A process that a place runs its kernels in has ended."""


class Unavailable(Exception):
    """Raised by a place's constructor when this machine cannot run it."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that is not among the valid ones, with the nearest that is."""
    names = sorted(valid)
    if not names:
        return UsageError(f"unknown {kind} {name!r}; there are none")
    text = str(name).lower()
    within = sorted((n for n in names if f"_{n}_" in f"_{text}_"), key=len, reverse=True)
    nearest = [
        *get_close_matches(text, names, 1, 0.85),
        *within,
        *get_close_matches(text, names, 1, 0),
    ][0]
    choices = f" (valid: {', '.join(names)})" if 1 < len(names) <= 12 else ""
    return UsageError(f"unknown {kind} {name!r}; did you mean {nearest!r}?{choices}")


def one_line(error: BaseException) -> str:
    """An exception's type and message, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def listed(option: str, values: Iterable[str] | None) -> list[str]:
    """The values of an option that may be repeated, and takes commas."""
    items = [item.strip() for value in values or () for item in value.split(",") if item.strip()]
    if values and not items:
        raise UsageError(f"{option} is empty")
    return items
