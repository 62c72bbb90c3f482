"""ONNX's random ops, which draw from our generators."""

from typing import Any

from opharness import ops
from opharness.dtypes import Array
from opharness.models.compose import Rules, number
from opharness.models.model import Model

rule = Rules()


def _seed(model: Model, seed: float | None) -> int:
    """An op without a seed gets one of its own."""
    return len(model.nodes) if seed is None else int(seed) % 2**32


@rule("RandomUniform", "RandomUniformLike")
def _uniform(
    *like: Array, model: Model, shape: Any = (), dtype: Any = None, seed: Any = None,
    low: float = 0.0, high: float = 1.0,
) -> Array:  # fmt: skip
    form = _form(like, shape, dtype)
    return model.add("uniform", **form, low=low, high=high, seed=_seed(model, seed))


@rule("RandomNormal", "RandomNormalLike")
def _normal(
    *like: Array, model: Model, shape: Any = (), dtype: Any = None, seed: Any = None,
    mean: float = 0.0, scale: float = 1.0,
) -> Array:  # fmt: skip
    form = _form(like, shape, dtype)
    return model.add("normal", **form, mean=mean, std=scale, seed=_seed(model, seed))


def _form(like: tuple[Array, ...], shape: Any, dtype: str | None) -> dict[str, Any]:
    if like:
        return {"shape": like[0].shape, "dtype": dtype or like[0].dtype.name}
    return {"shape": shape, "dtype": dtype or "float32"}


@rule("Dropout")
def _dropout(
    x: Array, ratio: Any = None, training_mode: Array = None, *, model: Model, seed: Any = None
) -> Any:
    training = bool(number(training_mode, False))
    p = number(ratio, 0.5) if training else 0.0
    return ops.dropout(x, p=p, seed=_seed(model, seed), training=training)
