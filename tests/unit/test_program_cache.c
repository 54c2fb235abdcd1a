/* A session over many shapes, on one rank: what it keeps, what it drops, and its queue. */
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/unit/unit.h"

#include "driver/session/program_cache.h"
#include "driver/session/session.h"

enum { SIDE = 96, WEIGHT_BYTES = SIDE * SIDE * 4 };

static const World lone = {.size = 1};
static const ExecutorOptions one_thread = {.threads = 1};

/* With the weight w[i][j] = i - j, and n rows of indices k: y[r][j] = sum over i of w[k[r]][i]
 * w[i][j], and z = 2 w[:n] + n. The second is all constants, which differ from shape to shape. */
static const char program[] = "func @main(%k: i64[n]) {\n"
                              " %w = Constant() {value = f32[96,96] file \"w.bin\" offset 0}\n"
                              " %rows = Gather(%w, %k)\n"
                              " %y = MatMul(%rows, %w)\n"
                              " %n = Shape(%k)\n"
                              " %zero = Constant() {value = i64[1] [0]}\n"
                              " %top = Slice(%w, %zero, %n)\n"
                              " %twice = Add(%top, %top)\n"
                              " %count = Cast(%n) {to = 1}\n"
                              " %z = Add(%twice, %count)\n"
                              " return %y, %z\n}";

typedef struct {
    Ctx *cx;
    Model model;
    int64_t loaded_bytes;
    int n_loads;
} Fixture;

static void count_loads(void *fixture, const Progress *p) {
    Fixture *f = fixture;
    if (!same_text(p->work, "Loading weights") || p->done < p->total) return;
    f->loaded_bytes += p->total;
    f->n_loads++;
}

static void write_file(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

static void remove_path(void *path) { remove(path); }

static Status open_model(Ctx *cx, void *fixture) {
    Fixture *f = fixture;
    Arena *a = &cx->arena;
    char *folder = mkdtemp(arena_strdup(a, "/tmp/meshc-test-XXXXXX"));
    char *text = arena_printf(a, "%s/m.meshir", folder), *bin = arena_printf(a, "%s/w.bin", folder);
    arena_defer(a, remove_path, folder);
    arena_defer(a, remove_path, text);
    arena_defer(a, remove_path, bin);
    float *w = NEW_ARRAY(a, float, WEIGHT_BYTES / 4);
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++) w[i * SIDE + j] = (float)(i - j);
    write_file(bin, w, WEIGHT_BYTES);
    write_file(text, program, strlen(program));
    return model_open(cx, text, NULL, &(LowerOptions){0}, &f->model);
}

static Fixture *fixture_new(Ctx *cx) {
    Fixture *f = NEW(&cx->arena, Fixture);
    f->cx = cx;
    assert_ok(cx, ctx_guard(cx, open_model, f));
    cx->on_progress = count_loads;
    cx->user = f;
    return f;
}

/* The indices are `first` and the two after it, in turn. */
static NamedTensors indices(Ctx *cx, int64_t n, int64_t first) {
    int64_t *k = NEW_ARRAY(&cx->arena, int64_t, n);
    for (int64_t r = 0; r < n; r++) k[r] = first + r % 3;
    NamedTensors inputs = {0};
    PUSH(&cx->arena, &inputs, (NamedTensor){"k", {{DTYPE_I64, 1, {n}}, k}});
    return inputs;
}

static void assert_right(const NamedTensors *inputs, const NamedTensors *outputs) {
    const Tensor *k = &inputs->at[0].tensor, *y = &outputs->at[0].tensor;
    int64_t n = k->type.dims[0];
    assert_int_equal(y->type.dims[0], n);
    for (int64_t r = 0; r < n; r++)
        for (int64_t j = 0; j < SIDE; j++) {
            int64_t sum = 0;
            for (int64_t i = 0; i < SIDE; i++) sum += (tensor_int(k, r) - i) * (i - j);
            assert_true(tensor_double(y, r * SIDE + j) == (double)sum);
            assert_true(tensor_double(&outputs->at[1].tensor, r * SIDE + j) ==
                        (double)(2 * (r - j) + n));
        }
}

/* Returns whether it had to load anything. */
static bool run_rows(Fixture *f, Session *s, int64_t n) {
    NamedTensors inputs = indices(f->cx, n, n % 7);
    int before = f->n_loads;
    NamedTensors outputs;
    assert_ok(f->cx, session_run(s, &inputs, &outputs));
    assert_right(&inputs, &outputs);
    return f->n_loads > before;
}

