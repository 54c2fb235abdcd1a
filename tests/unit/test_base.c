/* Arenas, maps, text, messages and data files. */
#include <stdio.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/files/checksum.h"
#include "base/files/data_file.h"
#include "base/map.h"
#include "base/names.h"
#include "base/text.h"
#include "tests/unit/unit.h"

static void allocations_are_zeroed_aligned_and_apart(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    uint64_t seed = 1;
    uint8_t *blocks[200];
    size_t sizes[200];
    for (int i = 0; i < COUNT_OF(blocks); i++) {
        sizes[i] = (size_t)random_below(&seed, i % 10 ? 300 : 40000);
        blocks[i] = arena_alloc(a, sizes[i], 1);
        assert_int_equal((uintptr_t)blocks[i] % 16, 0);
        for (size_t k = 0; k < sizes[i]; k++) assert_int_equal(blocks[i][k], 0);
        memset(blocks[i], i + 1, sizes[i]);
    }
    for (int i = 0; i < COUNT_OF(blocks); i++)
        for (size_t k = 0; k < sizes[i]; k++) assert_int_equal(blocks[i][k], i + 1);
    assert_int_equal((uintptr_t)arena_try_bulk(a, 1) % 64, 0);
    assert_null(arena_try_bulk(a, SIZE_MAX - 8));
}

static void stamp(void *slot) {
    static int now;
    *(int *)slot = ++now;
}

static void cleanups_run_once_newest_first(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    int older = 0, in_child = 0, newer = 0;
    arena_defer(a, stamp, &older);
    arena_defer(arena_child(a), stamp, &in_child);
    arena_defer(a, stamp, &newer);
    arena_reset(a);
    arena_reset(a);
    assert_true(newer == 1 && in_child == 2 && older == 3);
}

static Status allocate_too_much(Ctx *cx, void *reached) {
    arena_alloc(&cx->arena, SIZE_MAX / 2, 4);
    *(bool *)reached = true;
    return STATUS_OK;
}

static Status guard_then_refuse(Ctx *cx, void *reached) {
    assert_int_equal(ctx_guard(cx, allocate_too_much, reached), STATUS_FAILED);
    ctx_escape(cx, REFUSE(cx, FILE_LOC("m.onnx"), "%s", cx->message));
}

static void guards_nest(void **state) {
    Ctx *cx = *state;
    bool reached = false;
    assert_int_equal(ctx_guard(cx, guard_then_refuse, &reached), STATUS_REFUSED);
    assert_false(reached);
    assert_string_equal(cx->message, "m.onnx: out of memory");
}

static void messages_name_their_place_and_are_inert(void **state) {
    Ctx *cx = *state;
    ctx_fail(cx, STATUS_REFUSED, (Loc){"m.onnx", .node = "fc\x1b[2J", .op = "Gemm"}, "bad");
    assert_string_equal(cx->message, "m.onnx: node \"fc\\x1b[2J\" (Gemm): bad");
    assert_string_equal(loc_text(&cx->arena, (Loc){"r.meshir", 12, 3}), "r.meshir:12:3");
    char *endless = memset(NEW_ARRAY(&cx->arena, char, 50001), '\t', 50000);
    ctx_fail(cx, STATUS_REFUSED, (Loc){endless, 1, 1, endless, endless}, "%s", endless);
    assert_in_range(strlen(cx->message), MESSAGE_BYTES - 8, MESSAGE_BYTES - 1);
}

static void a_map_keeps_what_it_is_given(void **state) {
    Arena *a = &((Ctx *)*state)->arena;
    Map map = {0};
    IntVec numbers = {0};
    assert_null(map_get_name(&map, ""));
    for (int i = 0; i < 5000; i++) PUSH(a, &numbers, 3 * i);
    for (int i = 0; i < numbers.n; i++) {
        int key = numbers.at[i];
        *map_slot(a, &map, &key, sizeof key) = &numbers.at[i];
    }
    for (int key = 0; key < 3 * numbers.n; key++)
        assert_ptr_equal(map_get(&map, &key, sizeof key), key % 3 ? NULL : &numbers.at[key / 3]);
    *map_slot_name(a, &map, "") = &map;
    assert_ptr_equal(*map_slot_name(a, &map, ""), &map);
    assert_int_equal(map.n, numbers.n + 1);
}

static void text_grows_by_any_amount(void **state) {
    Text text = {.arena = &((Ctx *)*state)->arena};
    assert_string_equal(text_string(&text), "");
    for (int width = 1; width <= 300; width++) {
        text_printf(&text, "%*d", width, 7);
        assert_int_equal(strlen(text.data), width * (width + 1) / 2);
        assert_int_equal(text.data[text.length - 1], '7');
    }
    assert_string_equal(bytes_text(text.arena, 1023), "1023 B");
    assert_string_equal(bytes_text(text.arena, 3 << 19), "1.5 MiB");
}

