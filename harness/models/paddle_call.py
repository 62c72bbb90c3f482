"""One op of a legacy Paddle program, as its rule sees it.

A rule takes a `Call`, and returns `Out` or a dict of output slots with the main one first. It
serves the op's `_grad` form too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opharness.dtypes import Array
from opharness.errors import UsageError
from opharness.models.compose import known, number, several, supported
from opharness.models.model import Model
from opharness.programs.graph import Value
from opharness.programs.program import Program

EMPTY = "@EMPTY@"
"""The name of a variable that is left out."""
_DTYPES = {
    0: "bool", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8",
    21: "int8", 22: "bfloat16",
}  # fmt: skip
_NUMBER_SLOTS = {
    "AxisTensor": "axis", "Axis": "axis", "K": "k", "ValueTensor": "value", "ScaleTensor": "scale",
    "FactorTensor": "factor", "Min": "min", "Max": "max", "depth_tensor": "depth",
    "MomentumTensor": "momentum", "Seed": "seed", "Start": "start", "End": "end", "Step": "step",
}  # fmt: skip
"""The input slots that stand for an attribute of one number."""
_TUPLE_SLOTS = {
    "Shape": "shape", "ShapeTensor": "shape", "ShapeTensorList": "shape",
    "expand_shapes_tensor": "shape", "AxesTensor": "axes", "AxesTensorList": "axes",
    "SectionsTensorList": "sections", "StartsTensor": "starts", "StartsTensorList": "starts",
    "EndsTensor": "ends", "EndsTensorList": "ends", "StridesTensor": "strides",
    "StridesTensorList": "strides", "RepeatTimes": "repeat_times",
    "repeat_times_tensor": "repeat_times", "OutSize": "size", "SizeTensor": "size",
    "Paddings": "paddings",
}  # fmt: skip
"""Those that stand for an attribute of several."""


def dtype_of(code: int) -> str:
    supported(code in _DTYPES, f"dtype {code}")
    return _DTYPES[code]


@dataclass(frozen=True)
class Call:
    """`call.X` is the input in slot X, or None; `call("axis", 0)` is an attribute."""

    program: Program
    inputs: Mapping[str, list[Any]]
    attrs: Mapping[str, Any]
    wanted: Mapping[str, int]
    """How many variables each output slot has."""
    seed: int
    """For a random op: the file's, or one of its own."""

    def __getattr__(self, slot: str) -> Array:
        if not slot[0].isupper():
            raise AttributeError(slot)
        return self.inputs.get(slot, [None])[0]

    def __call__(self, name: str, *default: Any) -> Any:
        if name not in self.attrs and not default:
            raise UsageError(f"it has no attribute {name!r}")
        return self.attrs.get(name, *default)

    def dtype(self, name: str, default: Any = None) -> Any:
        return default if self(name, -1) == -1 else dtype_of(self(name))

    def filled(self, shape: Sequence[int], value: Any, dtype: Any) -> Array:
        return self.program.add("fill_constant", shape=tuple(shape), value=value, dtype=str(dtype))


def slots_of(variables: Any) -> dict[str, list[str]]:
    return {slot.parameter: list(slot.arguments) for slot in variables if slot.arguments}


def current(model: Model, name: str) -> Value:
    if name not in model.names:
        raise UsageError(f"{name!r} is read, but nothing before defines it")
    return model.names[name][-1]


def _held(model: Model, message: Any) -> Any:
    """The one value in an attribute or a scalar."""
    for described, value in message.ListFields():
        if described.name == "var_name":
            found = known(current(model, value))
            return found[0] if isinstance(found, tuple) and len(found) == 1 else found
        if described.name == "vars_name":
            return tuple(number(current(model, name)) for name in value)
        if described.name == "scalar":
            return _held(model, value)
        if described.name == "scalars":
            return tuple(_held(model, item) for item in value)
        if described.name not in ("name", "type"):
            return value if isinstance(value, (int, float, str)) else tuple(value)
    return ()


def attrs_of(model: Model, op: Any) -> dict[str, Any]:
    return {a.name: _held(model, a) for a in op.attrs if not a.name.startswith("op_")}


def call_of(model: Model, op: Any, index: int) -> Call:
    attrs, inputs = attrs_of(model, op), {}
    for slot, names in slots_of(op.inputs).items():
        values: list[Any] = [None if name == EMPTY else current(model, name) for name in names]
        inputs[slot] = values
        if slot in _NUMBER_SLOTS:
            attrs[_NUMBER_SLOTS[slot]] = number(values[0])
        elif slot in _TUPLE_SLOTS:
            attrs[_TUPLE_SLOTS[slot]] = tuple(n for x in values for n in several(known(x)))
    if "ValueTensor" in inputs:
        attrs["str_value"] = ""
    wanted = {slot: len(names) for slot, names in slots_of(op.outputs).items()}
    return Call(model, inputs, attrs, wanted, seed=attrs.get("seed") or index + 1)
