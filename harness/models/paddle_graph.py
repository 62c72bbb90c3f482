"""Reading a legacy Paddle program: its variables, which may be assigned again, and its ops."""

from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from opharness.errors import Unsupported, UsageError
from opharness.models import paddle_layers, paddle_math, paddle_shapes
from opharness.models.compose import reshape, supported
from opharness.models.model import Declared, Model
from opharness.models.paddle_call import EMPTY, Call, attrs_of, call_of, current, dtype_of, slots_of
from opharness.programs.graph import Value
from opharness.programs.program import Program
from opharness.slots import each

RULES = paddle_math.rule | paddle_shapes.rule | paddle_layers.rule
GRAD = "@GRAD"
_MAIN_OUTPUTS = ("Out", "Y", "Output", "Loss")


@dataclass
class Walk:
    model: Model
    made: dict[tuple[str, str], Call] = field(default_factory=dict)
    """By op type and value name, the call that gave the value. Backward ops refer to it."""
    blocked: set[str] = field(default_factory=set)
    """The variables that follow from an unsupported op."""
    unread: dict[str, None] = field(default_factory=dict)
    """The results that nothing has read so far."""


@cache
def messages() -> Any:
    """Paddle's protobuf classes, without the second and the memory that `import paddle` takes."""
    package = find_spec("paddle")
    assert package is not None and package.origin is not None
    file = Path(package.origin).parent / "base" / "proto" / "framework_pb2.py"
    spec = spec_from_file_location("framework_pb2", file)
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _names(variables: Any) -> list[str]:
    return [name for slot in variables for name in slot.arguments if name != EMPTY]


def translate(path: Path, model: Model) -> None:
    try:
        proto = messages().ProgramDesc.FromString(path.read_bytes())
    except DecodeError:
        proto = messages().ProgramDesc()
    if not (proto.blocks and proto.blocks[0].ops):
        raise UsageError("not a legacy Paddle program, or a damaged one")
    block, walk = proto.blocks[0], Walk(model)
    steps = [op for op in block.ops if op.type not in ("feed", "fetch")]
    _declare(walk, block, steps)
    for index, op in enumerate(steps):
        results = _names(sorted(op.outputs, key=lambda slot: slot.parameter not in _MAIN_OUTPUTS))
        done = False
        with model.translating(op.type, f"{index}:{results[0] if results else op.type}"):
            done = _step(walk, op, index)
        walk.blocked.update(() if done else results)
    if not model.lacking:
        fetches = [op for op in block.ops if op.type == "fetch"]
        fetches.sort(key=lambda op: attrs_of(model, op).get("col", 0))
        wanted = [name for op in fetches for name in _names(op.inputs)] or walk.unread
        model.outputs = [current(model, name) for name in wanted]


def _declare(walk: Walk, block: Any, steps: list[Any]) -> None:
    """The inputs are what is fed, and what is read before it is written."""
    variables = {variable.name: variable for variable in block.vars}
    inputs = [name for op in block.ops if op.type == "feed" for name in _names(op.outputs)]
    inputs += [variable.name for variable in block.vars if variable.need_check_feed]
    written: set[str] = set()
    for op in steps:
        inputs += [name for name in _names(op.inputs) if name not in written]
        written.update(_names(op.outputs))
    declared: dict[str, Declared] = {}
    for name in filter(variables.__contains__, inputs):
        kind = variables[name].type
        dense = [x for key, x in kind.ListFields() if key.name in ("dense_tensor", "lod_tensor")]
        try:
            supported(dense, "not a dense tensor")
            tensor = dense[0].tensor
            axes = [n if n >= 0 else None for n in tensor.dims]
            declared[name] = axes, dtype_of(tensor.data_type)
        except Unsupported as lack:
            walk.model.lacking.add(f"input {name!r} ({lack})")
            walk.blocked.add(name)
    walk.model.weights = {name for name in declared if variables[name].persistable}
    walk.model.declare(declared)


