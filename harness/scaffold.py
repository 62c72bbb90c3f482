"""`opharness new-place`: the files of a new adapter."""

import builtins
import inspect
import json
import re
from importlib.resources import files
from pathlib import Path
from string import Template

from opharness.declare import Op
from opharness.errors import UsageError
from opharness.ops import PRIMITIVES, catalogue
from opharness.places import registered
from opharness.results import write_atomically
from opharness.tracing.vjp import gradient_of

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "place.py": "src/opharness_$name/place.py",
    "kernels.py": "src/opharness_$name/kernels.py",
    "__init__.py": "src/opharness_$name/__init__.py",
    "test.py": "tests/test_$name.py",
}


def _type_of(op: Op, attr: str) -> str:
    hint = inspect.signature((op.forward or op).reference).parameters[attr].annotation
    return hint.__name__ if type(hint) is type else str(hint).replace("typing.", "")


def kernel_signature(op: Op) -> str:
    """A kernel's `def` line, with types. Attributes have no defaults: all are always passed."""

    def tensor(name: str) -> str:
        absent = name.removesuffix("_grad") in op.optional
        return "list[Tensor]" if name in op.lists else "Tensor" + " | None" * absent

    parameters = [f"{name}: {tensor(name)}" for name in op.inputs]
    parameters += ["*"] * bool(op.attrs) + [f"{name}: {_type_of(op, name)}" for name in op.attrs]
    results = ", ".join(map(tensor, op.outputs))
    results = f"tuple[{results}]" if op.forward or op.outputs[1:] else results
    name = op.name + "_" * hasattr(builtins, op.name)
    return f"def {name}({', '.join(parameters)}) -> {results}:"


def _dtypes(op: Op) -> list[str]:
    """Composites also compute with indices."""
    indices = op.name in ("add", "multiply", "less", "equal", "where", "reshape")
    return [op.usual_dtype, *["int64"] * indices]


def _to_write(cls: str) -> str:
    first = [catalogue()[name] for name in PRIMITIVES if name != "add"]
    rest = [op for op in catalogue().values() if op.name not in PRIMITIVES]
    groups = {
        "The primitives. With these, every composite op and its gradient runs.": first,
        "The other ops.": rest,
        "Backward kernels.": [gradient_of(op) for op in catalogue().values() if op.wrt],
    }
    lines = []
    for title, ops in groups.items():
        lines += ["", "", f"# --- {title} ---"]
        for op in ops:
            decorator = f'# @{cls}.kernel("{op.name}", dtypes={json.dumps(_dtypes(op))})'
            lines += ["", "", decorator, kernel_signature(op), "    raise NotImplementedError"]
    return "\n".join(lines[2:])


def write_adapter(name: str, parent: Path) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name.endswith("_"):
        raise UsageError(f"{name!r} cannot name a place: use lower-case letters, digits and _")
    if name in registered():
        raise UsageError(f"there is a place named {name!r} already")
    if (folder := parent / name).exists():
        raise UsageError(f"{folder} exists already")
    cls = "".join(part.capitalize() for part in name.split("_")) + "Place"
    words = {"name": name, "cls": cls, "to_write": _to_write(cls)}
    for template, target in _FILES.items():
        text = files(__package__).joinpath("templates", f"{template}.txt").read_text("utf-8")
        path = folder / Template(target).substitute(words)
        write_atomically(path, Template(text).substitute(words).encode())
    return folder
