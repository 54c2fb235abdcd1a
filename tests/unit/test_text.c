/* The text and binary forms: what is written reads back as the same module. Messages are tested in
 * lit/. */
#include <math.h>
#include <time.h>

#include "ir/binary.h"
#include "ir/text.h"
#include "tests/unit/unit.h"

#define HOLDS(count)                                                                               \
    .max_in = VARIADIC, .max_out = VARIADIC, .resultless = true, .n_regions = (count)

static const OpDef *const defs[] = {
    &(OpDef){"Any", .max_in = 9, .max_out = 9, .resultless = true,
             .attrs = "i:i f:f s:s I:I F:F S:S t:t l:l"},
    &(OpDef){"Branches", HOLDS(2), .attrs = "i:i"},
    &(OpDef){"call", HOLDS(0), .attrs = "callee:s! i:i", .syntax = SYNTAX_CALL},
    &(OpDef){"cluster", HOLDS(1), .syntax = SYNTAX_CLUSTER},
    &(OpDef){"fork", HOLDS(1), .syntax = SYNTAX_BLOCK},
    &(OpDef){"if", HOLDS(2), .attrs = "i:i", .syntax = SYNTAX_IF},
    &(OpDef){"mpi.isend", HOLDS(0), .attrs = "s:s l:l", .flags = OP_LOWERED},
    &(OpDef){"while", HOLDS(1), .syntax = SYNTAX_WHILE},
};
static const OpList ops = {defs, COUNT_OF(defs)};

static Status refer(void *cx, Loc loc, const char *path, Tensor *tensor) {
    (void)loc;
    tensor->file = data_file_refer(&((Ctx *)cx)->arena, path, 0);
    return STATUS_OK;
}

static Status try_read(Ctx *cx, const char *text, size_t length, Module **m) {
    return ir_read(cx, &ops, "t.meshir", text, length, &(TensorOpener){refer, cx}, m);
}

static Module *parse(Ctx *cx, const char *text) {
    Module *m = NULL;
    assert_ok(cx, try_read(cx, text, strlen(text), &m));
    return m;
}

static const char *print(const Module *m, bool origins) {
    Text text = {.arena = m->arena};
    ir_print(m, &(PrintOptions){origins}, &text);
    return text.data;
}

static const char source_form[] =
    "opset 17\n"
    "mesh @a [x=2, \"_\"=2] devices [3, 1, 2, 0]\n"
    "mesh @\"one device\" [] devices [4]\n"
    "assignment [4, 3, 2, 1, 0]\n"
    "\n"
    "func @main(%\"in/put\": f32[batch,\"a + 1\",?] <@a: x, _, _>, %c: bool[] = bool[] [true]) {\n"
    "  %y, %y#2 = cluster @a {\n"
    "    %#1, %0.b = Any(%late, _, %c) : f32[24,2] <x(1,12)*\"_\"(2,3), _>, ? fork 3\n"
    "    %late = Any() {i = -9223372036854775808, f = 1e-05, s = \"\\\"é\\x0a\\xff\"} : <x, ...>\n"
    "    Any() {I = [], F = [1.0, -inf, nan], S = [\"\"], l = <@a: _, x; sum \"_\">} opset 9\n"
    "    %w = Any() {t = f32[4,4] file \"w.bin\" offset 128} : i8[*] <> on @\"one device\"\n"
    "    yield %#1, %0.b\n"
    "  } : ?[2] <@\"one device\": _>, f16[] <; sum x>\n"
    "  %n = while (%c) (%v: f32[2] = %y) {\n"
    "    %r = if (%c) {\n"
    "      yield %v\n"
    "    } else {\n"
    "      %k = call @f(%v) {i = 1}\n"
    "      yield %k\n"
    "    } {i = 2}\n"
    "    yield %c, %r\n"
    "  }\n"
    "  if (%c) {\n"
    "    Any() {t = u64[2] [18446744073709551615, 0]}\n"
    "  }\n"
    "  fork {\n"
    "    Branches() {i = 1} (%p: i64[], %q) {\n"
    "      yield %q, %n\n"
    "    } () {\n"
    "      Any() {t = f16[9,9] [-0.0]}\n"
    "    }\n"
    "  }\n"
    "  return %n, %y#2 as \"out put\"\n"
    "}\n"
    "\n"
    "func @f(%v) {\n"
    "  return %v\n"
    "}\n";

static const char late_form[] =
    "opset 23\n"
    "form device\n"
    "mesh @a [x=2] devices [0, 1] from (\"m.textproto\", 3, 1, _, _)\n"
    "\n"
    "func @main(%x: f32[4] <@a: x>) {\n"
    "  cluster @a (%id: i64[] <> = %x) {\n"
    "    mpi.isend(%x, %id) {s = \"k\", l = <@a:>} order 17 from 1 (\"m\", 0, 0, \"n\", _, \"a\")\n"
    "    while (%x, %id) {\n"
    "      yield %id, %x\n"
    "    } from 1\n"
    "  } from 2 (_, 7, 2, _, \"cluster\")\n"
    "} from (\"m\", 0, 0, _, _)\n";

