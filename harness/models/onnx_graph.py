"""Reading an ONNX file, and walking its graph, branches and functions.

Each op has a rule, whose parameters are the op's inputs and attributes under ONNX's names and with
its defaults. Where there is none, or it declines a node, the op's body in the standard is used.
"""

import inspect
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from opharness.declare import Function, Op, require
from opharness.dtypes import DTYPES, Array
from opharness.errors import Unsupported, UsageError, one_line
from opharness.models import (
    onnx_layers,
    onnx_math,
    onnx_products,
    onnx_quantised,
    onnx_random,
    onnx_resize,
    onnx_shapes,
    onnx_windows,
)
from opharness.models.compose import number, supported
from opharness.models.model import Declared, Model
from opharness.programs.graph import Value

RULES = {
    **onnx_math.rule,
    **onnx_shapes.rule,
    **onnx_products.rule,
    **onnx_windows.rule,
    **onnx_layers.rule,
    **onnx_resize.rule,
    **onnx_quantised.rule,
    **onnx_random.rule,
}
OLDEST, DEEPEST = 9, 50
"""The oldest opset, and how far functions and branches may nest."""
_DTYPE_ATTRS = ("to", "dtype", "output_dtype")


@dataclass(frozen=True)
class Scope:
    """A graph, or one call of a function."""

    model: Model
    folder: Path
    functions: Mapping[tuple[str, str, str], Any]
    opset: int
    values: MutableMapping[str, Value | None] = field(default_factory=dict)
    """None for what follows from an unsupported op."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Those of the call."""
    depth: int = 0


def translate(path: Path, model: Model) -> None:
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    graph, opset = proto.graph, _opset(proto, 0)
    if not (graph.output and proto.opset_import):
        raise UsageError("not an ONNX model, or a damaged one")
    if 0 < opset < OLDEST:
        raise UsageError(f"its opset is {opset}; convert it to {OLDEST} or later")
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    model.folding, model.weights = True, {tensor.name for tensor in graph.initializer}
    declared = {}
    lacking: dict[str, None] = {}
    for info in graph.input:
        try:
            if info.name not in model.weights:
                declared[info.name] = _declared(info.type)
        except Unsupported as lack:
            model.lacking.add(f"input {info.name!r} ({lack})")
            lacking[info.name] = None
    model.declare(declared)
    scope = Scope(model, path.parent, functions, opset, {**model.inputs, **lacking})
    outputs = _graph(scope, graph)
    model.names |= {name: [x] for name, x in scope.values.items() if x is not None}
    model.outputs = [x for x in outputs if x is not None]


def _opset(owner: Any, default: int) -> int:
    return next((o.version for o in owner.opset_import if o.domain in ("", "ai.onnx")), default)


def _dtype(code: int) -> str:
    try:
        name: str = onnx.helper.tensor_dtype_to_np_dtype(code).name
    except KeyError:
        name = str(code)
    supported(name in DTYPES, f"dtype {'string' if name == 'object' else name}")
    return name


def _declared(kind: Any) -> Declared:
    supported(kind.HasField("tensor_type"), "not a tensor")
    tensor = kind.tensor_type
    axes = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    ]
    return (axes if tensor.HasField("shape") else None), _dtype(tensor.elem_type)


def _array(scope: Scope, tensor: Any) -> Array:
    _dtype(tensor.data_type)
    try:
        return onnx.numpy_helper.to_array(tensor, str(scope.folder))
    except (OSError, ValueError, TypeError, onnx.checker.ValidationError) as error:
        raise UsageError(f"its data is missing or damaged ({one_line(error)})") from None


def _read(scope: Scope, names: Iterable[str]) -> list[Value | None]:
    for name in names:
        if name and name not in scope.values:
            raise UsageError(f"{name!r} is read, but nothing before defines it")
    return [scope.values[name] if name else None for name in names]


def _graph(scope: Scope, graph: Any) -> list[Value | None]:
    model = scope.model
    for tensor in graph.initializer:
        scope.values[tensor.name] = None
        with model.translating("initializer", tensor.name):
            scope.values[tensor.name] = model.constant(_array(scope, tensor))
    _nodes(scope, graph.node)
    return _read(scope, [info.name for info in graph.output])


def _nodes(scope: Scope, nodes: Iterable[Any]) -> None:
    model = scope.model
    require(scope.depth < DEEPEST, "functions or branches nest without end")
    for node in nodes:
        own = node.name or next(iter(node.output), "")
        outputs: list[Any] = [None] * len(node.output)
        with model.translating(_kind(node), f"{model.label}/{own}" if model.label else own):
            results = _node(scope, node)
            supported(not any(node.output[len(results) :]), f"output {len(results) + 1}")
            outputs = results
        for name, x in zip(node.output, outputs):
            if name:
                scope.values[name] = x if x is None or isinstance(x, Value) else model.constant(x)


