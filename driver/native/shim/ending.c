/* Lets a suspended process end without the GPU.
 *
 * Libraries free their memory and destroy their contexts on the way out, and to resume the slice for that could evict a
 * borrower. CUDA promises nothing to exit handlers, so they are answered as by a driver that has shut down. A signal
 * handler, or one of Python's atexit, may be saving results; it comes earlier, and its calls wait like any other. */
#include <stdio.h>
#include <string.h>

#include "hold.h"

int __cxa_atexit(void (*)(void *), void *argument, void *owner);
void __cxa_finalize(void *owner);

_Atomic bool in_exit;
static int exit_status;
static __thread bool cancelling;

/* What earlier calls left there would make this thread look like a stray. */
__attribute__((noinline)) static void clear_stack(void) {
    char below[8192];
    memset(below, 0, sizeof below);
    __asm__ volatile("" : : "r"(below) : "memory");
}

/* glibc passes the status to every handler. */
static void on_exit_while_held(void *unused, int status) {
    (void)unused;
    if (cancelling) return;
    clear_stack();
    exit_status = status;
    in_exit = true;
    wake_held_calls();
    knock();
}

/* The newest handler runs first, so ours is added for each hold. Only finalising takes one away again. */
void watch_for_exit(bool watch) {
    if (watch) __cxa_atexit((void (*)(void *))(void (*)(void))on_exit_while_held, NULL, &exit_status);
    cancelling = true;
    if (!watch) __cxa_finalize(&exit_status);
    cancelling = false;
}

/* Python destroys its objects before it calls exit. A program that only embeds it may go on afterwards. */
extern int Py_IsFinalizing(void) __attribute__((weak, visibility("default")));
extern int _Py_IsFinalizing(void) __attribute__((weak, visibility("default")));

static bool python_is_ending(void) {
    int (*is_finalising)(void) = Py_IsFinalizing ?: _Py_IsFinalizing;
    char path[PATH_MAX] = "";
    return is_finalising && is_finalising() && readlink("/proc/self/exe", path, sizeof path - 1) > 0 &&
           !strncmp(basename(path), "python", 6);
}

bool is_ending(void) { return in_exit || python_is_ending(); }

static CUresult succeed(void) { return CUDA_SUCCESS; }
static CUresult refuse(void) { return CUDA_ERROR_DEINITIALIZED; }

/* The process's end releases everything, and a held process has no work to wait for. */
void *answer_while_ending(const char *name) {
    static const char *const needless[] = {"MemFree", "Destroy", "Unload", "Release", "Reset", "Unmap",
                                           "Unregister", "AddressFree", "Close", "Synchronize"};
    for (size_t i = 0; i < sizeof needless / sizeof *needless; i++)
        if (strstr(name, needless[i])) return succeed;
    return refuse;
}

/* For an exit that is blocked in the driver, as in the driver's own handler. */
void end_at_once(void) {
    fcloseall();
    _exit(exit_status);
}
