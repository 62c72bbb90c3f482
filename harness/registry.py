"""Finding an op by name: the catalogue's, a user's own, or the gradient of either."""

from opharness.declare import Op
from opharness.errors import UsageError, unknown
from opharness.ops import catalogue
from opharness.tracing.vjp import gradient_of

OWN_OPS: dict[str, Op] = {}


def every_op() -> dict[str, Op]:
    return catalogue() | OWN_OPS


def find_op(name: str | Op) -> Op:
    """The op with this name; `f_grad` is derived from `f`."""
    if isinstance(name, Op):
        return name
    if not isinstance(name, str):
        raise UsageError(f"an op is given by its name, not as a {type(name).__name__}")
    if found := catalogue().get(name) or OWN_OPS.get(name):
        return found
    known = every_op()
    forward = known.get(str(name).removesuffix("_grad"))
    if forward is None:
        raise unknown("op", name, [*known, *(f"{n}_grad" for n in known if known[n].wrt)])
    if not forward.wrt:
        raise UsageError(f"{forward.name} has no gradient, so there is no op {name!r}")
    return gradient_of(forward)


def forward_ops(names: list[str]) -> list[Op]:
    """The ops that `--op-type` names."""
    ops = [find_op(name) for name in dict.fromkeys(names)]
    for forward in filter(None, (op.forward for op in ops)):
        raise UsageError(f"--op-type takes the forward op: {forward.name}")
    return ops
