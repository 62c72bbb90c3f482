"""Calling a function under PyTorch's autograd."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opharness import Linearization, MissingBackward
from opharness.errors import one_line

# PyTorch raises a plain RuntimeError for each of these.
_REFUSED_FORWARD = r"requires? grad"
_REFUSED_BACKWARD = (
    r"no autograd formula was registered|derivative for \S+ is not implemented"
    r"|You must implement either the backward or vjp method"
)


@contextmanager
def _translate_refusal(pattern: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if re.search(pattern, str(error)):
            raise MissingBackward(one_line(error)[:200]) from None
        raise


def _is_connected(output: Any) -> bool:
    """An op from `torch.library` that has no autograd kernel leaves a node that only warns."""
    if not (isinstance(output, torch.Tensor) and output.requires_grad):
        return False
    return output.grad_fn is None or output.grad_fn.name() != "torch::autograd::WarnNotImplemented"


def linearize(function: Callable[..., Any], inputs: list[Any]) -> Linearization:
    inputs = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad(), _translate_refusal(_REFUSED_FORWARD):
        outputs, auxiliary = function(*inputs)
    connected = [*map(_is_connected, outputs)]

    def pull_back(upstream: list[Any]) -> list[Any]:
        pairs = [(y, g) for y, g, flag in zip(outputs, upstream, connected, strict=True) if flag]
        if not pairs:
            return [*map(torch.zeros_like, inputs)]
        sources, gradients = zip(*pairs)
        with _translate_refusal(_REFUSED_BACKWARD):
            return list(torch.autograd.grad(sources, inputs, gradients, materialize_grads=True))

    return Linearization(auxiliary, connected, pull_back)