static void new_shapes_read_no_weight_again(void **state) {
    Fixture *f = fixture_new(*state);
    Session *s = session_new(&f->cx->arena, &lone, &f->model, &one_thread);
    run_rows(f, s, 1);
    assert_true(f->loaded_bytes >= WEIGHT_BYTES);
    f->loaded_bytes = 0;
    uint64_t seed = 1;
    for (int i = 0; i < 200; i++) run_rows(f, s, 1 + random_below(&seed, SIDE));
    assert_in_range(f->loaded_bytes, 1, WEIGHT_BYTES / 8);
}

/* Sums a row of a constant that has `width` of them, each of which counts from 1 to n. */
static Session *open_sum(Fixture *f, int64_t width, int64_t memory_limit) {
    Arena *a = &f->cx->arena;
    char *path = arena_printf(a, "%s.sum.meshir", f->model.source->path);
    const char *text = arena_printf(a,
                                    "func @main(%%k: i64[n]) {\n"
                                    " %%width = Constant() {value = i64[1] [%" PRId64 "]}\n"
                                    " %%n = Shape(%%k)\n"
                                    " %%shape = Concat(%%width, %%n) {axis = 0}\n"
                                    " %%ones = ConstantOfShape(%%shape) {value = i64[1] [1]}\n"
                                    " %%axis = Constant() {value = i64[] [1]}\n"
                                    " %%counts = CumSum(%%ones, %%axis)\n"
                                    " %%row = ReduceMin(%%k)\n"
                                    " %%picked = Gather(%%counts, %%row)\n"
                                    " %%y = ReduceSum(%%picked)\n"
                                    " return %%y\n}",
                                    width);
    arena_defer(a, remove_path, path);
    write_file(path, text, strlen(text));
    LowerOptions *options = COPY_ARRAY(a, LowerOptions, &(LowerOptions){0}, 1);
    options->memory_limit = memory_limit;
    Model m;
    assert_ok(f->cx, model_open(f->cx, path, NULL, options, &m));
    return session_new(a, &lone, &m, &one_thread);
}

/* Returns whether it had to lower the program. */
static bool run_sum(Fixture *f, Session *s, int64_t n) {
    const NamedTensors inputs = indices(f->cx, n, 0);
    const double before = session_loading_ms(s);
    NamedTensors outputs;
    assert_ok(f->cx, session_run(s, &inputs, &outputs));
    assert_int_equal(tensor_int(&outputs.at[0].tensor, 0), n * (n + 1) / 2);
    return session_loading_ms(s) > before;
}

static void the_lowering_unused_for_longest_is_dropped(void **state) {
    Fixture *f = fixture_new(*state);
    Session *s = open_sum(f, 1, 0);
    for (int n = 1; n <= MAX_CACHED_PROGRAMS; n++) assert_true(run_sum(f, s, n));
    assert_false(run_sum(f, s, 1));
    assert_true(run_sum(f, s, MAX_CACHED_PROGRAMS + 1));
    assert_false(run_sum(f, s, 1));
    assert_false(run_sum(f, s, 3));
    assert_true(run_sum(f, s, 2));
}

/* Each program has a constant of about 4 MiB. */
static void programs_are_kept_up_to_so_many_bytes(void **state) {
    enum { FIRST = 100, WIDTH = 4096, COUNT = 80 };
    Fixture *f = fixture_new(*state);
    Session *s = open_sum(f, WIDTH, 0);
    for (int n = FIRST; n < FIRST + COUNT; n++) assert_true(run_sum(f, s, n));
    const int64_t held = executor_held_bytes(session_executor(s));
    assert_in_range(held, MAX_CACHED_BYTES / 4 * 3, MAX_CACHED_BYTES);
    assert_false(run_sum(f, s, FIRST + COUNT - 40));
    assert_true(run_sum(f, s, FIRST));
}

/* The constants and working memory of all these programs would fit, but not their steps. */
static void the_memory_limit_counts_the_steps_of_many_programs(void **state) {
    enum { COUNT = 1000 };
    Fixture *f = fixture_new(*state);
    Session *s = open_sum(f, 1, 6 << 20);
    for (int n = 1; n <= COUNT; n++) run_sum(f, s, n);
    assert_false(run_sum(f, s, COUNT - 20));
    assert_true(run_sum(f, s, 1));
}

