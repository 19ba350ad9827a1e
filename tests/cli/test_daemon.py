"""What a node's daemons do besides their work."""

import asyncio
import gc
import weakref

from gpuslice.cli.daemon import collecting_garbage


class Cycle:
    def __init__(self):
        self.itself = self


async def test_reference_cycles_are_freed_again_and_again_though_python_would_not_look():
    freed = asyncio.Queue()

    async def work():
        for number in range(2):
            weakref.finalize(Cycle(), freed.put_nowait, number)
            assert await asyncio.wait_for(freed.get(), 30) == number

    gc.disable()
    try:
        await collecting_garbage(work(), seconds=0.01)
    finally:
        gc.enable()
        gc.unfreeze()
