import asyncio
import signal

import pytest

from proxy.lab.clock import Deadlock, run_virtually


def test_the_clock_jumps_to_the_next_timer():
    async def sleep_for_a_day():
        await asyncio.sleep(86400)
        return asyncio.get_running_loop().time()

    assert run_virtually(sleep_for_a_day()) == 86400


def test_a_wait_that_nothing_can_end_is_a_deadlock():
    with pytest.raises(Deadlock):
        run_virtually(asyncio.Event().wait())


def test_ctrl_c_cancels_the_run_instead_of_breaking_into_it():
    steps = []

    async def interrupted():
        signal.raise_signal(signal.SIGINT)
        steps.append("finished its step")
        await asyncio.sleep(1)
        steps.append("went on")

    # A suite that is started in the background inherits an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_virtually(interrupted())
    finally:
        signal.signal(signal.SIGINT, before)
    assert steps == ["finished its step"]
