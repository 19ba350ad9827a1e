/* Where a pool's allocations lie. Each goes in the first gap that is large enough, and never moves, so a pool
 * fragments: one small block keeps a whole chunk. Chunks that no block touches can serve anywhere.
 */
#include "driver.h"

#include <stdlib.h>

static uint64_t end_of(const struct block *block) { return block->offset + block->size; }

/* Counts the chunks under ranges that come in the order of their starts. */
struct cover {
    uint64_t end, bytes;
};

static void cover(struct cover *covered, uint64_t offset, uint64_t size) {
    uint64_t start = MAX(offset / CHUNK * CHUNK, covered->end), end = round_up(offset + size, CHUNK);
    if (end > start) *covered = (struct cover){end, covered->bytes + end - start};
}

uint64_t blocks_needed(const struct block *blocks) {
    struct cover covered = {0};
    for (; blocks; blocks = blocks->next) cover(&covered, blocks->offset, blocks->size);
    return covered.bytes;
}

/* A stream may reuse what it freed itself at once, and what another freed once that free has completed. */
static bool is_reusable(const struct block *block, uint64_t stream) {
    return block->freed_in && (!stream || block->freed_in == stream || point_reached(block->freed_at));
}

struct placement blocks_place(const struct block *blocks, uint64_t size, uint64_t stream) {
    uint64_t offset = 0;
    for (const struct block *block = blocks; block && block->offset < offset + size; block = block->next)
        if (!is_reusable(block, stream)) offset = end_of(block);
    struct cover covered = {0};
    for (const struct block *block = blocks; block; block = block->next) {
        if (block->offset >= offset) cover(&covered, offset, size);
        if (stream || !block->freed_in) cover(&covered, block->offset, block->size);
    }
    cover(&covered, offset, size);
    return (struct placement){offset, size, covered.bytes};
}

/* Freed blocks that lie under the new one are cut back or dropped. */
struct block *blocks_add(struct block **link, struct placement placement) {
    struct block *added = malloc(sizeof *added);
    *added = (struct block){.offset = placement.offset, .size = placement.size};
    while (*link && (*link)->offset < added->offset) link = &(*link)->next;
    while (*link && end_of(*link) <= end_of(added)) blocks_remove(link, *link);
    struct block *next = added->next = *link;
    if (next && next->offset < end_of(added)) {
        next->size = end_of(next) - end_of(added);
        next->offset = end_of(added);
    }
    return *link = added;
}

void blocks_remove(struct block **link, struct block *block) {
    while (*link != block) link = &(*link)->next;
    *link = block->next;
    free(block);
}

void blocks_observe(struct block **link) {
    while (*link) {
        if ((*link)->freed_in && point_reached((*link)->freed_at)) blocks_remove(link, *link);
        else link = &(*link)->next;
    }
}
