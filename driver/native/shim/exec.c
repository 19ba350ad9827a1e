/* Keeps a slice's variables in the environment of every program started from within it.
 *
 * In a pod the shim and the slices are mounts, which no program can lose. Under `gpuslice run` they are
 * variables, which `env -i` or a subprocess with an environment of its own would drop. Only `gpuslice run`
 * preloads this library, and GPUSLICE_KEEP names the variables.
 *
 * The exec calls come after vfork, so they use the stack and nothing else. */
#include <alloca.h>
#include <dlfcn.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_KEPT 16
#define PRELOAD "LD_PRELOAD="

static char *kept[MOST_KEPT]; /* NAME=value, as they were when this program started. */
static size_t kept_count;
static const char *our_libraries;

static __typeof__(&execve) real_execve, real_execvpe;
static __typeof__(&fexecve) real_fexecve;
static __typeof__(&posix_spawn) real_spawn, real_spawnp;
static __typeof__(&system) real_system;
static __typeof__(&popen) real_popen;

static char **find(char *const *environment, const char *name, size_t length) {
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, name, length) && (*environment)[length] == '=') return (char **)environment;
    return NULL;
}

__attribute__((constructor)) static void start(void) {
    if (real_execve) return;
    void *(*next)(void *, const char *) = (__typeof__(next))dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
    real_execvpe = (__typeof__(real_execvpe))next(RTLD_NEXT, "execvpe");
    real_fexecve = (__typeof__(real_fexecve))next(RTLD_NEXT, "fexecve");
    real_spawn = (__typeof__(real_spawn))next(RTLD_NEXT, "posix_spawn");
    real_spawnp = (__typeof__(real_spawnp))next(RTLD_NEXT, "posix_spawnp");
    real_system = (__typeof__(real_system))next(RTLD_NEXT, "system");
    real_popen = (__typeof__(real_popen))next(RTLD_NEXT, "popen");
    real_execve = (__typeof__(real_execve))next(RTLD_NEXT, "execve");

    const char *libraries = getenv("GPUSLICE_PRELOAD");
    our_libraries = libraries ? strdup(libraries) : NULL;
    for (const char *name = getenv("GPUSLICE_KEEP"), *end; name && *name; name = *end ? end + 1 : end) {
        end = strchrnul(name, ':');
        char **entry = find(environ, name, end - name);
        if (entry && kept_count < MOST_KEPT && (kept[kept_count] = strdup(*entry))) kept_count++;
    }
}

static size_t count_of(char *const *list) {
    size_t count = 0;
    while (list && list[count]) count++;
    return count;
}

static const char *preloads_in(char *const *given) {
    char **entry = find(given, PRELOAD, strlen(PRELOAD) - 1);
    return entry ? *entry + strlen(PRELOAD) : "";
}

/* Adds what is missing and changes nothing else. The program's own preloads stay ahead of ours. */
static char **restore(char *const *given, char **result, char *preload) {
    size_t count = 0;
    const char *theirs = preloads_in(given);
    bool dropped = our_libraries && !strstr(theirs, our_libraries);
    for (char *const *entry = given; entry && *entry; entry++)
        if (!dropped || strncmp(*entry, PRELOAD, strlen(PRELOAD))) result[count++] = *entry;
    for (size_t i = 0; i < kept_count; i++)
        if (!find(given, kept[i], strchr(kept[i], '=') - kept[i])) result[count++] = kept[i];
    if (dropped) {
        strcpy(stpcpy(stpcpy(stpcpy(preload, PRELOAD), theirs), *theirs ? ":" : ""), our_libraries);
        result[count++] = preload;
    }
    result[count] = NULL;
    return result;
}

#define RESTORED(name, given)                                                                                 \
    start();                                                                                                  \
    char **name = alloca((count_of(given) + MOST_KEPT + 2) * sizeof *name);                                   \
    char *preload = alloca(sizeof PRELOAD + strlen(preloads_in(given)) + 1 + strlen(our_libraries ?: ""));    \
    restore(given, name, preload)

EXPORT int execve(const char *path, char *const arguments[], char *const given[]) {
    RESTORED(environment, given);
    return real_execve(path, arguments, environment);
}

EXPORT int execvpe(const char *name, char *const arguments[], char *const given[]) {
    RESTORED(environment, given);
    return real_execvpe(name, arguments, environment);
}

EXPORT int fexecve(int file, char *const arguments[], char *const given[]) {
    RESTORED(environment, given);
    return real_fexecve(file, arguments, environment);
}

EXPORT int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, char *const arguments[], char *const given[]) {
    RESTORED(environment, given);
    return real_spawn(child, path, actions, attributes, arguments, environment);
}

EXPORT int posix_spawnp(pid_t *child, const char *name, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const arguments[], char *const given[]) {
    RESTORED(environment, given);
    return real_spawnp(child, name, actions, attributes, arguments, environment);
}

/* `system` and `popen` can be given no environment but the program's own, so that is where we put things back. */
static void restore_own(void) {
    RESTORED(environment, environ);
    for (char **entry = environment; *entry; entry++) {
        char *copy = NULL;
        bool missing = *entry == preload || !find(environ, *entry, strchrnul(*entry, '=') - *entry);
        if (missing && strchr(*entry, '=') && (copy = strdup(*entry))) putenv(copy);
    }
}

EXPORT int system(const char *command) {
    restore_own();
    return real_system(command);
}

EXPORT FILE *popen(const char *command, const char *mode) {
    restore_own();
    return real_popen(command, mode);
}

/* glibc's own versions of the rest call its execve directly, not ours. */
EXPORT int execv(const char *path, char *const arguments[]) { return execve(path, arguments, environ); }

EXPORT int execvp(const char *name, char *const arguments[]) { return execvpe(name, arguments, environ); }

#define GATHERED(arguments, first, rest)                                                                      \
    va_list rest;                                                                                             \
    size_t count = 1;                                                                                         \
    va_start(rest, first);                                                                                    \
    while (va_arg(rest, char *)) count++;                                                                     \
    va_end(rest);                                                                                             \
    char *arguments[count + 1];                                                                               \
    arguments[0] = (char *)first;                                                                             \
    va_start(rest, first);                                                                                    \
    for (size_t i = 1; i <= count; i++) arguments[i] = va_arg(rest, char *)

EXPORT int execl(const char *path, const char *first, ...) {
    GATHERED(arguments, first, rest);
    va_end(rest);
    return execv(path, arguments);
}

EXPORT int execlp(const char *name, const char *first, ...) {
    GATHERED(arguments, first, rest);
    va_end(rest);
    return execvp(name, arguments);
}

EXPORT int execle(const char *path, const char *first, ...) {
    GATHERED(arguments, first, rest);
    char *const *given = va_arg(rest, char *const *);
    va_end(rest);
    return execve(path, arguments, given);
}
