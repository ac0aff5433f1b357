import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.policy.backoff import delay
from proxy.policy.settings import Backoff

JITTERS = ["full", "equal", "decorrelated", "additive", "none"]


@pytest.mark.parametrize(
    ("jitter", "least", "most"),
    [("full", 0, 8), ("equal", 4, 8), ("none", 8, 8), ("additive", 8, 9), ("decorrelated", 1, 15)],
)
def test_each_jitter_draws_from_its_own_range(jitter, least, most):
    backoff = Backoff(base=1, jitter=jitter)
    assert [delay(backoff, 3, 5, draw) for draw in (0, 1)] == [least, most]


def test_decorrelated_starts_from_the_base_and_is_capped():
    backoff = Backoff(base=1, max=30, jitter="decorrelated")
    assert [delay(backoff, 0, None, 1), delay(backoff, 9, 20, 1)] == [3, 30]


@pytest.mark.parametrize("jitter", JITTERS[:-1])
@pytest.mark.parametrize("retry", [64, 1025, 10_000])
def test_jitter_survives_at_the_cap(jitter, retry):
    backoff = Backoff(base=0.05, max=1, jitter=jitter)
    assert len({delay(backoff, retry, 1, draw) for draw in (0.1, 0.2, 0.3)}) == 3


@given(
    st.sampled_from(JITTERS), st.integers(0, 10**400), st.sampled_from([0, 0.05]), st.floats(0, 1)
)
def test_no_retry_number_overflows(jitter, retry, base, draw):
    most = 0 if base == 0 else 1 + base * (jitter == "additive")
    assert 0 <= delay(Backoff(base=base, max=1, jitter=jitter), retry, None, draw) <= most
