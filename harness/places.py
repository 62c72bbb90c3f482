"""Finding places by name: entry points, or `module:Class`, each with its options."""

import inspect
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from opharness.errors import Unavailable, UsageError, one_line, unknown
from opharness.place import Place

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Missing:
    """A place that cannot run here."""

    label: str
    spec: str
    reason: str


@cache
def registered() -> dict[str, EntryPoint]:
    points = entry_points(group="opharness.places")
    return {point.name: point for point in sorted(points, key=lambda point: point.name)}


def parse_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Split `name:key=value:...` or `module:Class:key=value:...` into the place and its options."""
    head, *parts = (part.strip() for part in spec.split(":"))
    if parts and "=" not in parts[0]:
        head = f"{head}:{parts.pop(0)}"
    options: dict[str, str] = {}
    for part in parts:
        key, equals, value = (text.strip() for text in part.partition("="))
        if not equals and part and options:  # a value with a colon, as in torch:device=cuda:1
            options[next(reversed(options))] += f":{part}"
        elif not key or not value or key in options:
            raise UsageError(f"place {spec!r}: write each option once, as key=value, not {part!r}")
        else:
            options[key] = value
    return head, options


def _load_class(head: str) -> Any:
    module, _, name = head.partition(":")
    if not name:
        return registered()[head].load()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return getattr(import_module(module), name)


def _typed_options(cls: type[Place], spec: str, options: dict[str, str]) -> dict[str, Any]:
    """Options as the types of the constructor's defaults."""
    parameters = inspect.signature(cls).parameters
    typed: dict[str, Any] = dict(options)
    for key, text in options.items():
        if key not in parameters:
            if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                raise unknown(f"{cls.name} option", key, parameters)
        elif (kind := type(parameters[key].default)) in (bool, int, float):
            try:
                typed[key] = _SWITCHES[text.lower()] if kind is bool else kind(text)
            except (KeyError, ValueError):
                wanted = {bool: "true or false", int: "an integer", float: "a number"}[kind]
                raise UsageError(f"place {spec!r}: {key} must be {wanted}") from None
    return typed


def _failure(error: BaseException) -> str:
    return str(error) if isinstance(error, Unavailable) else f"failed to load: {one_line(error)}"


def open_place(spec: str, *, named: bool = True) -> Place | Missing | None:
    """The place for a spec, or why it is missing. None if it runs only when named, and was not."""
    head, options = parse_spec(spec)
    name, _, rest = head.partition(":")
    if not rest and head not in registered():
        raise unknown("place", head, registered())
    if "/" in name or name.endswith(".py"):
        raise UsageError(f"place {spec!r}: write module:Class, without a path or .py")
    try:
        cls = _load_class(head)
        if not (isinstance(cls, type) and issubclass(cls, Place)):
            raise TypeError(f"{head} is not a subclass of opharness.Place")
    except (Exception, SystemExit) as error:  # a broken adapter spoils only its own place
        if rest and name in registered():
            raise UsageError(f"place {spec!r}: write an option as key=value") from None
        return Missing(spec, spec, _failure(error))
    if not (named or cls.automatic):
        return None
    try:
        typed, environment = _typed_options(cls, spec, options), cls.environment(options)
        if environment.items() <= os.environ.items():
            place: Place = cls(**typed)
        else:
            from opharness.remote import Remote

            place = Remote(spec, environment)
    except (Exception, SystemExit) as error:
        if isinstance(error, UsageError) and options:
            raise
        return Missing(spec, spec, _failure(error))
    place.spec, place.options = spec, options
    if not rest:  # results and entries use the name that `--place` does, whatever the class says
        place.name = name
    return place


def open_places(specs: Iterable[str]) -> list[Place | Missing]:
    """The named places, each once; with no name, every registered place that runs unasked."""
    named = list(specs)
    found: dict[str, Place | Missing] = {}
    for spec in named or registered():
        place = open_place(spec, named=bool(named))
        if place is not None:
            first = found.setdefault(place.label, place)
            if type(first) is not type(place):
                raise UsageError(f"{first.spec} and {spec} are both named {place.label!r}")
    return list(found.values())


def require_place(place: str | Place | type[Place]) -> Place:
    """A place that is ready to run, given by name, as a class or as an instance."""
    if isinstance(place, type):
        return place()
    if isinstance(place, Place):
        return place
    found = open_place(place)
    if isinstance(found, Missing):
        raise Unavailable(f"place {found.label} is unavailable: {found.reason}")
    assert found is not None
    return found
