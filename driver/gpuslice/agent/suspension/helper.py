"""`python helper.py LIBCUDA` makes the driver's checkpoint calls for the agent, which kills it if one hangs.

It reads lines of `NUMBER CALL PID MILLISECONDS`, and answers each with `NUMBER CODE STATE` when that call
returns. It makes no context, so it holds no GPU memory, and it needs only the standard library.
"""

import ctypes
import os
import signal
import sys
import threading

_NOT_SUPPORTED = 801


def _call(cuda: ctypes.CDLL, number: str, name: str, pid: str, milliseconds: str) -> None:
    # GetState writes its answer to the first word, and Lock reads its timeout there. The rest must be 0.
    words = (ctypes.c_uint32 * 16)(int(milliseconds))
    function = getattr(cuda, f"cuCheckpointProcess{name}", None)
    code = function(int(pid), words) if function else _NOT_SUPPORTED
    os.write(1, f"{number} {code} {words[0]}\n".encode())


def _main(library: str) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    cuda = ctypes.CDLL(library)
    os.write(1, f"0 {cuda.cuInit(0)} 0\n".encode())
    for line in sys.stdin:
        threading.Thread(target=_call, args=(cuda, *line.split())).start()
    os._exit(0)  # The agent has gone, and the next must not find calls being made beside its own.


if __name__ == "__main__":
    _main(sys.argv[1])
