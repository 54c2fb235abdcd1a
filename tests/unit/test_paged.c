/* Step programs on one rank, against attention as its formula has it. */
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/unit/unit.h"

#include "driver/session/session.h"
#include "ir/text.h"
#include "lowering/state/paged.h"
#include "mesh/half.h"
#include "ops/registry.h"

enum { N_SEQUENCES = 5, LONGEST = 150, VOCABULARY = 64, MOST_TOKENS = 70, MOST_COLUMNS = 1024 };
enum { PAGES_EACH = (LONGEST + PAGE_TOKENS - 1) / PAGE_TOKENS, POISON = VOCABULARY - 1 };

typedef struct {
    int heads, kv_heads, depth, width, window, threads;
    float softcap;
    DType cache;
} Shape;

/* A decoder whose queries, keys and values are rows of tables, and whose "logits" are what its
 * attention gives, plus the token's position. The token POISON is all NaN. */
typedef struct {
    Ctx *cx;
    Shape shape;
    float *tables[3];
    Session *session;
} Decoder;

static int draw(int bound) {
    static uint64_t seed = 1;
    return (int)random_below(&seed, bound);
}

static Decoder open_decoder(Ctx *cx, Shape s, int64_t memory_limit) {
    static const World lone = {.size = 1};
    Arena *a = &cx->arena;
    const char *text = arena_printf(
        a,
        "func @main(%%ids: i64[batch,seq], %%tq: f32[64,%d,%d], %%tk: f32[64,%d,%d],\n"
        "           %%tv: f32[64,%d,%d]) {\n"
        " %%q = Gather(%%tq, %%ids)\n %%k = Gather(%%tk, %%ids)\n %%v = Gather(%%tv, %%ids)\n"
        " %%y = causal_attention(%%q, %%k, %%v) {window = %d, softcap = %f, cache = %d}\n"
        " %%flat = Constant() {value = i64[3] [0, 0, -1]}\n %%rows = Reshape(%%y, %%flat)\n"
        " %%at = positions(%%ids)\n %%real = Cast(%%at) {to = 1}\n"
        " %%last = Constant() {value = i64[1] [2]}\n %%column = Unsqueeze(%%real, %%last)\n"
        " %%logits = Add(%%rows, %%column)\n return %%logits\n}",
        s.heads, s.depth, s.kv_heads, s.depth, s.kv_heads, s.width, s.window, s.softcap, s.cache);
    Module *source = NULL;
    assert_ok(cx, ir_read(cx, all_ops(), "test.meshir", text, strlen(text), NULL, &source));
    Decoder d = {.cx = cx, .shape = s};
    for (int i = 0; i < 3; i++) {
        const Value *table = module_main(source)->body.args.at[1 + i];
        int64_t n = type_elements(&table->type);
        d.tables[i] = NEW_ARRAY(a, float, n);
        for (int64_t k = 0; k < n; k++)
            d.tables[i][k] = k / (n / VOCABULARY) == POISON ? NAN : (float)draw(1 << 16) / 8192 - 4;
        PUSH(a, &source->defaults, (NamedTensor){table->name, {table->type, d.tables[i]}});
    }
    LowerOptions *options = NEW(a, LowerOptions);
    options->memory_limit = memory_limit;
    Model model = {.options = options};
    assert_ok(cx, make_step_program(a, source, &model.source));
    d.session = session_new(a, &lone, &model, &(ExecutorOptions){.threads = s.threads});
    return d;
}

typedef struct {
    int n_tokens, n_rows;
    int64_t ids[MOST_TOKENS], rows[MOST_TOKENS];
    TokenPlace places[MOST_TOKENS];
} Batch;

static Status run_step(const Decoder *d, Batch *b, const float **logits) {
    NamedTensor inputs[] = {{"input_ids", {{DTYPE_I64, 2, {1, b->n_tokens}}, b->ids}},
                            {"places", {{DTYPE_I32, 2, {b->n_tokens, PLACE_FIELDS}}, b->places}},
                            {"rows", {{DTYPE_I64, 1, {b->n_rows}}, b->rows}}};
    NamedTensors outputs;
    TRY(session_run(d->session, &(NamedTensors){inputs, COUNT_OF(inputs)}, &outputs));
    *logits = outputs.at[0].tensor.data;
    return STATUS_OK;
}