def _step(walk: Walk, op: Any, index: int) -> bool:
    """Translate one op, unless it reads what an unsupported one gives."""
    model, kind = walk.model, op.type.removesuffix("_grad")
    supported(kind in RULES, "")
    named = [name for a in op.attrs for name in (a.var_name, *a.vars_name)]
    if walk.blocked.intersection([*_names(op.inputs), *named]):
        return False
    call = call_of(model, op, index)
    results = _forward(kind, call) if kind == op.type else _backward(walk, op, call)
    backward = any(GRAD in name for name in _names(op.outputs))
    for name in _names(op.inputs):
        if GRAD in name or not backward:  # a loss stays a result, though its gradient reads it
            walk.unread.pop(name, None)
    for slot, names in slots_of(op.outputs).items():
        supported(slot in results or slot in ("XShape", "ReserveSpace"), f"output {slot}")
        # These two only carry state to the backward op, which here refers to the call itself.
        values = results.get(slot) or [model.constant([], "float32")]
        for name, value in zip(names, values, strict=True):
            if name != EMPTY:
                model.names.setdefault(name, []).append(value)
                walk.made[op.type, value.name] = call
                if kind != op.type or slot == next(iter(results)) or name in model.weights:
                    walk.unread[name] = None
    return True


def _forward(kind: str, call: Call) -> dict[str, list[Value]]:
    """By output slot, the main one first."""
    result = RULES[kind](call)
    slots = result if isinstance(result, dict) else {"Out": result}
    lists = {slot: x if isinstance(x, list) else [x] for slot, x in slots.items()}
    return dict(each(lambda x: x if isinstance(x, Value) else call.program.constant(x), lists))


def _forward_call(walk: Walk, op: Any, call: Call) -> Call:
    """The call that a backward op differentiates. It may name only some of that call's inputs."""
    kind, slots = op.type.removesuffix("_grad"), slots_of(op.inputs)
    stems = [name.partition(GRAD)[0] for slot in slots if GRAD in slot for name in slots[slot]]
    kept = ("Out", "XShape", "Mask")
    saved = [x for slot, values in call.inputs.items() if slot in kept for x in values]
    candidates = [*saved, *(x for stem in stems for x in walk.model.names.get(stem, [])[::-1])]
    found = (walk.made[key] for x in candidates if (key := (kind, x.name)) in walk.made)
    earlier = next(found, None)
    given = {slot: values for slot, values in call.inputs.items() if GRAD not in slot}
    if earlier is None:
        return replace(call, inputs=given)
    inputs = {slot: given.get(slot, values) for slot, values in earlier.inputs.items()}
    return replace(earlier, inputs=inputs, attrs={**call.attrs, **earlier.attrs})


def _backward(walk: Walk, op: Any, call: Call) -> dict[str, list[Value]]:
    """Any `f_grad`, from the rule for `f`: differentiate it alone, and copy the result in."""
    model, forward, alone = walk.model, _forward_call(walk, op, call), Program()
    feed: dict[str, Value] = {}

    def stand_in(value: Value) -> Value:
        name = f"input {len(feed)}"
        feed[name] = value
        return alone.input(name, value.shape, value.dtype)

    inputs = each(stand_in, dict(forward.inputs))
    kind = op.type.removesuffix("_grad")
    results = _forward(kind, replace(forward, program=alone, inputs=inputs))
    pairs = [
        (target, reshape(stand_in(seed), target.shape))
        for slot, targets in results.items()
        for target, seed in zip(targets, call.inputs.get(slot + GRAD, ()))
        if seed is not None
    ]
    sources = {slot: inputs[slot.removesuffix(GRAD)] for slot in call.wanted}
    flat = [x for values in sources.values() for x in values]
    found = alone.gradients([t for t, _ in pairs], flat, seeds=[seed for _, seed in pairs])
    gradients = [
        alone.add("fill_constant", shape=x.shape, value=0, dtype=x.dtype.name) if g is None else g
        for x, g in zip(flat, found)
    ]
    copies = iter(alone.copied_into(model, feed, gradients))
    return {slot: [next(copies) for _ in values] for slot, values in sources.items()}
