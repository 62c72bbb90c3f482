"""Calling a function under `jax.vjp`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from opharness import Linearization, MissingBackward, Unsupported
from opharness.errors import one_line


def _has_user_rule(jaxpr: Any) -> bool:
    """Whether it has a custom derivative from outside JAX. JAX's `relu` has one of its own."""
    jax_directory = Path(jax.__file__).parent
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("custom_vjp"):
            return True
        if rule := equation.params.get("jvp_jaxpr_fun"):
            sources = (rule.debug_info, equation.params["call_jaxpr"].jaxpr.debug_info)
            if not all(Path(s.func_filename or "").is_relative_to(jax_directory) for s in sources):
                return True
        elif any(map(_has_user_rule, jaxprs_in_params(equation.params))):
            return True
    return False


def _is_missing_rule(error: Exception, function: Callable[..., Any], inputs: list[Any]) -> bool:
    """An error in differentiating means a missing rule, unless the user has written one."""
    try:
        return not _has_user_rule(jax.make_jaxpr(function)(*inputs).jaxpr)
    except Exception as tracing_error:  # it leaves JAX, as through `np.asarray`, or always raises
        return type(error) is type(tracing_error) and isinstance(error, jax.errors.JAXTypeError)


def linearize(function: Callable[..., Any], inputs: list[Any]) -> Linearization:
    connected: list[bool] = []

    def run_function(*tensors: Any) -> Any:
        outputs, auxiliary = function(*tensors)
        # Behind `stop_gradient` an output is no tracer. The first is held to its zeros.
        connected[:] = [not i or isinstance(y, jax.core.Tracer) for i, y in enumerate(outputs)]
        return outputs, auxiliary

    @contextmanager
    def translate_errors() -> Iterator[None]:
        try:
            yield
        except (Unsupported, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            if not _is_missing_rule(error, function, inputs):
                raise
            raise MissingBackward(f"JAX cannot differentiate it: {one_line(error)[:120]}") from None

    with translate_errors():
        _, vjp, auxiliary = jax.vjp(run_function, *inputs, has_aux=True)

    def pull_back(upstream: list[Any]) -> list[Any]:
        with translate_errors():
            return list(vjp(upstream))

    return Linearization(auxiliary, connected, pull_back)