static void the_memory_limit_drops_lowerings_but_not_weights(void **state) {
    Fixture *f = fixture_new(*state);
    Session *s = session_new(&f->cx->arena, &lone, &f->model, &one_thread);
    run_rows(f, s, SIDE);
    LowerOptions tight = {.memory_limit = executor_program(session_executor(s))->peak_bytes + 1000};
    f->model.options = &tight;
    s = session_new(&f->cx->arena, &lone, &f->model, &one_thread);
    run_rows(f, s, SIDE);
    f->loaded_bytes = 0;
    assert_true(run_rows(f, s, SIDE - 1));
    assert_true(run_rows(f, s, SIDE));
    assert_true(f->loaded_bytes < WEIGHT_BYTES / 8);
}

typedef struct {
    Session *session;
    int n_offered, n_done, n_polls, stop_after;
} Script;

/* Every third request has an index out of range, and every fifth a wrong type. */
static Status expected_status(int request) {
    return request % 5 == 4 ? STATUS_REFUSED : request % 3 == 2 ? STATUS_FAILED : STATUS_OK;
}

static void submit_next(Ctx *cx, Script *s) {
    Status fate = expected_status(s->n_offered);
    NamedTensors *inputs = NEW(&cx->arena, NamedTensors);
    *inputs = indices(cx, 1 + s->n_offered++ % 4, fate == STATUS_FAILED ? SIDE : 5);
    if (fate == STATUS_REFUSED) inputs->at[0].tensor.type.dtype = DTYPE_F64;
    session_submit(s->session, (Request){.inputs = *inputs, .tag = inputs, .runs = 1});
}

static Status play(Ctx *cx, void *script) {
    Script *s = script;
    while (s->n_done < 20) {
        bool has_room = session_has_room(s->session);
        assert_int_equal(has_room, session_is_idle(s->session));
        if (has_room && s->n_polls++ % 2) submit_next(cx, s);
        const Reply *reply;
        assert_ok(cx, session_poll(s->session, &reply));
        if (!reply) continue;
        Status status = reply->status;
        assert_int_equal(status, expected_status(s->n_done));
        if (status == STATUS_OK) assert_right(reply->tag, &reply->outputs);
        if (status == STATUS_FAILED) assert_non_null(strstr(cx->message, "m.meshir:3"));
        if (status == STATUS_REFUSED) assert_non_null(strstr(cx->message, "must be i64[n]"));
        if (++s->n_done == s->stop_after)
            return FAIL(cx, STATUS_FAILED, NO_LOC, "the disk is full");
    }
    return STATUS_OK;
}

static void the_queue_outlives_bad_requests_and_a_failed_leader(void **state) {
    Fixture *f = fixture_new(*state);
    Session *s = session_new(&f->cx->arena, &lone, &f->model, &one_thread);
    Script script = {s};
    Leader leader = {play, .user = &script, .overlaps = true};
    assert_ok(f->cx, session_lead(s, &leader));
    assert_int_equal(script.n_done, 20);

    script = (Script){s, .stop_after = 7};
    assert_int_equal(session_lead(s, &leader), STATUS_FAILED);
    assert_string_equal(f->cx->message, "the disk is full");
    assert_int_equal(script.n_offered, 7);
    run_rows(f, s, 9);
}

static void a_request_has_a_reply_for_each_run_until_one_fails(void **state) {
    Fixture *f = fixture_new(*state);
    Session *s = session_new(&f->cx->arena, &lone, &f->model, &one_thread);
    NamedTensors inputs = indices(f->cx, 1, 0);
    int64_t *index = inputs.at[0].tensor.data;
    const Reply *reply;
    for (int runs = 3; runs <= 9; runs += 6) {
        session_submit(s, (Request){.inputs = inputs, .tag = f, .runs = runs});
        for (*index = SIDE - 3; *index < SIDE; ++*index) {
            assert_false(session_is_idle(s));
            assert_ok(f->cx, session_wait(s, &reply));
            assert_ptr_equal(reply->tag, f);
            assert_right(&inputs, &reply->outputs);
        }
        if (runs > 3) assert_int_equal(session_wait(s, &reply), STATUS_FAILED);
        assert_true(session_is_idle(s));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(new_shapes_read_no_weight_again),
        CONTEXT_TEST(the_lowering_unused_for_longest_is_dropped),
        CONTEXT_TEST(programs_are_kept_up_to_so_many_bytes),
        CONTEXT_TEST(the_memory_limit_counts_the_steps_of_many_programs),
        CONTEXT_TEST(the_memory_limit_drops_lowerings_but_not_weights),
        CONTEXT_TEST(the_queue_outlives_bad_requests_and_a_failed_leader),
        CONTEXT_TEST(a_request_has_a_reply_for_each_run_until_one_fails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
