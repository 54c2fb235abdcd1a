#include "base/arena.h"

#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena_blocks.h"
#include "base/context.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define EXACT_BLOCKS
#endif
#elif defined(__SANITIZE_ADDRESS__)
#define EXACT_BLOCKS
#endif

enum { BULK_ALIGNMENT = 64, SMALL_ALIGNMENT = 16 };

#ifdef EXACT_BLOCKS /* One block per allocation, so that the sanitizer sees each one's end. */
enum { BLOCK_BYTES = 0, FIRST_BLOCK_BYTES = 0 };
#else
enum { BLOCK_BYTES = 16 << 10, FIRST_BLOCK_BYTES = 4 << 10 }; /* Many arenas stay tiny. */
#endif

struct ArenaBlock {
    struct ArenaBlock *older;
    size_t bytes; /* With this header. */
};
_Static_assert(sizeof(struct ArenaBlock) <= SMALL_ALIGNMENT, "a header fits before any block");

struct ArenaCleanup {
    struct ArenaCleanup *older;
    void (*run)(void *);
    void *resource;
};

/* Freed blocks of the usual size. malloc would hand them back to the system after each lowering,
 * and the next would take a page fault for every 4 KiB. A thread that finds the list busy does
 * without.
 */
enum { USUAL_BYTES = BLOCK_BYTES + SMALL_ALIGNMENT, MAX_SPARES = BLOCK_BYTES ? 1024 : 0 };
static struct {
    atomic_flag is_busy;
    struct ArenaBlock *newest;
    int n;
} spares = {.is_busy = ATOMIC_FLAG_INIT};

static void *take_spare(void) {
    if (atomic_flag_test_and_set_explicit(&spares.is_busy, memory_order_acquire)) return NULL;
    struct ArenaBlock *block = spares.newest;
    if (block) spares.newest = block->older, spares.n--;
    atomic_flag_clear_explicit(&spares.is_busy, memory_order_release);
    return block;
}

static bool keep_spare(struct ArenaBlock *block) {
    if (block->bytes != USUAL_BYTES ||
        atomic_flag_test_and_set_explicit(&spares.is_busy, memory_order_acquire))
        return false;
    const bool has_room = spares.n < MAX_SPARES;
    if (has_room) block->older = spares.newest, spares.newest = block, spares.n++;
    atomic_flag_clear_explicit(&spares.is_busy, memory_order_release);
    return has_room;
}

static char *try_block(Arena *a, size_t bytes, size_t alignment) {
    if (bytes > PTRDIFF_MAX - alignment || !ctx_may_allocate(a->cx)) return NULL;
    void *memory = alignment == SMALL_ALIGNMENT && bytes == BLOCK_BYTES ? take_spare() : NULL;
    if (!memory && posix_memalign(&memory, alignment, bytes + alignment) != 0) return NULL;
    struct ArenaBlock *block = memory;
    *block = (struct ArenaBlock){.older = a->blocks, .bytes = bytes + alignment};
    a->blocks = block;
    return (char *)memory + alignment;
}

static size_t padded(size_t bytes) {
    return (bytes + SMALL_ALIGNMENT - 1) & -(size_t)SMALL_ALIGNMENT;
}

void *arena_try_bulk(Arena *a, size_t bytes) {
    if (!a->next || bytes > FIRST_BLOCK_BYTES) return try_block(a, bytes, BULK_ALIGNMENT);
    const size_t skipped = -(uintptr_t)a->next % BULK_ALIGNMENT;
    if (skipped + bytes >= (size_t)(a->end - a->next)) return try_block(a, bytes, BULK_ALIGNMENT);
    char *memory = a->next + skipped;
    a->next = memory + padded(bytes);
    return memory;
}

static _Noreturn void out_of_memory(Arena *a) {
    ctx_escape(a->cx, ctx_fail(a->cx, STATUS_FAILED, NO_LOC, "out of memory"));
}

static char *zeroed_block(Arena *a, size_t bytes, size_t alignment) {
    char *memory = try_block(a, bytes, alignment);
    if (!memory) out_of_memory(a);
    return memset(memory, 0, bytes);
}

