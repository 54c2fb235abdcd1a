/* Arenas, and arrays that grow in them. One arena per lifetime: nothing is freed on its own. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Ctx Ctx;

typedef struct Arena {
    Ctx *cx; /* Running out of memory jumps to its guard. */
    struct ArenaBlock *blocks;
    struct ArenaCleanup *cleanups;
    char *next, *end;
} Arena;

/* Zeroed and 16-byte aligned. Never NULL: without memory it leaves through ctx_escape. */
void *arena_alloc(Arena *a, size_t count, size_t size);

/* For bulk data whose size a user chose, so that the caller can say what did not fit.
 * Not zeroed, 64-byte aligned, NULL on failure. */
void *arena_try_bulk(Arena *a, size_t bytes);

void *arena_copy(Arena *a, const void *from, size_t count, size_t size);
char *arena_strdup(Arena *a, const char *text);
char *arena_strndup(Arena *a, const char *text, size_t length);
char *arena_printf(Arena *a, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Ties a resource (a file, a library's handle) to the arena, so that no way out leaks it. */
void arena_defer(Arena *a, void (*cleanup)(void *), void *resource);

/* An arena that can be reset on its own, and is at the latest when `parent` is. */
Arena *arena_child(Arena *parent);

/* Runs the cleanups, newest first, and frees everything. The arena stays usable. */
void arena_reset(Arena *a);

#define NEW(arena, T) ((T *)arena_alloc(arena, 1, sizeof(T)))
#define NEW_ARRAY(arena, T, count) ((T *)arena_alloc(arena, (size_t)(count), sizeof(T)))
#define COPY_ARRAY(arena, T, from, count) ((T *)arena_copy(arena, from, (size_t)(count), sizeof(T)))

/* A growing array; zero is empty. Growth moves the elements. */
#define VEC(T)                                                                                     \
    struct {                                                                                       \
        T *at;                                                                                     \
        int n, capacity;                                                                           \
    }

void *vec_grow(Arena *a, void *at, int n, int *capacity, size_t size);

/* Appends an element, which must not itself push to `vec`. */
#define PUSH(arena, vec, ...)                                                                      \
    do {                                                                                           \
        if ((vec)->n == (vec)->capacity)                                                           \
            (vec)->at = vec_grow(arena, (vec)->at, (vec)->n, &(vec)->capacity, sizeof *(vec)->at); \
        (vec)->at[(vec)->n] = (__VA_ARGS__);                                                       \
        (vec)->n++;                                                                                \
    } while (0)

/* Points `T *p` at each element in turn. An empty vector's `at` may be NULL, to which not even 0
 * may be added. The loop's body must not push to `vec`. */
#define EACH_ITEM(T, p, vec) for (T *p = (vec)->at; p && p < (vec)->at + (vec)->n; p++)

typedef VEC(int) IntVec;
typedef VEC(const char *) StringVec;

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

static inline int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
