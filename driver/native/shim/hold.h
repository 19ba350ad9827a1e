/* What the files that hold CUDA calls for a suspension share.
 *
 * The driver blocks every call of a checkpointed process, and tells nobody. So calls wait here instead, where they can
 * ask for the slice to be resumed. calls.c is the side of the program's threads, and hold.c the side of the agent. */
#pragma once
#include "shim.h"

/* The bits of `attention`. While there is none, a call costs a few instructions. */
#define NOTE_NEXT 1 /* There has been no call since we last looked. */
#define HOLDING 2   /* New calls wait, unless a capture has yet to be ended. */
#define SEALED 4    /* Nothing enters the driver, not even we. */

/* calls.c */
extern _Atomic uint32_t attention;
extern _Atomic uint64_t last_call, waiting_since;
extern _Atomic unsigned own_calls;
bool any_call_under_way(void);
void note_waiting(void);
void wake_held_calls(void);
void calls_after_fork(void);

/* hold.c */
extern _Atomic bool sampling; /* It will look again soon, and need not be told of a call. */
void knock(void);

/* ending.c */
extern _Atomic bool in_exit;
void watch_for_exit(bool);
bool is_ending(void);
void *answer_while_ending(const char *name);
_Noreturn void end_at_once(void);

/* strays.c */
bool is_drivers_code(uintptr_t address);
void note_threads(void);
unsigned look_for_strays(void);
void strays_after_fork(void);

/* frames.c */
size_t read_words(uintptr_t from, uintptr_t *words, size_t count);
uintptr_t caller_of_libc(uintptr_t counter, uintptr_t *sp);
