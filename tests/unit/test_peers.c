/* What one rank is sent by another is checked before it is used. */
#include "tests/unit/unit.h"

#include "base/files/out_file.h"
#include "base/files/private_folder.h"
#include "base/text.h"
#include "driver/model/serialise.h"
#include "formats/meshir.h"
#include "launcher/comm/remote_reader.h"

static const char *write_file(Ctx *cx, const char *folder, const char *name, const char *text) {
    const char *path = arena_printf(&cx->arena, "%s/%s", folder, name);
    assert_ok(cx, write_whole_file(&cx->arena, path, text, strlen(text)));
    return path;
}

static void only_what_is_offered_can_be_asked_for(void **state) {
    Ctx *cx = *state;
    Arena *a = &cx->arena, *offer = arena_child(a);
    DataFile *file = NULL;
    const char *path = write_file(cx, make_private_folder(a, "meshc-test"), "w", "0123456789");
    assert_ok(cx, data_file_open(a, path, &file));
    World w = {.size = 2, .reader = remote_reader_new(a)};
    int64_t index = remote_reader_offer(offer, &w, file);
    char got[16] = "";
    const Extents good = {.offset = 1, .bytes = 2, .count = 3, .stride = 3};
    assert_ok(cx, remote_reader_read(cx, w.reader, index, good, 1, got));
    assert_string_equal(got, "124578");

    const int64_t indices[] = {-1, index + 1, (intptr_t)file, INT64_MIN};
    for (int i = 0; i < COUNT_OF(indices); i++)
        assert_int_equal(remote_reader_read(cx, w.reader, indices[i], good, 1, got), STATUS_FAILED);
    const Extents bad[] = {
        {.offset = -1, .bytes = 1, .count = 1},
        {.offset = 9, .bytes = 2, .count = 1},
        {.bytes = 1, .count = -1},
        {.bytes = 8, .count = 1 << 20},
        {.bytes = INT64_C(1) << 32, .count = INT64_C(1) << 32},
        {.offset = 1, .bytes = 1, .count = 5, .stride = INT64_C(1) << 62},
        {.offset = 4, .bytes = 1, .count = 2, .stride = -1},
    };
    for (int i = 0; i < COUNT_OF(bad); i++)
        assert_int_not_equal(remote_reader_read(cx, w.reader, index, bad[i], 1, got), STATUS_OK);
    arena_reset(offer);
    assert_int_equal(remote_reader_read(cx, w.reader, index, good, 1, got), STATUS_FAILED);
    assert_non_null(strstr(cx->message, "rank 1 asked for bytes"));
}

static Status count_write(void *count, Extents runs, const void *data) {
    (void)runs, (void)data;
    ++*(int *)count;
    return STATUS_OK;
}

static void writes_stay_inside_a_file_that_takes_them(void **state) {
    Ctx *cx = *state;
    Arena *a = &cx->arena;
    World w = {.size = 2, .reader = remote_reader_new(a)};
    int n_writes = 0;
    char bytes[16] = "";
    const int64_t source = remote_reader_offer(a, &w, data_file_refer(a, "w", 10));
    const int64_t sink =
        remote_reader_accept(a, &w, (Sink){.size = 10, .write = count_write, .user = &n_writes});
    const Extents good = {.offset = 2, .bytes = 2, .count = 3, .stride = 3};
    assert_ok(cx, remote_reader_write(cx, w.reader, sink, good, 1, bytes));
    assert_int_equal(remote_reader_write(cx, w.reader, source, good, 1, bytes), STATUS_FAILED);
    assert_int_equal(remote_reader_read(cx, w.reader, sink, good, 1, bytes), STATUS_FAILED);
    const Extents bad[] = {
        {.offset = -1, .bytes = 1, .count = 1},
        {.offset = 3, .bytes = 2, .count = 3, .stride = 3},
        {.bytes = 2, .count = 2, .stride = 0},
        {.offset = 1, .bytes = 1, .count = 5, .stride = INT64_C(1) << 62},
    };
    for (int i = 0; i < COUNT_OF(bad); i++)
        assert_int_equal(remote_reader_write(cx, w.reader, sink, bad[i], 1, bytes), STATUS_FAILED);
    assert_int_equal(n_writes, 1);
}

static Status read_as_rank_1(Ctx *cx, void *serialised) {
    Module *copy = NULL;
    static const World w = {.rank = 1, .size = 2};
    return module_deserialise(cx, &w, *(SerialisedModule *)serialised, &copy);
}

static void a_module_that_is_cut_or_has_a_wrong_length_is_refused(void **state) {
    Ctx *cx = *state;
    const char *folder = make_private_folder(&cx->arena, "meshc-test");
    write_file(cx, folder, "w.bin", "01234567");
    const char *text = "func @main() {\n %w = Constant() {value = f32[2] file \"w.bin\" offset 0}\n"
                       " return %w\n}\n";
    Module *m = NULL;
    assert_ok(cx, meshir_load(cx, write_file(cx, folder, "m.meshir", text), &m));
    SerialisedModule whole;
    assert_ok(cx, module_serialise(&cx->arena, &(World){.size = 1}, m, &whole));
    assert_ok(cx, ctx_guard(cx, read_as_rank_1, &whole));
    for (size_t bytes = 0; bytes < whole.bytes; bytes++) {
        SerialisedModule cut = {COPY_ARRAY(&cx->arena, char, whole.data, bytes), bytes};
        assert_int_not_equal(ctx_guard(cx, read_as_rank_1, &cut), STATUS_OK);
    }
    memset((void *)whole.data, 0xff, sizeof(size_t));
    assert_int_equal(ctx_guard(cx, read_as_rank_1, &whole), STATUS_FAILED);
}

static void a_lack_of_memory_names_its_rank_once(void **state) {
    Ctx *cx = *state;
    ctx_fail(cx, STATUS_FAILED, NO_LOC, "out of memory");
    world_name_rank(cx, &(World){.rank = 2, .size = 3});
    world_name_rank(cx, &(World){.rank = 0, .size = 3});
    assert_string_equal(cx->message, "rank 2 is out of memory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(only_what_is_offered_can_be_asked_for),
        CONTEXT_TEST(writes_stay_inside_a_file_that_takes_them),
        CONTEXT_TEST(a_module_that_is_cut_or_has_a_wrong_length_is_refused),
        CONTEXT_TEST(a_lack_of_memory_names_its_rank_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
