"""The verdict on one call's outputs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.checking.compare import RMS_SHARE, Bias, Bound
from opharness.checking.expect import Target
from opharness.checking.launch import Wrong
from opharness.checking.staging import same_bits
from opharness.dtypes import Array, widen
from opharness.slots import each, leaves
from opharness.tolerance import TABLE, Tolerance


@dataclass(frozen=True)
class Mismatch:
    """Wrong values in one output."""

    label: str
    actual: Array
    bound: Bound
    ratios: Array


Observer = Callable[[Mismatch], None]
"""Takes each output in place of the verdict on its values, to measure them."""


@dataclass
class Score:
    """How a passing call fared."""

    worst: float = 0.0
    bias: dict[str, Bias] = field(default_factory=dict)


class Judge:
    """Holds one case's targets, for its calls in any layout."""

    def __init__(
        self,
        case: Case,
        targets: Mapping[str, Any],
        tolerance: Callable[[Target], Tolerance],
        unchecked: Collection[str],
        observer: Observer | None = None,
    ) -> None:
        self.case, self.targets, self.tolerance = case, targets, tolerance
        self.ignored = leaves({name: targets[name] for name in unchecked})
        self.unchecked, self.observer = unchecked, observer
        self.bounds = {
            label: Bound(target, tolerance(target))
            for label, target in leaves(targets).items()
            if label not in self.ignored
        }
        self.passed: dict[str, Array] = {}

    def score(
        self,
        outputs: Mapping[str, Array],
        optional: Collection[str] = (),
        excuse: Callable[[Wrong], bool] = lambda wrong: False,
    ) -> Score:
        """Raise `Wrong` unless each output passes or `excuse` accepts its failure.

        Bits that have passed are not judged again.
        """
        bounds = {k: b for k, b in self.bounds.items() if k.partition(".")[0] not in optional}
        failures = list(self._find_form_errors(outputs, bounds, optional))
        malformed = {wrong.label for wrong in failures}
        bounds = {label: bound for label, bound in bounds.items() if label not in malformed}
        fresh = [
            k for k in bounds if k not in self.passed or not same_bits(outputs[k], self.passed[k])
        ]
        score, op, inputs = Score(), self.case.op, self.case.inputs.values()
        ratios = {label: bounds[label].ratios(outputs[label]) for label in fresh}
        if (
            op.nearest
            and not (self.case.given or malformed)
            and any(r.max(initial=0) > 1 for r in ratios.values())
        ):
            bounds = self._nearest({label: outputs[label] for label in bounds})
            ratios = {label: bounds[label].ratios(outputs[label]) for label in fresh}
        for label in fresh:
            try:
                self._score_output(
                    Mismatch(label, outputs[label], bounds[label], ratios[label]), score
                )
            except Wrong as wrong:
                failures.append(wrong)
        if fresh and op.audit and not (self.ignored or failures):
            actual = {label: widen(x) for label, x in outputs.items()}
            if flaw := op.audit(actual, *each(widen, tuple(inputs)), **self.case.attrs):
                failures.append(Wrong("distribution", flaw))
        if not failures:
            self.passed.update({label: outputs[label] for label in fresh})
        if unexcused := [wrong for wrong in failures if not excuse(wrong)]:
            first, *first.others = unexcused
            raise first
        return score

    def _score_output(self, output: Mismatch, score: Score) -> None:
        if self.observer:
            self.observer(output)
            return
        label, bound = output.label, output.bound
        worst, bias = self._elements(output), bound.bias(output.actual)
        if leaning := bias.verdict():
            raise Wrong("bias", f"{label}: {leaning}\ntolerance: {bound.tolerance}", label=label)
        score.worst, score.bias[label] = max(score.worst, worst), bias

    def _find_form_errors(
        self, outputs: Mapping[str, Array], bounds: Mapping[str, Bound], optional: Collection[str]
    ) -> Iterator[Wrong]:
        for label, bound in bounds.items():
            actual, target = outputs.get(label), bound.target
            if actual is None:
                kind, message = "outputs", "the kernel returned nothing for it"
            elif actual.shape != target.value.shape:
                kind, message = "shape", f"shape {actual.shape}, expected {target.value.shape}"
            elif actual.dtype != target.dtype:
                kind, message = "dtype", f"dtype {actual.dtype}, expected {target.dtype}"
            else:
                continue
            yield Wrong(kind, f"{label}: {message}", label=label)
        for label in sorted(outputs.keys() - bounds.keys()):
            if label.partition(".")[0] not in (*self.unchecked, *optional):
                message = f"{label}: the kernel returned a tensor where none is due"
                yield Wrong("outputs", message, label=label)

    def _nearest(self, outputs: Mapping[str, Array]) -> dict[str, Bound]:
        """Bounds around the valid answer that is nearest to the kernel's."""
        case, targets = self.case, leaves(self.targets)
        assert case.op.nearest is not None
        reference = {label: target.value for label, target in targets.items()}
        actual = reference | {label: widen(x) for label, x in outputs.items()}
        valid = case.op.nearest(
            actual, reference, *each(widen, tuple(case.inputs.values())), **case.attrs
        )
        moved = {
            k: replace(targets[k], value=np.asarray(valid.get(k, reference[k]))) for k in outputs
        }
        return {label: Bound(target, self.tolerance(target)) for label, target in moved.items()}

    def _elements(self, output: Mismatch) -> float:
        label, actual, bound, ratios = output.label, output.actual, output.bound, output.ratios
        worst = float(ratios.max(initial=0))
        if worst > 1:
            raise Wrong("values", bound.explain(label, actual, ratios), detail=output, label=label)
        if worst > RMS_SHARE and (excess := bound.rms_excess(ratios)) > 1:
            message = (
                f"{label}: each element passes, but the RMS error is {excess:.2f} of its limit"
            )
            raise Wrong(
                "rms", f"{message}\ntolerance: {bound.tolerance}", detail=output, label=label
            )
        if worst > 0.5 and actual.dtype == np.float16:  # a flushed subnormal uses no allowance
            return float(ratios.max(initial=0, where=actual.reshape(-1) != 0))
        return worst

    def lazy_answers(self) -> dict[tuple[str, str], bool]:
        """For each output, whether this case tells a right kernel from one that returns zeros,
        or its input. A guess that is the right answer here is left out.
        """
        source = next(iter(self.case.arrays.values()), None)
        tells = {}
        for label, bound in self.bounds.items():
            reference = bound.reference
            guesses = {"zeros": np.zeros(reference.shape, reference.dtype)}
            if source is not None and (source.shape, source.dtype) == (
                reference.shape,
                bound.target.dtype,
            ):
                guesses["its input"] = source
            for name, guess in guesses.items():
                if not bound.admits(guess):
                    tells[label, name] = True
                elif not Bound(
                    Target(bound.target.value, bound.target.dtype), TABLE[bound.target.dtype]
                ).admits(guess):
                    tells[label, name] = False
        return tells
