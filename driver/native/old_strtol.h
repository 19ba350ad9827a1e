/* From glibc 2.38 on, _GNU_SOURCE turns atoi, strtol and sscanf into symbols that older images lack. This keeps the
 * old ones, and must come before the C library's headers. */
#pragma once

#include <features.h>

#undef __GLIBC_USE_C2X_STRTOL
#define __GLIBC_USE_C2X_STRTOL 0
#undef __GLIBC_USE_C23_STRTOL
#define __GLIBC_USE_C23_STRTOL 0
