"""The tolerances that an `OpTest` sets, as attributes or in a call, and their misspellings."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from numbers import Real
from typing import Any

from opharness.cases.sizes import level_named
from opharness.declare import Op
from opharness.errors import UsageError, unknown
from opharness.results import CHECKS
from opharness.tolerance import TERMS, Layer

PER_CHECK = tuple(f"{check}_{term}" for check in CHECKS if check != "invalid" for term in TERMS)
NAMES = (*TERMS, *PER_CHECK, "max_relative_error")
SWITCHES = ("check_prim", "check_compiled")
PADDLE_HABITS = {
    "cinn_atol": "write compiled_atol",
    "cinn_rtol": "write compiled_rtol",
    "enable_cinn": "pass check_compiled=True",
    "check_cinn": "pass check_compiled=True",
    "use_mkldnn": "run with --place onednn",
    "use_onednn": "run with --place onednn",
    "use_xpu": "run with --place xpu",
    "use_cudnn": "run with --place cuda",
    "data_format": "write data_layout",
    "numeric_grad_delta": "leave it out: gradients are compared with an exact rule",
    "check_dygraph": "leave it out: there is one way to run a kernel",
    "check_pir": "leave it out: there is one way to run a kernel",
    "check_prim_pir": "pass check_prim=True",
    "equal_nan": "leave it out: NaN always matches NaN, and nothing else",
}


def is_on(switch: bool | str | None, level: str) -> bool:
    """A switch is a flag, or the one level at which it is on."""
    if not isinstance(switch, str):
        return bool(switch)
    level_named(switch)
    return switch == level


def refuse_paddle_habit(name: object) -> None:
    if name in PADDLE_HABITS:
        raise UsageError(f"{name} is Paddle's; here, {PADDLE_HABITS[str(name)]}")


@cache
def _tolerances_like(name: str) -> list[str]:
    anagrams = [valid for valid in NAMES if sorted(valid) == sorted(name)]
    return anagrams or get_close_matches(name, NAMES, 1, 0.8)


def refuse_misspellings(test: object, keywords: Mapping[str, Any]) -> None:
    """Fail on an unknown keyword, or an attribute that was meant as a setting and is not one."""
    for name in keywords:
        refuse_paddle_habit(name)
        if name not in (*NAMES, *SWITCHES):
            raise unknown("argument", name, (*NAMES, *SWITCHES, "no_check_set", "no_grad_set"))
    for owner in (test, *type(test).__mro__[:-1]):
        for name, value in vars(owner).items():
            refuse_paddle_habit(name)
            if name.startswith("_") or name in NAMES:
                continue
            singular = name in ("input", "attr", "output") and isinstance(value, dict)
            if singular and not getattr(test, f"{name}s"):
                raise unknown("attribute", name, [f"{name}s"])
            # A number that the call passes on, as in `atol=self.tol`, is the test's own business.
            near = _tolerances_like(name.lower())
            if near and isinstance(value, Real) and value not in keywords.values():
                raise unknown("tolerance", name, near)


def layer(source: str, values: Mapping[str, Any], check: str, op: Op) -> Layer:
    """One source's tolerances for a check: `grad_atol` goes before `atol`."""
    given = dict(Layer.of(source, **{name: values.get(name) for name in NAMES}).terms)
    if op.forward and "max_relative_error" in given:
        if "rtol" in given:
            raise UsageError(f"{source} gives both rtol and max_relative_error, its other name")
        given["rtol"] = given["max_relative_error"]
    terms = {term: given.get(f"{check}_{term}", given.get(term)) for term in TERMS}
    return Layer.of(source, **terms)
