"""`python helper.py LIBCUDA` makes the driver's checkpoint calls for the agent, which kills it if one hangs.

It reads lines of `NUMBER CALL PID MILLISECONDS`, and answers each with `NUMBER CODE STATE` when that call
returns. It makes no context, so it holds no GPU memory, and it needs only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading

_NOT_SUPPORTED = 801
# Once the agent has gone, the calls under way may go on for this long. To cut one short can upset the driver.
_LAST_SECONDS = 600


def _call(cuda: ctypes.CDLL, number: str, name: str, pid: str, milliseconds: str) -> None:
    # GetState writes its answer to the first word, and Lock reads its timeout there. The rest must be 0.
    words = (ctypes.c_uint32 * 16)(int(milliseconds))
    function = getattr(cuda, f"cuCheckpointProcess{name}", None)
    code = function(int(pid), words) if function else _NOT_SUPPORTED
    with contextlib.suppress(BrokenPipeError):
        os.write(1, f"{number} {code} {words[0]}\n".encode())


def _main(library: str) -> None:
    cuda = ctypes.CDLL(library)
    os.write(1, f"0 {cuda.cuInit(0)} 0\n".encode())
    for line in sys.stdin:
        threading.Thread(target=_call, args=(cuda, *line.split())).start()
    signal.alarm(_LAST_SECONDS)


if __name__ == "__main__":
    _main(sys.argv[1])
