/* Stream memory operations: a stream writes a value, or waits for one, off the GPU's processors. */
#include "driver.h"

#define POLL (MS / 10)

enum { AT_LEAST, EQUAL, AND, NOR, FLUSH_FLAG = 1 << 30 }; /* CUstreamWaitValue_flags */
enum { WAIT_32 = 1, WRITE_32, FLUSH_REMOTE_WRITES, WAIT_64, WRITE_64, BARRIER }; /* CUstreamBatchMemOpType */
enum { LARGEST_BATCH = 255 };

struct operation {
    unsigned type;
    void *address;
    union {
        uint32_t narrow;
        uint64_t wide;
    };
    unsigned flags;
    uint64_t unused[2];
};

static bool is_satisfied(const struct command *command) {
    bool wide = command->value.wide;
    uint64_t operand = command->value.operand,
             seen = wide ? __atomic_load_n((uint64_t *)command->value.address, __ATOMIC_ACQUIRE)
                         : __atomic_load_n((uint32_t *)command->value.address, __ATOMIC_ACQUIRE);
    switch (command->value.comparison) {
    case AT_LEAST: return wide ? (int64_t)(seen - operand) >= 0 : (int32_t)(seen - operand) >= 0; /* cyclic */
    case EQUAL: return seen == operand;
    case AND: return seen & operand;
    default: return (seen | operand) != (wide ? UINT64_MAX : UINT32_MAX);
    }
}

void value_apply(const struct command *command) {
    void *address = command->value.address;
    if (!command->value.writes) {
        /* A host that writes the value wakes nobody. */
        while (!is_satisfied(command)) futex_wait(address, *(volatile uint32_t *)address, now_ns() + POLL);
        return;
    }
    if (command->value.wide) __atomic_store_n((uint64_t *)address, command->value.operand, __ATOMIC_RELEASE);
    else __atomic_store_n((uint32_t *)address, command->value.operand, __ATOMIC_RELEASE);
    futex_wake(address);
}

static CUresult command_of(const struct operation *operation, struct command *command) {
    unsigned type = operation->type, comparison = operation->flags & ~FLUSH_FLAG;
    *command = (struct command){.kind = EMPTY};
    if (type == FLUSH_REMOTE_WRITES || type == BARRIER) return SUCCESS; /* every write is visible at once */
    bool wide = type == WAIT_64 || type == WRITE_64, writes = type == WRITE_32 || type == WRITE_64;
    size_t bytes = wide ? 8 : 4;
    REQUIRE(type >= WAIT_32 && type <= WRITE_64 && comparison <= (writes ? 1 : NOR), INVALID_VALUE);
    REQUIRE((uintptr_t)operation->address % bytes == 0 && is_allocated(operation->address, bytes), INVALID_VALUE);
    uint64_t operand = wide ? operation->wide : operation->narrow;
    *command = (struct command){VALUE, .value = {operation->address, operand, comparison, wide, writes}};
    return SUCCESS;
}

static CUresult submit(bool per_thread, struct stream *handle, unsigned count, const struct operation *operations) {
    LOCK_STREAM(stream, handle);
    SPEND(stream->context, event_record);
    REQUIRE(operations && count <= LARGEST_BATCH, INVALID_VALUE);
    struct command commands[count + 1];
    for (unsigned i = 0; i < count; i++) TRY(command_of(&operations[i], &commands[i]));
    for (unsigned i = 0; i < count; i++) TRY(stream_submit(stream, commands[i]));
    return SUCCESS;
}

#define SINGLE(name, abi, version, type, bits, field) \
    TWINS(name##bits, abi, _ptsz, version, \
          (struct stream *handle, void *address, uint##bits##_t value, unsigned flags), \
          (handle, address, value, flags)) { \
        struct operation operation = {type##_##bits, address, .field = value, .flags = flags}; \
        return submit(per_thread, handle, 1, &operation); \
    }

#define OPERATIONS(abi, version, wide_version) \
    SINGLE(cuStreamWaitValue, abi, version, WAIT, 32, narrow) \
    SINGLE(cuStreamWriteValue, abi, version, WRITE, 32, narrow) \
    SINGLE(cuStreamWaitValue, abi, wide_version, WAIT, 64, wide) \
    SINGLE(cuStreamWriteValue, abi, wide_version, WRITE, 64, wide) \
    TWINS(cuStreamBatchMemOp, abi, _ptsz, version, \
          (struct stream *handle, unsigned count, const struct operation *operations, unsigned flags), \
          (handle, count, operations, flags)) { \
        return flags ? INVALID_VALUE : submit(per_thread, handle, count, operations); \
    }

OPERATIONS(, 8000, 9000)
OPERATIONS(_v2, 11070, 11070)