static __attribute__((noinline)) void *alloc_in_new_block(Arena *a, size_t bytes) {
    if (bytes >= BLOCK_BYTES / 4 + 1 || BLOCK_BYTES == 0)
        return zeroed_block(a, bytes, BULK_ALIGNMENT);
    const size_t room = !a->next && bytes <= FIRST_BLOCK_BYTES ? FIRST_BLOCK_BYTES : BLOCK_BYTES;
    char *memory = zeroed_block(a, room, SMALL_ALIGNMENT);
    a->next = memory + padded(bytes);
    a->end = memory + room;
    return memory;
}

void *arena_alloc(Arena *a, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes)) out_of_memory(a);
    if (bytes >= (uintptr_t)a->end - (uintptr_t)a->next) return alloc_in_new_block(a, bytes);
    char *memory = a->next;
    a->next += padded(bytes);
    return memory;
}

void *arena_copy(Arena *a, const void *from, size_t count, size_t size) {
    void *to = arena_alloc(a, count, size);
    return count ? memcpy(to, from, count * size) : to;
}

char *arena_strndup(Arena *a, const char *text, size_t length) {
    char *copy = arena_alloc(a, length + 1, 1);
    return length ? memcpy(copy, text, length) : copy;
}

char *arena_strdup(Arena *a, const char *text) { return arena_strndup(a, text, strlen(text)); }

char *arena_printf(Arena *a, const char *format, ...) {
    va_list args;
    va_start(args, format);
    int length = vsnprintf(NULL, 0, format, args);
    va_end(args);
    if (length < 0) out_of_memory(a);
    char *text = arena_alloc(a, (size_t)length + 1, 1);
    va_start(args, format);
    vsnprintf(text, (size_t)length + 1, format, args);
    va_end(args);
    return text;
}

void arena_defer(Arena *a, void (*cleanup)(void *), void *resource) {
    struct ArenaCleanup *entry = arena_try_bulk(a, sizeof *entry);
    if (!entry) {
        cleanup(resource);
        out_of_memory(a);
    }
    *entry = (struct ArenaCleanup){.older = a->cleanups, .run = cleanup, .resource = resource};
    a->cleanups = entry;
}

static void reset_child(void *child) { arena_reset(child); }

Arena *arena_child(Arena *parent) {
    Arena *child = NEW(parent, Arena);
    child->cx = parent->cx;
    arena_defer(parent, reset_child, child);
    return child;
}

void arena_reset(Arena *a) {
    for (struct ArenaCleanup *c = a->cleanups; c; c = c->older) c->run(c->resource);
    while (a->blocks) {
        struct ArenaBlock *older = a->blocks->older;
        if (!keep_spare(a->blocks)) free(a->blocks);
        a->blocks = older;
    }
    *a = (Arena){.cx = a->cx};
}

int64_t arena_bytes(const Arena *a) {
    int64_t bytes = 0;
    for (const struct ArenaBlock *b = a->blocks; b; b = b->older) bytes += (int64_t)b->bytes;
    for (const struct ArenaCleanup *c = a->cleanups; c; c = c->older)
        if (c->run == reset_child) bytes += arena_bytes(c->resource);
    return bytes;
}

void arena_list_blocks(Arena *to, const Arena *a, BlockList *list) {
    for (const struct ArenaBlock *b = a->blocks; b; b = b->older)
        PUSH(to, list, (BlockSpan){(uintptr_t)b, b->bytes});
    for (const struct ArenaCleanup *c = a->cleanups; c; c = c->older)
        if (c->run == reset_child && c->resource != to) arena_list_blocks(to, c->resource, list);
}

void *vec_grow(Arena *a, void *at, int n, int *capacity, size_t size) {
    if (*capacity > INT_MAX / 2) out_of_memory(a);
    int larger = *capacity ? *capacity * 2 : 4;
    void *grown = arena_alloc(a, (size_t)larger, size);
    if (n) memcpy(grown, at, (size_t)n * size);
    *capacity = larger;
    return grown;
}
