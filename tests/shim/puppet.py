"""A CUDA program that does as a test says: a line of Python in, a line of JSON out.

It calls the driver's exported symbols through `dlsym`, and has only the standard library.
"""

import ctypes
import json
import os
import struct
import sys
import time
from ctypes import byref, c_uint64

MIB, GIB = 1 << 20, 1 << 30
SHAPE = (1, 1, 1, 1, 1, 1, 0)
cuda = ctypes.CDLL("libcuda.so.1")


class Failed(Exception):
    pass


def wide(argument):
    return c_uint64(argument) if isinstance(argument, int) else argument


def call(symbol, *arguments):
    """The driver's result. Every number is passed as 64 bits."""
    return getattr(cuda, symbol)(*map(wide, arguments))


def do(symbol, *arguments):
    if code := call(symbol, *arguments):
        raise Failed(code)


def make(symbol, *arguments):
    made = c_uint64()
    do(symbol, byref(made), *arguments)
    return made.value


def buffer(form, *values):
    return ctypes.create_string_buffer(struct.pack(form, *values), 512)


def start(device=0):
    do("cuInit", 0)
    context = make("cuDevicePrimaryCtxRetain", device)
    do("cuCtxSetCurrent", context)
    return context


def memory():
    free, total = c_uint64(), c_uint64()
    do("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


def alloc(size):
    return make("cuMemAlloc_v2", size)


def unhooked_address(symbol, library=cuda):
    libc = ctypes.CDLL(None)
    libc.dlvsym.restype = ctypes.c_void_p
    oldest = b"GLIBC_2.17" if os.uname().machine == "aarch64" else b"GLIBC_2.2.5"
    look_up = ctypes.CFUNCTYPE(ctypes.c_void_p, c_uint64, ctypes.c_char_p)(
        libc.dlvsym(None, b"dlsym", oldest)
    )
    return look_up(library._handle, symbol.encode())


def call_hook(symbol, *arguments):
    """The shim's own function, which `dlsym` hides if the driver has none of that name."""
    address = unhooked_address(symbol, ctypes.CDLL(os.environ["LD_PRELOAD"]))
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)(*map(wide, arguments))


def alloc_unseen(size):
    """Memory that no hook is told of, as when the driver loads a large module."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(unhooked_address("cuMemAlloc_v2"))(
        byref(c_uint64()), c_uint64(size)
    )


def kernel(name="spin"):
    return make("cuModuleGetFunction", make("cuModuleLoadData", b"the mock loads anything"), name.encode())


def parameters(*values):
    cells = [c_uint64(value) for value in values]
    pointers = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
    pointers.cells = cells
    return pointers


def launch(function, ms, stream=0, *more):
    do("cuLaunchKernel", function, *SHAPE, stream, parameters(round(ms * 1e6), *more), None)


def captured(record):
    """An executable graph of whatever `record` does with a stream."""
    stream, graph = make("cuStreamCreate", 1), c_uint64()
    do("cuStreamBeginCapture_v2", stream, 0)
    try:
        record(stream)
    finally:
        do("cuStreamEndCapture", stream, byref(graph))
    return make("cuGraphInstantiateWithFlags", graph, 0)


def busy(seconds, ms=2):
    spin, end = kernel(), time.monotonic() + seconds
    while time.monotonic() < end:
        launch(spin, ms)


def main():
    for line in sys.stdin:
        *statements, last = json.loads(line).strip().split("\n")
        try:
            exec("\n".join(statements), globals())
            try:
                code = compile(last, "order", "eval")
            except SyntaxError:
                code = compile(last, "order", "exec")
            answer = {"value": eval(code, globals())}
        except Failed as failure:
            answer = {"code": failure.args[0]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
