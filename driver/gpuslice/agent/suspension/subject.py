"""`python subject.py LIBCUDA` is the process on which the agent tries a round trip.

It fills some GPU memory and says `ready`. Given a line, it says whether that memory is the `same`.
"""

import ctypes
import os
import signal
import sys
from ctypes import byref, c_size_t, c_void_p

_SIZE = 8 << 20
_LONGEST_LIFE_SECONDS = 120  # It must not outlive an agent that is killed while it is locked.


def _main(library: str) -> None:
    signal.alarm(_LONGEST_LIFE_SECONDS)
    cuda = ctypes.CDLL(library)

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            print(f"{name} failed with CUDA error {code}", flush=True)
            os._exit(1)

    context, memory = c_void_p(), c_void_p()
    before, after = os.urandom(_SIZE), ctypes.create_string_buffer(_SIZE)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", byref(memory), c_size_t(_SIZE))
    call("cuMemcpyHtoD_v2", memory, before, c_size_t(_SIZE))
    print("ready", flush=True)
    if sys.stdin.readline():
        call("cuMemcpyDtoH_v2", after, memory, c_size_t(_SIZE))
        print("same" if after.raw == before else "the data came back changed", flush=True)
    os._exit(0)


if __name__ == "__main__":
    _main(sys.argv[1])
