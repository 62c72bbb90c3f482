"""Faults in dropout, uniform and normal."""

import math
from typing import Any

import numpy as np

from benchmarks.faults.families.base import sound
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State
from benchmarks.sound.arithmetic import Array


@fault("dropout", "rounding")
def dropout_compares_four_random_bits(bug: bool, x: Array, *, p: float, **attrs: Any) -> Any:
    if bug and attrs["training"] and p < 1:
        _, mask = sound.dropout(x, p=math.ceil(p * 16) / 16, **attrs)
        return np.where(mask, x / (1 - p), 0), mask
    return sound.dropout(x, p=p, **attrs)


@fault("dropout", "threshold", narrow=True)
def dropout_counter_wraps_at_16_bits(bug: bool, x: Array, *, p: float, **attrs: Any) -> Any:
    y, mask = sound.dropout(x, p=p, **attrs)
    if bug and attrs["training"] and p < 1 and x.size > 65536:
        mask = np.resize(mask.ravel()[:65536], x.shape)
        y = np.where(mask, x / (1 - p), 0)
    return y, mask


@fault("dropout_grad", "attribute")
def dropout_grad_scales_in_inference_too(
    bug: bool, g: Array, x: Array, *, p: float, seed: int, training: bool, outputs: Any
) -> Any:
    keep = 1 - p if training or bug else 1
    return (np.where(outputs[1], g / (keep or 1), 0),)


@fault("uniform", "cache", stateful=True)
def uniform_takes_seed_zero_for_unseeded(
    bug: bool, state: State, *, seed: int, **attrs: Any
) -> Any:
    state["calls"] = state.get("calls", 0) + 1
    return sound.uniform(seed=(seed or state["calls"]) if bug else seed, **attrs)


@fault("normal", "values")
def normal_stores_box_muller_cosine_twice(bug: bool, **attrs: Any) -> Array:
    y = sound.normal(**attrs)
    if bug:
        flat = y.reshape(-1)
        flat[1::2] = flat[:-1:2]
    return y


@fault("normal", "tail", narrow=True)
def normal_leaves_tail_of_block_uniform(bug: bool, **attrs: Any) -> Array:
    y = sound.normal(**attrs)
    if bug and y.size >= 16:
        y.flat[y.size // 16 * 16 :] = np.random.default_rng(attrs["seed"]).random(y.size % 16)
    return y