def _kind(node: Any) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def _attributes(scope: Scope, node: Any) -> dict[str, Any]:
    """A node's attribute messages, with references to those of the call filled in."""
    found = {
        a.name: scope.attrs.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute
    }
    return {name: attribute for name, attribute in found.items() if attribute is not None}


def _plain(scope: Scope, name: str, attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(scope, value)
    if name in _DTYPE_ATTRS:
        return _dtype(value) if value else None
    return value.decode() if isinstance(value, bytes) else value


@cache
def _keywords(rule: Function) -> frozenset[str]:
    return frozenset(() if isinstance(rule, Op) else inspect.signature(rule).parameters)


def _node(scope: Scope, node: Any) -> list[Any]:
    kind, inputs, attrs = _kind(node), _read(scope, node.input), _attributes(scope, node)
    blocked = any(x is None and name for name, x in zip(node.input, inputs))
    if local := scope.functions.get((node.domain, node.op_type, node.overload)):
        return _call(scope, local, node, {a.name: a for a in local.attribute_proto} | attrs)
    if kind == "If":
        # Without the condition, both branches are walked for the ops that they lack.
        taken = ["then", "else"] if blocked else ["then" if number(inputs[0]) else "else"]
        for side in taken:
            inner = replace(scope, values=ChainMap({}, scope.values), depth=scope.depth + 1)
            outputs = _graph(inner, attrs[f"{side}_branch"].g)
        return [None] * len(node.output) if blocked else outputs
    schema = _schema_with_body(kind, scope.opset)
    supported(kind in RULES or schema, "")
    if blocked:
        return [None] * len(node.output)
    try:
        return _by_rule(scope, node, inputs, attrs)
    except Unsupported:
        if schema is None:
            raise
    defaults = {k: a.default_value for k, a in schema.attributes.items() if a.default_value.type}
    return _call(scope, _body(schema, scope.opset, node, inputs, attrs), node, defaults | attrs)


def _by_rule(scope: Scope, node: Any, inputs: list[Any], attrs: Mapping[str, Any]) -> list[Any]:
    """A rule takes the node's inputs and attributes, and what it names of the node's context."""
    supported(node.op_type in RULES, "")
    rule = RULES[node.op_type]
    for name in attrs:
        supported({name, "attrs"} & _keywords(rule), f"attribute {name}")
    context = {"opset": scope.opset, "outputs": len(node.output), "model": scope.model}
    result = rule(
        *inputs,
        **{name: _plain(scope, name, attribute) for name, attribute in attrs.items()},
        **{name: value for name, value in context.items() if name in _keywords(rule)},
    )
    return list(result) if isinstance(result, (list, tuple)) else [result]


@cache
def _schema_with_body(kind: str, opset: int) -> Any:
    """The standard's definition of an op, if that has a body in other ops."""
    if not onnx.defs.has(kind, opset):
        return None
    schema = onnx.defs.get_schema(kind, opset)
    return schema if any(v <= opset for v in schema.all_function_opset_versions) else None


def _body(schema: Any, opset: int, node: Any, inputs: list[Any], attrs: Mapping[str, Any]) -> Any:
    version = max(v for v in schema.all_function_opset_versions if v <= opset)
    if version in schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        call = onnx.helper.make_node(node.op_type, node.input, node.output)
        for name, attribute in attrs.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [b"" if x is None else _type(x).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    body = onnx.FunctionProto.FromString(text)
    supported(body.node, "these attributes or dtypes")
    return body


def _type(x: Value) -> Any:
    code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    return onnx.helper.make_tensor_type_proto(code, x.shape)


def _call(scope: Scope, function: Any, node: Any, attrs: Mapping[str, Any]) -> list[Any]:
    given = {formal: actual for formal, actual in zip(function.input, node.input) if actual}
    absent = set(function.input) - given.keys()
    nodes = onnx.GraphProto(node=function.node).node  # a copy, for leaving absent inputs out
    for inner in nodes:
        inner.input[:] = ["" if name in absent else name for name in inner.input]
    values = {formal: scope.values[actual] for formal, actual in given.items()}
    opset = _opset(function, scope.opset)
    scope = replace(scope, opset=opset, values=values, attrs=attrs, depth=scope.depth + 1)
    _nodes(scope, nodes)
    wanted = [formal if actual else "" for formal, actual in zip(function.output, node.output)]
    return _read(scope, wanted)
