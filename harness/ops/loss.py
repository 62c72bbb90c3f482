"""The loss of a classifier: cross entropy."""

import numpy as np

from opharness import ops
from opharness.cases.draw import Draw, Shape, Tensor
from opharness.cases.invalid import bad_attr, bad_axis, bad_index, bad_shape
from opharness.cases.shapes import LOGITS, along_axis
from opharness.declare import declare, require
from opharness.dtypes import Array
from opharness.ops.products import optional
from opharness.tracing.symbol import stored


def _labelled(d: Draw, shape: Shape, axis: int) -> tuple[Tensor | None, ...]:
    classes = shape[axis]
    ignored = d.attr("ignore_index", (-100, -1, 0) if classes > 1 else (-100,))
    d.attr("reduction", ("mean", "sum", "none"))
    d.attr("label_smoothing", (0.0, 0.0, 0.1))
    share = d.pick("ignored", (0, 0.3))

    def labels(rng: np.random.Generator, shape: Shape) -> Array:
        label = np.where(rng.random(shape) < share, ignored, rng.integers(classes, size=shape))
        label.flat[-1:] = classes - 1  # one label counts, or a mean would be 0 / 0
        return label

    weight = optional(d, "weight", Tensor((classes,), families=("positive", "counts")))
    return Tensor(shape, (axis,)), Tensor(shape[:axis] + shape[axis + 1 :], make=labels), weight


def _cross_entropy(
    logits: Array,
    label: Array,
    weight: Array,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Array:
    classes, skip = logits.shape[axis], ops.equal(label, ignore_index)
    weight = np.ones(classes) if weight is None else weight
    index = ops.where(skip, 0, label)
    surprise = -stored(ops.log_softmax(logits, axis=axis))
    counts = ops.where(skip, 0.0, ops.gather(weight, index))
    taken = ops.take_along_axis(surprise, ops.unsqueeze(index, axis=axis), axis=axis)
    loss = ops.squeeze(taken, axis=axis) * counts
    if label_smoothing:
        lined_up = ops.reshape(
            weight, shape=(classes,) + (1,) * (logits.ndim - axis % logits.ndim - 1)
        )
        spread = ops.where(skip, 0.0, ops.mean(surprise * lined_up, axis=axis))
        loss = stored(loss * (1 - label_smoothing)) + stored(spread * label_smoothing)
    if reduction == "none":
        return loss
    return ops.sum(loss) if reduction == "sum" else stored(ops.sum(loss)) / stored(ops.sum(counts))


@declare(
    along_axis(
        _labelled,
        families=LOGITS[:-1],
        effort=400,
        nonempty=("along",),
        cost=lambda before, along, after: 4 * before * along * after,
        models=((32, 1000, 1), (2, 50257, 1), (2, 21, 1024)),
    ),
    decomposition=_cross_entropy,
    wrt=("logits",),
    invalid=(
        bad_axis(),
        bad_shape("weight"),
        bad_attr("reduction", "max"),
        bad_index("label", lambda inputs, attrs: inputs["logits"].shape[attrs["axis"]]),
    ),
)
def cross_entropy(
    logits: Array,
    label: Array,
    weight: Array = None,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """Of class labels, as in PyTorch: `mean` divides by the weights of the labels that count."""
    log_p = np.moveaxis(ops.log_softmax(logits, axis=axis), axis, -1)
    classes, counted = log_p.shape[-1], label != ignore_index
    weight = np.ones(classes) if weight is None else weight
    require(reduction in ("mean", "sum", "none"), f"unknown reduction {reduction!r}")
    require(
        label.shape == log_p.shape[:-1] and weight.shape == (classes,),
        "label or weight does not fit the logits",
    )
    require((~counted | ((label >= 0) & (label < classes))).all(), "a label is not a class")
    chosen = label[..., None] == np.arange(classes)
    target = (
        (chosen * (1 - label_smoothing) + label_smoothing / classes) * weight * counted[..., None]
    )
    loss = -np.where(target != 0, target * log_p, 0).sum(-1)
    if reduction == "none":
        return loss
    return loss.sum() / ((chosen * weight)[counted].sum() if reduction == "mean" else 1)