static void globs_and_hints_find_names(void **state) {
    assert_true(glob_matches("*layer.[0-2].*", "/encoder/layer.1.fc"));
    assert_false(glob_matches("*layer.[0-2].*", "/encoder/layer.11.fc"));
    assert_true(glob_matches("x[0]", "x[0]"));
    Nearest close = {.typed = "mtamul"}, far = {.typed = "Frobnicate"};
    const char *const names[] = {"Mul", "MatMul", "MatMulInteger"};
    for (int i = 0; i < COUNT_OF(names); i++)
        nearest_offer(&close, names[i]), nearest_offer(&far, names[i]);
    assert_string_equal(close.best, "MatMul");
    assert_string_equal(nearest_hint(&((Ctx *)*state)->arena, &far), "");
}

static void remove_file(void *path) { remove(path); }

static const char *file_holding(Arena *a, const char *contents) {
    char *path = arena_printf(a, "%s/meshc-test-XXXXXX", P_tmpdir);
    int fd = mkstemp(path);
    arena_defer(a, remove_file, path);
    assert_int_equal(write(fd, contents, strlen(contents)), strlen(contents));
    close(fd);
    return path;
}

static void assert_refused(const Ctx *cx, Status status, const char *cause) {
    assert_int_equal(status, STATUS_REFUSED);
    assert_non_null(strstr(cx->message, cause));
}

static void reads_stay_inside_the_file(void **state) {
    Ctx *cx = *state;
    const char *path = file_holding(&cx->arena, "0123456789");
    DataFile *f = NULL;
    char got[10], *whole = NULL;
    size_t length = 0;
    assert_ok(cx, data_file_open(&cx->arena, path, &f));
    assert_ok(cx, data_file_read(f, 7, 3, got));
    assert_memory_equal(got, "789", 3);
    assert_refused(cx, data_file_read(f, 8, 3, got), "truncated");
    assert_refused(cx, data_file_read(f, 1, INT64_MAX, got), "truncated");
    assert_refused(cx, data_file_read(data_file_refer(&cx->arena, path, 11), 0, 1, got),
                   "11 were expected");
    assert_refused(cx, data_file_open(&cx->arena, P_tmpdir, &f), "a folder");
    assert_refused(cx, read_whole_file(&cx->arena, path, 9, &whole, &length), "limit");
    assert_ok(cx, read_whole_file(&cx->arena, path, 10, &whole, &length));
    assert_string_equal(whole, "0123456789");
}

static void a_read_checks_the_chunks_that_it_touches(void **state) {
    Ctx *cx = *state;
    DataFile *f = NULL;
    char got[12];
    assert_ok(cx, data_file_open(&cx->arena, file_holding(&cx->arena, "..aaaabbXbcc"), &f));
    f->checksums =
        (uint64_t[]){XXH3_64bits("aaaa", 4), XXH3_64bits("bbbb", 4), XXH3_64bits("cc", 2)};
    f->checked_from = 2, f->chunk_bytes = 4;
    assert_ok(cx, data_file_read(f, 0, 6, got));
    assert_ok(cx, data_file_read(f, 11, 1, got));
    assert_refused(cx, data_file_read(f, 5, 2, got), "bytes 6 to 10");
    assert_refused(cx, data_file_read(f, 0, 12, got), "bytes 6 to 10");
}

/* The expected sum is the header's formula in integers of any size. */
static void a_checksum_is_the_same_however_its_bytes_are_divided(void **state) {
    (void)state;
    char bytes[100];
    for (int i = 0; i < COUNT_OF(bytes); i++) bytes[i] = (char)(i + 1);
    for (int64_t length = 1; length <= COUNT_OF(bytes); length++) {
        Checksum parts[2] = {{0}};
        for (int64_t at = 0; at < COUNT_OF(bytes); at += length) {
            const Extents run = {
                .offset = at, .bytes = min_i64(length, COUNT_OF(bytes) - at), .count = 1};
            checksum_add(&parts[at / length % 2], 3, run, bytes + at);
        }
        checksum_join(&parts[0], parts[1]);
        assert_int_equal(parts[0].low, 0x92a40c2dd14f4c75);
        assert_int_equal(parts[0].high, 0x7a1556ff1c10f391);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(allocations_are_zeroed_aligned_and_apart),
        CONTEXT_TEST(cleanups_run_once_newest_first),
        CONTEXT_TEST(guards_nest),
        CONTEXT_TEST(messages_name_their_place_and_are_inert),
        CONTEXT_TEST(a_map_keeps_what_it_is_given),
        CONTEXT_TEST(text_grows_by_any_amount),
        CONTEXT_TEST(globs_and_hints_find_names),
        CONTEXT_TEST(reads_stay_inside_the_file),
        CONTEXT_TEST(a_read_checks_the_chunks_that_it_touches),
        CONTEXT_TEST(a_checksum_is_the_same_however_its_bytes_are_divided),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