static double stored(const Decoder *d, float x) {
    if (d->shape.cache == DTYPE_F32) return x;
    return d->shape.cache == DTYPE_F16 ? f16_to_f32(f32_to_f16(x)) : bf16_to_f32(f32_to_bf16(x));
}

static void check_token(const Decoder *d, const int64_t *ids, int position, uint32_t hidden,
                        const float *got) {
    const Shape s = d->shape;
    for (int64_t head = 0; head < s.heads; head++) {
        const int64_t shared = head / (s.heads / s.kv_heads);
        const float *q = d->tables[0] + (ids[position] * s.heads + head) * s.depth;
        double sums[MOST_COLUMNS] = {0}, total = 0;
        for (int j = s.window ? (int)max_i64(position + 1 - s.window, 0) : 0; j <= position; j++) {
            if (j < PAGE_TOKENS && hidden >> j & 1) continue;
            const float *k = d->tables[1] + (ids[j] * s.kv_heads + shared) * s.depth;
            const float *v = d->tables[2] + (ids[j] * s.kv_heads + shared) * s.width;
            double score = 0;
            for (int i = 0; i < s.depth; i++) score += q[i] * stored(d, k[i]) / sqrt(s.depth);
            double weight = exp(s.softcap > 0 ? s.softcap * tanh(score / s.softcap) : score);
            total += weight;
            for (int i = 0; i < s.width; i++) sums[i] += weight * stored(d, v[i]);
        }
        for (int i = 0; i < s.width; i++)
            assert_true(fabs(got[head * s.width + i] - position - sums[i] / total) < 1e-4);
    }
}

typedef struct {
    int64_t ids[LONGEST];
    int32_t pages[PAGES_EACH];
    uint32_t hidden; /* In its first page. */
    int length;
} Sequence;

static void add_token(Batch *b, Sequence *s, int64_t id) {
    int index = s->length / PAGE_TOKENS;
    s->ids[s->length] = b->ids[b->n_tokens] = id;
    b->places[b->n_tokens++] = (TokenPlace){.position = s->length++,
                                            .page = s->pages[index],
                                            .previous = index > 0 ? s->pages[index - 1] : NO_PAGE,
                                            .hidden = index ? 0 : s->hidden};
}

static void poison_pages(const Decoder *d) {
    for (int page = 0; page < N_SEQUENCES * PAGES_EACH; page++) {
        Batch b = {.n_rows = 1};
        Sequence s = {.pages = {page}};
        while (s.length < PAGE_TOKENS) add_token(&b, &s, POISON);
        assert_ok(d->cx, run_step(d, &b, &(const float *){0}));
    }
}

/* Sequences grow by chunks of any size, take tokens back, and start from another's first page. */
static void run_schedule(const Decoder *d) {
    static const int sizes[] = {1, 1, 4, 16, MOST_TOKENS};
    Sequence all[N_SEQUENCES] = {[2] = {.hidden = d->shape.window ? 0 : 0x80000106}};
    for (int i = 0; i < N_SEQUENCES * PAGES_EACH; i++)
        all[i % N_SEQUENCES].pages[i / N_SEQUENCES] = i * 7 % (N_SEQUENCES * PAGES_EACH);
    for (int step = 0; step < 30; step++) {
        const int size = step ? sizes[draw(COUNT_OF(sizes))] : MOST_TOKENS;
        const Sequence *owners[MOST_TOKENS];
        Batch b = {0};
        for (int k = 0, first = step ? draw(N_SEQUENCES) : 0; k < N_SEQUENCES; k++) {
            Sequence *s = &all[(first + k) % N_SEQUENCES];
            if (s->length > LONGEST - 8) s->length -= draw(40) + 1;
            if (step == 0 && k == 1) {
                memcpy(s->ids, all[0].ids, sizeof s->ids);
                s->pages[0] = all[0].pages[0];
                s->length = PAGE_TOKENS;
            }
            int count = step ? 1 + draw(draw(2) ? 1 : size) : PAGE_TOKENS + 3;
            for (; count && b.n_tokens < size && s->length < LONGEST; count--) {
                owners[b.n_tokens] = s;
                add_token(&b, s, draw(POISON));
            }
        }
        const int n_real = b.n_tokens;
        while (b.n_tokens < size) b.places[b.n_tokens++].page = NO_PAGE;
        while (b.n_rows < min_i64(size, 6)) b.rows[b.n_rows++] = draw(n_real);
        const float *logits = NULL;
        assert_ok(d->cx, run_step(d, &b, &logits));
        for (int64_t r = 0; r < b.n_rows; r++)
            check_token(d, owners[b.rows[r]]->ids, b.places[b.rows[r]].position,
                        owners[b.rows[r]]->hidden, logits + r * d->shape.heads * d->shape.width);
    }
}

