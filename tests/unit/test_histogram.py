import math

from hypothesis import given
from hypothesis import strategies as st

from seqctl.policy import histogram

durations = st.lists(st.floats(0.0002, 86_400), min_size=1, max_size=40)


@given(durations, durations, st.sampled_from([0.5, 0.95]))
def test_a_percentile_of_two_histograms_added_is_within_a_twentieth_of_the_true_one(some, others, share):
    total = {}
    for part in (some, others):
        histogram.add(total, histogram.of(part))
    together = sorted(some + others)
    true_ms = together[math.ceil(share * len(together)) - 1] * 1000
    assert abs(histogram.percentile_ms(total, share) - true_ms) <= true_ms / 20 + 0.005


def test_no_samples_have_no_percentile():
    assert histogram.percentile_ms({}, 0.5) is None
