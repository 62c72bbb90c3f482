"""An op's inputs or outputs: each slot holds an array, a list of arrays, or None."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opharness.dtypes import Array
from opharness.errors import unknown

_NESTED = (list, tuple, dict)


def leaves(slots: Mapping[str, Any]) -> dict[str, Array]:
    """Every array, by label: the slot's name, or `xs.0`, `xs.1`, ... for a list."""
    found = {}
    for name, slot in slots.items():
        if isinstance(slot, list):
            found.update({f"{name}.{i}": array for i, array in enumerate(slot)})
        elif slot is not None:
            found[name] = slot
    return found


def refill(slots: Mapping[str, Any], arrays: Mapping[str, Array]) -> dict[str, Any]:
    """The same slots, holding the arrays with these labels: the inverse of `leaves`."""
    return {
        name: [arrays[f"{name}.{i}"] for i in range(len(slot))]
        if isinstance(slot, list)
        else arrays.get(name)
        for name, slot in slots.items()
    }


def each(change: Callable[[Array], Any], slot: Any) -> Any:
    """Apply a function to every array in a slot, or in a tuple or dict of slots."""
    if not isinstance(slot, _NESTED):
        return None if slot is None else change(slot)
    if isinstance(slot, dict):
        return {name: each(change, item) for name, item in slot.items()}
    return type(slot)([each(change, item) for item in slot])


def normalize_name(name: object) -> str:
    return str(name).replace("_", "").lower()


def match_name(kind: str, given: object, names: Iterable[str]) -> str:
    """The name that `given` spells, ignoring case and underscores: `SavedMean` is `saved_mean`."""
    valid = {normalize_name(name): name for name in names}
    key = normalize_name(given)
    if key not in valid:
        raise unknown(kind, given, valid.values())
    return valid[key]
