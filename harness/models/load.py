"""`load_model`: a model file as a program."""

import os
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opharness.errors import Unavailable, UsageError, one_line
from opharness.models.model import DAMAGE, Model
from opharness.programs.graph import Value

FORMATS = {".onnx": "onnx", ".pdmodel": "paddle"}
"""For each suffix, the name of its library, of its extra, and of its translator."""


def load_model(
    path: str | os.PathLike[str],
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> tuple[Model, dict[str, list[Value]]]:
    """Translate an `.onnx` or `.pdmodel` file. Returns the program, and each old name's values.

    Args:
        dims: The sizes of dynamic dimensions, by name.
        inputs: Arrays for some inputs. They set dynamic dimensions too, and any shape or
            attribute that the model computes from an input's contents.
    """
    file = Path(path)
    library = FORMATS.get(file.suffix.lower())
    if library is None:
        raise UsageError(f"{file}: the name of a model file ends in {' or '.join(FORMATS)}")
    if find_spec(library) is None:
        raise Unavailable(f"reading {file.name} needs the extra `{library}`")
    translator = import_module(f"opharness.models.{library}_graph")
    try:
        model = Model(partial(translator.translate, file.absolute()), dims or {}, inputs or {})
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror or error}") from None
    except UsageError as error:
        cause = " ".join(str(error).split())  # it may quote the file
        raise UsageError(f"{file}: {cause}") from error.__cause__
    except DAMAGE as error:
        raise UsageError(f"{file}: a damaged model ({one_line(error)})") from error
    return model, model.names