static void every_spelling_survives(void **state) {
    assert_string_equal(print(parse(*state, source_form), false), source_form);
    assert_string_equal(print(parse(*state, late_form), true), late_form);
}

static int place_of_file(void *unused, const Tensor *t) {
    (void)unused;
    return t->file ? 7 : -1;
}

static bool open_place(void *cx, int place, Tensor *t) {
    t->file = data_file_refer(&((Ctx *)cx)->arena, "w.bin", 0);
    return place == 7;
}

static Text binary_of(const Module *m) {
    Text bytes = {.arena = m->arena};
    ir_write_binary(m, place_of_file, NULL, &bytes);
    return bytes;
}

static Module *read_binary(Ctx *cx, const char *bytes, size_t length) {
    return ir_read_binary(cx, &ops, bytes, length, open_place, cx);
}

static void the_binary_form_keeps_all_that_the_text_has(void **state) {
    const char *const texts[] = {
        source_form, late_form,
        "context_length 9\nend_tokens [2, 300]\nmesh @a [x=3 shares [2, 1, 1]] devices [2, 0, 1]\n"
        "func @main(%x: f32[9] <@a: x>) { Any(%x) }"};
    for (int i = 0; i < COUNT_OF(texts); i++) {
        Module *m = parse(*state, texts[i]);
        if (i == 2) {
            RangeVec lists[] = {{(Range[]){{0, 2}, {7, 9}}, 2}, {0}, {(Range[]){{1, 8}}, 1}};
            Value *x = module_main(m)->body.args.at[0];
            Layout *halo = COPY_ARRAY(m->arena, Layout, x->layout, 1);
            halo->splits[0] = split_listed(0, part_ranges_new(m->arena, lists, 3));
            halo->star = true;
            x->layout = halo;
        }
        const Text bytes = binary_of(m);
        const Module *copy = read_binary(*state, bytes.data, bytes.length);
        assert_non_null(copy);
        assert_string_equal(print(copy, true), print(m, true));
    }
}

/* The sanitizers' build shows that nothing is read or written out of bounds. */
static void a_damaged_binary_form_is_read_safely(void **state) {
    Ctx *cx = *state;
    const Text whole = binary_of(parse(cx, source_form));
    for (size_t length = 0; length < whole.length; length++)
        assert_null(read_binary(cx, COPY_ARRAY(&cx->arena, char, whole.data, length), length));
    uint64_t seed = 3;
    int n_refused = 0;
    for (int round = 0; whole.length && round < 2000; round++) {
        char *bytes = COPY_ARRAY(&cx->arena, char, whole.data, whole.length);
        bytes[random_below(&seed, (int64_t)whole.length)] = (char)random_below(&seed, 256);
        n_refused += !read_binary(cx, bytes, whole.length);
    }
    assert_true(n_refused > 500);
}

static void the_text_means_what_it_says(void **state) {
    const Module *m = parse(*state, source_form);
    const Func *f = module_main(m);
    assert_string_equal(f->body.args.at[0]->name, "in/put");
    assert_string_equal(m->symbols.at[symbol_of_dim(f->body.args.at[0]->type.dims[1])], "a + 1");
    assert_string_equal(m->defaults.at[0].name, "c");
    assert_string_equal(f->result_names.at[1], "out put");
    const Node *cluster = f->body.first, *n = cluster->regions[0]->first;
    assert_ptr_equal(cluster->mesh, module_find_mesh(m, "a"));
    assert_string_equal(cluster->out[1]->name, "y");
    assert_true(n->in[0] == n->next->out[0] && !n->in[1] && !n->out[0]->name && n->fork == 3);
    assert_true(node_loc(n).line == 8 && node_loc(n).column == 5);
    const Split *s = &n->out[0]->layout->splits[1];
    assert_true(s->kind == SPLIT_AXIS && s->axis == 0 && s->outer == 2 && s->inner == 3);
    assert_string_equal(node_string(n->next, "s", ""), "\"\xc3\xa9\n\xff");
}

static void the_innermost_definition_wins(void **state) {
    const Module *m = parse(*state, "func @main(%x) { %y = fork { %z = Any(%x)\n"
                                    "%x = Any() {f = 2, F = [1], i = true, t = i8[2,2] [[1, 2], "
                                    "[3, 4]]} yield %z } Any(%x) }");
    const Region *body = &module_main(m)->body;
    const Node *inner = body->first->regions[0]->last;
    assert_ptr_equal(inner->prev->in[0], inner->out[0]);
    assert_ptr_equal(body->last->in[0], body->args.at[0]);
    assert_true(node_float(inner, "f", 0) == 2 && node_attr(inner, "F")->floats[0] == 1);
    assert_true(node_int(inner, "i", 0) == 1 && tensor_int(node_attr(inner, "t")->tensor, 2) == 3);
}

