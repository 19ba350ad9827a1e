/* Binds us to the oldest versions of the symbols that glibc has moved, so that one build loads into any
 * image from glibc 2.17 on. The Makefile puts this at the top of every file. */
#pragma once
#ifndef __ASSEMBLER__

#include "../old_strtol.h"

#if defined(__x86_64__)
#define OLDEST_GLIBC "GLIBC_2.2.5"
#elif defined(__aarch64__)
#define OLDEST_GLIBC "GLIBC_2.17"
#else
#error "the shim is written for x86-64 and aarch64"
#endif

#define PIN(name) __asm__(".symver " #name "," #name "@" OLDEST_GLIBC)
PIN(dladdr);
PIN(dlclose);
PIN(dlopen);
PIN(dlvsym);
PIN(pthread_create);
PIN(pthread_detach);
PIN(pthread_key_create);
PIN(pthread_mutex_trylock);
PIN(pthread_once);
PIN(pthread_setspecific);
PIN(pthread_sigmask);

#define EXPORT __attribute__((visibility("default")))
#endif
