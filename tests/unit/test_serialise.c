/* Lowered programs reach the ranks whole: their text, with origins, is the same afterwards. So a
 * field that plans keep cannot be forgotten in the binary form. */
#include <glob.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/unit/unit.h"

#include "driver/model/model.h"
#include "driver/model/serialise.h"
#include "ir/text.h"

static const char *print(const Module *m) {
    Text text = {.arena = m->arena};
    ir_print(m, &(PrintOptions){.origins = true}, &text);
    return text.data;
}

/* Returns the lowered program's text. */
static const char *assert_survives(Ctx *cx, const char *path, LowerOptions options) {
    Model model;
    Compiled compiled;
    options.guess_dims = true;
    assert_ok(cx, model_open(cx, path, NULL, &options, &model));
    assert_ok(cx, model_lower(cx, &model, &(NamedTensors){0}, NULL, &compiled));
    const char *text = print(compiled.lowered);
    /* A lone rank borrows the tensors in memory, and one of several copies them. */
    for (int size = 1; size <= 2; size++) {
        const World world = {.size = size};
        SerialisedModule serialised;
        Module *copy = NULL;
        assert_ok(cx, module_serialise(&cx->arena, &world, compiled.lowered, &serialised));
        assert_ok(cx, module_deserialise(cx, &world, serialised, &copy));
        assert_string_equal(print(copy), text);
    }
    return text;
}

static void the_examples_survive(void **state) {
    glob_t found;
    assert_int_equal(glob("../examples/*.meshir", 0, NULL, &found), 0);
    assert_int_equal(glob("../examples/*/*.meshir", GLOB_APPEND, NULL, &found), 0);
    Text all = {.arena = &((Ctx *)*state)->arena};
    for (size_t i = 0; i < found.gl_pathc; i++)
        text_put(&all, assert_survives(*state, found.gl_pathv[i], (LowerOptions){0}));
    globfree(&found);
    const char *const kinds[] = {"per_device", "while", "mpi.isend"};
    for (int i = 0; i < COUNT_OF(kinds); i++) assert_non_null(strstr(text_string(&all), kinds[i]));
}

static const char network[] = "func @main(%x: f32[4,8,12,12]) {\n"
                              " %w = Constant() {value = f32[8,8,3,3] file \"w.bin\" offset 64}\n"
                              " %v = Constant() {value = f32[8,8,3,3] file \"w.bin\" offset 4096}\n"
                              " %zero = Constant() {value = f32[] [0]}\n"
                              " %one = Constant() {value = f32[] [1]}\n"
                              " %end = Constant() {value = f32[] [144]}\n"
                              " %ramp = Range(%zero, %end, %one)\n"
                              " %square = Constant() {value = i64[2] [12, 12]}\n"
                              " %bias = Reshape(%ramp, %square)\n"
                              " %a = Conv(%x, %w) {pads = [1, 1, 1, 1]}\n"
                              " %b = LeakyRelu(%a) {alpha = 0.25}\n"
                              " %c = Conv(%b, %v) {pads = [1, 1, 1, 1]}\n"
                              " %y = Add(%c, %bias)\n"
                              " return %y\n}";

static void remove_path(void *path) { remove(path); }

static const char *write_file(Arena *a, const char *folder, const char *name, const void *data,
                              size_t bytes) {
    char *path = arena_printf(a, "%s/%s", folder, name);
    arena_defer(a, remove_path, path);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
    return path;
}

static void a_network_survives_under_every_split(void **state) {
    Ctx *cx = *state;
    Arena *a = &cx->arena;
    char *folder = mkdtemp(arena_strdup(a, "/tmp/meshc-test-XXXXXX"));
    assert_non_null(folder);
    arena_defer(a, remove_path, folder);
    write_file(a, folder, "w.bin", NEW_ARRAY(a, char, 8192), 8192);
    const char *path = write_file(a, folder, "m.meshir", network, strlen(network));
    const char *const splits[] = {"data=2", "tensor=2", "spatial=2", "pipeline=2"};
    for (int i = 0; i < COUNT_OF(splits); i++) {
        LowerOptions options = {.threads = 2};
        assert_ok(cx, strategy_parse(cx, splits[i], &options.split));
        assert_non_null(strstr(assert_survives(cx, path, options), "offset 4096"));
        if (options.split.pipeline > 1) continue;
        options.shares = (IntVec){.at = (int[]){3, 1}, .n = 2};
        assert_non_null(strstr(assert_survives(cx, path, options), "shares [3, 1]"));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(the_examples_survive),
        CONTEXT_TEST(a_network_survives_under_every_split),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
