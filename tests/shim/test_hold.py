"""While a slice is held, every CUDA call waits outside the driver, asks for it back, and then succeeds."""

import pytest

from tests.shim.holding import Suspender

CALLS = {
    "hooked": "alloc(MIB) > 0",
    "unhooked": 'make("cuCtxGetCurrent") == context',
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_waits_and_then_succeeds(machine, call):
    program = machine.puppet(machine.add())
    suspender = Suspender(machine, program)
    suspender.suspend()
    program.send(CALLS[call])
    suspender.await_call()
    suspender.resume()
    assert program.receive(60)