static void random_schedules_match_the_formula(void **state) {
    static const Shape shapes[] = {
        {.heads = 6, .kv_heads = 2, .depth = 64, .width = 64, .threads = 1, .cache = DTYPE_F16},
        {.heads = 3, .kv_heads = 3, .depth = 5, .width = 7, .threads = 2, .cache = DTYPE_F32},
        {8, 1, 16, 112, .window = 45, .threads = 3, .cache = DTYPE_BF16},
        {5, 1, 24, 40, .window = 3, .threads = 2, .softcap = 5, .cache = DTYPE_F16},
        {100, 1, 4, 2, .threads = 1, .cache = DTYPE_F16},
    };
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        Decoder d = open_decoder(*state, shapes[i], 64 << 20);
        poison_pages(&d);
        run_schedule(&d);
    }
}

static void a_place_outside_the_pool_fails_its_step_alone(void **state) {
    Ctx *cx = *state;
    Decoder d = open_decoder(cx, (Shape){2, 1, 64, 64, .threads = 1, .cache = DTYPE_F16}, 64 << 20);
    Sequence s = {.pages = {3, 1}};
    Batch b = {.n_rows = 1};
    const float *logits = NULL;
    while (s.length < 40) add_token(&b, &s, s.length);
    assert_ok(cx, run_step(&d, &b, &logits));
    const int32_t n = (int32_t)session_pages(d.session);
    assert_in_range(n, 4096, 8192); /* Of 8 kB each, in 64 MB. */
    const TokenPlace bad[] = {{0, n, NO_PAGE},  {0, -2, NO_PAGE},  {-1, 0, NO_PAGE}, {32, 0, n},
                              {32, 0, NO_PAGE}, {INT32_MAX, 0, 0}, {64, 0, 3}};
    for (int i = 0; i < COUNT_OF(bad); i++) {
        b = (Batch){.n_tokens = 1, .n_rows = 1, .places = {bad[i]}};
        assert_int_equal(run_step(&d, &b, &logits), STATUS_FAILED);
        assert_non_null(strstr(cx->message, "page"));
    }
    b = (Batch){.n_rows = 1};
    add_token(&b, &s, 7);
    assert_ok(cx, run_step(&d, &b, &logits));
    check_token(&d, s.ids, 40, 0, logits);
}

static long resident_bytes(void) {
    char line[128];
    FILE *file = fopen("/proc/self/statm", "r");
    assert_non_null(fgets(line, sizeof line, file));
    fclose(file);
    return strtol(strchr(line, ' '), NULL, 10) * sysconf(_SC_PAGESIZE);
}

static void the_pool_takes_memory_only_as_it_fills(void **state) {
    enum { PAGE_BYTES = 2 * 16 * 64 * PAGE_TOKENS * sizeof(float), WRITTEN = 256 };
    Decoder d =
        open_decoder(*state, (Shape){16, 16, 64, 64, .threads = 1, .cache = DTYPE_F32}, 1L << 30);
    long before = resident_bytes();
    for (int page = 0; page < WRITTEN; page++) {
        Batch b = {.n_tokens = 1, .n_rows = 1, .places = {{.page = page}}};
        assert_ok(d.cx, run_step(&d, &b, &(const float *){0}));
    }
    assert_in_range(session_pages(d.session) * PAGE_BYTES, 900L << 20, 1L << 30);
    assert_in_range(resident_bytes() - before, WRITTEN * PAGE_BYTES / 4, 4 * WRITTEN * PAGE_BYTES);
}

int main(void) {
    const struct CMUnitTest tests[] = {CONTEXT_TEST(the_pool_takes_memory_only_as_it_fills),
                                       CONTEXT_TEST(random_schedules_match_the_formula),
                                       CONTEXT_TEST(a_place_outside_the_pool_fails_its_step_alone)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