static void any_bits_of_any_type_survive(void **state) {
    Ctx *cx = *state;
    uint64_t seed = 1;
    for (DType dtype = 1; dtype < DTYPE_END; dtype++) {
        if (!dtype_is_valid(dtype)) continue;
        Tensor t;
        assert_ok(cx, tensor_allocate(&cx->arena, NO_LOC, &(Type){dtype, 1, {4000}}, &t));
        for (int i = 0; i < type_bytes(&t.type); i++)
            ((uint8_t *)t.data)[i] = (uint8_t)random_below(&seed, dtype == DTYPE_BOOL ? 2 : 256);
        const double edges[] = {-0.0, INFINITY, -INFINITY, NAN, 1e9, 0x1p-1074, 0x1p-149, 65504};
        for (int i = 0; i < COUNT_OF(edges); i++) element_set_double(dtype, t.data, i, edges[i]);
        Module *m = parse(cx, "func @main() { Any() }");
        node_set_attr(m->arena, module_main(m)->body.first, TENSOR_ATTR("t", &t));
        const Node *again = module_main(parse(cx, print(m, false)))->body.first;
        assert_memory_equal(node_attr(again, "t")->tensor->data, t.data,
                            (size_t)type_bytes(&t.type));
    }
}

/* A damaged text is refused with its place, or else is a module that prints and reads back. */
static void damage_is_refused_or_harmless(void **state) {
    Ctx *cx = *state;
    uint64_t seed = 2;
    int n_accepted = 0;
    for (int round = 0; round < 10000; round++, ctx_destroy(cx)) {
        const char *whole = round % 3 ? source_form : late_form;
        int64_t length = (int64_t)strlen(whole);
        char *text = COPY_ARRAY(&cx->arena, char, whole, length);
        int64_t at = random_below(&seed, length), from = random_below(&seed, length);
        if (round % 8)
            memmove(text + at, text + from,
                    (size_t)min_i64(1 + random_below(&seed, 3), length - max_i64(at, from)));
        else
            text = COPY_ARRAY(&cx->arena, char, whole, length = at);
        Module *m = NULL;
        Status status = try_read(cx, text, (size_t)length, &m);
        if (status == STATUS_OK) {
            assert_string_equal(print(parse(cx, print(m, true)), true), print(m, true));
            n_accepted++;
        } else {
            assert_int_equal(status, STATUS_REFUSED);
            if (whole == source_form) assert_memory_equal(cx->message, "t.meshir:", 9);
        }
    }
    assert_true(n_accepted > 100);
}

static Status read_and_print(Ctx *cx, void *unused) {
    (void)unused;
    Module *m = NULL;
    TRY(try_read(cx, source_form, strlen(source_form), &m));
    print(m, true);
    return STATUS_OK;
}

static void any_allocation_may_fail(void **state) {
    Ctx *cx = *state;
    for (int allowed = 0;; allowed++, ctx_destroy(cx)) {
        cx->allocations_left = allowed;
        if (ctx_guard(cx, read_and_print, NULL) == STATUS_OK) break;
        assert_string_equal(cx->message, "out of memory");
    }
}

static double seconds_for(Ctx *cx, int n_ops) {
    Text text = {.arena = &cx->arena};
    text_put(&text, "mesh @a [x=2] devices [0, 1]\nfunc @main(%v0) {\n");
    for (int i = 0; i < n_ops; i++)
        text_printf(&text, "%%v%d = Any(%%v%d, %%v0) {i = 1} : f32[8,8] <x, _> on @a order %d\n",
                    i + 1, i, i);
    text_put(&text, "}");
    clock_t start = clock();
    const Module *m = parse(cx, text.data);
    clock_t read = clock();
    print(m, true);
    print_message("%d ops: read in %.0f ms, printed in %.0f ms\n", n_ops,
                  (double)(read - start) * 1e3 / CLOCKS_PER_SEC,
                  (double)(clock() - read) * 1e3 / CLOCKS_PER_SEC);
    return (double)(clock() - start) / CLOCKS_PER_SEC;
}

static void time_is_linear(void **state) {
    double few = seconds_for(*state, 10000);
    assert_true(seconds_for(*state, 100000) < 40 * few);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(every_spelling_survives),
        CONTEXT_TEST(the_binary_form_keeps_all_that_the_text_has),
        CONTEXT_TEST(a_damaged_binary_form_is_read_safely),
        CONTEXT_TEST(the_text_means_what_it_says),
        CONTEXT_TEST(the_innermost_definition_wins),
        CONTEXT_TEST(any_bits_of_any_type_survive),
        CONTEXT_TEST(damage_is_refused_or_harmless),
        CONTEXT_TEST(any_allocation_may_fail),
        CONTEXT_TEST(time_is_linear),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
