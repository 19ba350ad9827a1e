import asyncio
import signal

import pytest

from gpuslice.cli.interrupts import run_async


def test_ctrl_c_does_not_cancel_in_the_middle_of_a_callback():
    finished = []

    def callback(future):
        signal.raise_signal(signal.SIGINT)
        future.set_result(None)
        finished.append(True)

    async def work():
        loop = asyncio.get_running_loop()
        loop.call_soon(callback, future := loop.create_future())
        await future
        await loop.create_future()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_async(work())
        assert finished and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_result_is_returned_without_its_repr_being_made():
    described = []

    class Large:
        def __repr__(self):
            described.append(self)
            return "large"

    async def work():
        return Large()

    assert isinstance(run_async(work()), Large) and not described
