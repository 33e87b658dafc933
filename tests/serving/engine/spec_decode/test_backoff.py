"""The backoff, on made-up times."""

import pytest

from meshserve.serving.engine.spec_decode.backoff import Backoff


def speedup(backoff, accepted_tokens, drafted_seconds, steps=5000):
    """Against plain steps, which take a second each."""
    tokens = 0
    seconds = 0
    for _ in range(steps):
        if backoff.allows(1):
            backoff.add_drafted_step(1, accepted_tokens, drafted_seconds)
            tokens += 1 + accepted_tokens
            seconds += drafted_seconds
        else:
            backoff.add_plain_step(1, 1)
            tokens += 1
            seconds += 1
    return tokens / seconds


@pytest.mark.parametrize(("accepted_tokens", "seconds"), [(0, 1.2), (0, 9), (2, 3.4), (4, 20)])
def test_drafts_that_do_not_pay_lose_under_three_percent(accepted_tokens, seconds):
    assert 0.97 < speedup(Backoff(), accepted_tokens, seconds) < 1


def test_drafts_that_start_to_pay_are_taken_up_again():
    backoff = Backoff()
    speedup(backoff, 0, 3)
    assert speedup(backoff, 2, 1.5) > 1.9
