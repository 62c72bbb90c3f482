"""The table of the ops and dtypes that places have kernels for."""

from collections.abc import Iterable

from opharness.declare import Op
from opharness.ops import catalogue
from opharness.place import Place
from opharness.places import Missing, open_places
from opharness.reports.summary import table

_SHORT = {"bfloat": "bf", "float8_": "", "float": "f", "uint": "u", "int": "i"}


def short(dtype: str) -> str:
    prefix = next((prefix for prefix in _SHORT if dtype.startswith(prefix)), "")
    return _SHORT.get(prefix, "") + dtype.removeprefix(prefix)


def _cell(place: Place, op: Op) -> str:
    def marked(dtype: str) -> str:
        return short(dtype) + "*" * bool(op.wrt and place.find_kernel(f"{op.name}_grad", dtype))

    return " ".join(marked(d) for d in op.dtypes if place.find_kernel(op.name, d)) or "-"


def support_table(specs: Iterable[str]) -> list[str]:
    found = open_places(specs)
    places = [place for place in found if isinstance(place, Place)]
    rows = [
        [name, *(_cell(place, op) for place in places)] for name, op in sorted(catalogue().items())
    ]
    return [
        *table([["op", *(place.label for place in places)], *rows]),
        "* with a backward kernel. These are kernels that exist; `opharness run` shows which pass.",
        *(f"{p.label}: unavailable: {p.reason}" for p in found if isinstance(p, Missing)),
    ]
