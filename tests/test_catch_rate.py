"""A seeded sample of the catch-rate benchmark."""

import random

import pytest

from benchmarks.catch_rate import outcome, verdict
from benchmarks.faults.registry import FAULTS
from benchmarks.sound import SOUND

rng = random.Random(0)
# Whether a narrow path is reached is partly chance, so this is from a group without a miss.
SAMPLE = rng.sample([fault for fault in FAULTS if fault.group == "seen"], 15)
ONE_OF_A_KIND = {  # each needs a kind of case that few other faults do
    "sum_grad_plan_key_omits_the_axis",
    "matmul_of_an_operand_with_itself_fills_one_triangle",
    "group_norm_derives_the_sample_stride_from_the_shape",
    "argmin_of_bytes_counts_vectors_in_a_byte",
    "prod_of_integers_accumulates_in_32_bits",
    "gather_grad_clears_only_the_rows_it_will_touch",
    "hardswish_lacks_grid_stride_loop",
    "embedding_holds_token_ids_in_16_bits",
    "quantize_adds_zero_point_before_rounding",
}
SAMPLE += [next(fault for fault in FAULTS if fault.name == name) for name in sorted(ONE_OF_A_KIND)]


@pytest.mark.parametrize("fault", SAMPLE, ids=lambda fault: fault.name)
def test_a_planted_fault_is_caught(fault):
    assert outcome(fault, seed=0) == "caught"


@pytest.mark.parametrize("sound", rng.sample(SOUND, 10), ids=lambda s: f"{s.op}-{s.make}")
def test_a_sound_kernel_passes(sound):
    result = verdict(sound.op, "bfloat16", sound.kernel, seed=1)
    assert result.status == "passed", result.message
