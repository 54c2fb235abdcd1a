/* Plans how a formula runs, and runs it. */
#include <string.h>

#include "kernels/copy.h"
#include "kernels/formula.h"
#include "kernels/simd/sum.h"

enum {
    PIECE = 1024,                /* Elements. */
    SLOT_BYTES = PIECE * 8 + 64, /* The extra line keeps slots in different cache sets. */
    LONG_ROW = 96,               /* From here on, a row is worth a piece of its own. */
    NONE = -1,
};

/* An input of one element, or NONE; and its sign. */
typedef struct {
    int input;
    bool negated;
} Scalar;

/* A WeightedSum whose arrays are terms. */
typedef struct {
    SumLoop loop;
    bool may_fuse;
    int n_addends, terms[MAX_ADDENDS];
    Scalar weights[MAX_ADDENDS], scale, offset;
} Sum;

/* Makes the piece of one term: as a sum if it has one, else as the term says. */
typedef struct {
    int term, slot;
    const Sum *sum;
} Stage;

typedef struct {
    const Term *terms;
    int n_inputs, result, result_size;
    VEC(Stage) stages; /* The last is the result's. */
    int n_slots;
    /* The inputs and then the result, in the result's memory order, each on its own fewest axes. */
    const View *views;
    int64_t row;   /* Pieces do not cross multiples of this. */
    int64_t piece; /* Their greatest length. */
    /* For one sum whose operands' rows are used where they lie: from one multiple of `sheet` to the
     * next, they are `pitches` bytes apart, by view. Else NULL. */
    const int64_t *pitches;
    int64_t sheet;
    Blocks blocks;
} Program;

/* ---- Running */

/* A term's current piece. */
typedef struct {
    const void *data;
    /* An input's slot holds `repeats` copies of the element at `repeated`. */
    const void *repeated;
    int64_t repeats;
} Piece;

/* An element of a view, by its number in row-major order. */
typedef struct {
    int64_t row, column, width, step;
    int64_t offset; /* In bytes. */
    int size;
} Cursor;

static inline Cursor cursor_at(const View *v, int64_t index) {
    int last = v->type.rank - 1;
    Cursor c = {
        .width = v->type.dims[last], .step = v->strides[last], .size = dtype_size(v->type.dtype)};
    c.row = last ? index / c.width : 0;
    c.column = index - c.row * c.width;
    int64_t row_offset = last == 1 ? c.row * v->strides[0] : view_offset_of(v, last, c.row);
    c.offset = (row_offset + c.column * c.step) * c.size;
    return c;
}

static bool are_adjacent(const Cursor *c, int64_t n) {
    return c->step == 1 && c->column + n <= c->width;
}

/* Copies `n` elements of the view, from `c` on, into a slot, or out of it if `stores`. */
static void copy_piece(const View *v, char *base, Cursor c, int64_t n, char *slot, bool stores) {
    for (;; c.column = 0) {
        int64_t count = min_i64(n, c.width - c.column);
        if (stores)
            copy_run(base + c.offset, c.step, slot, 1, count, c.size);
        else
            copy_run(slot, 1, base + c.offset, c.step, count, c.size);
        slot += count * c.size;
        n -= count;
        if (n == 0) return;
        c.offset = view_offset_of(v, v->type.rank - 1, ++c.row) * c.size;
    }
}

/* Finds elements `begin` to `begin + n - 1` of an input: in place if they are adjacent. */
static void fetch(const View *v, char *base, int64_t begin, int64_t n, char *slot, Piece *piece) {
    Cursor c = cursor_at(v, begin);
    const char *first = base + c.offset;
    bool constant = c.step == 0 && c.column + n <= c.width;
    piece->data = are_adjacent(&c, n) ? first : slot;
    if (piece->data == first || (constant && piece->repeated == first && n <= piece->repeats))
        return;
    piece->repeated = constant ? first : NULL;
    piece->repeats = n;
    copy_piece(v, base, c, n, slot, false);
}

static void convert_slowly(DType from, const void *in, DType to, void *out, int64_t n) {
    bool by_value = dtype_is_float(from) || dtype_is_float(to);
    for (int64_t i = 0; i < n; i++) {
        if (by_value)
            element_set_double(to, out, i, element_as_double(from, in, i));
        else
            element_set_int(to, out, i, element_as_int(from, in, i));
    }
}

static double value_of(Scalar s, DType dtype, const Work *w, double otherwise) {
    double x = s.input == NONE      ? otherwise
               : dtype == DTYPE_F32 ? *(const float *)w->data[s.input]
                                    : *(const double *)w->data[s.input];
    return s.negated ? -x : x;
}

static void fill_sum(const Sum *sum, DType dtype, const Work *w, const Piece *pieces,
                     WeightedSum *s) {
    s->n_addends = sum->n_addends;
    s->may_fuse = sum->may_fuse;
    s->scale = value_of(sum->scale, dtype, w, 1);
    s->offset = value_of(sum->offset, dtype, w, -0.0);
    for (int i = 0; i < sum->n_addends; i++) {
        s->arrays[i] = pieces[sum->terms[i]].data;
        s->weights[i] = value_of(sum->weights[i], dtype, w, 1);
    }
}

static char *slot_of(const Stage *stage, const Work *w) {
    return (char *)w->scratch + (size_t)stage->slot * SLOT_BYTES;
}

/* Makes the piece of a term that is not an input. */
static bool run_stage(const Program *p, const Stage *stage, const Work *w, const Piece *pieces,
                      int64_t n, char *out) {
    const Term *term = &p->terms[stage->term];
    const void *args[MAX_ARITY] = {pieces[term->args[0]].data, pieces[term->args[1]].data,
                                   pieces[term->args[2]].data};
    if (stage->sum) {
        WeightedSum sum;
        fill_sum(stage->sum, term->dtype, w, pieces, &sum);
        stage->sum->loop(n, out, &sum);
    } else if (!term->loop) {
        convert_slowly(p->terms[term->args[0]].dtype, args[0], term->dtype, out, n);
    } else if (!term->loop(n, out, args)) {
        return job_fail(w, "an integer is divided by zero");
    }
    return true;
}

/* If `in_place`, input 0 is what `out` holds. */
static bool run_piece(const Program *p, const Work *w, Piece *pieces, int64_t begin, int64_t n,
                      char *out, bool in_place) {
    if (in_place) pieces[0].data = out;
    EACH_ITEM(const Stage, stage, &p->stages) {
        int t = stage->term;
        char *slot = slot_of(stage, w);
        if (t < p->n_inputs) {
            if (t > 0 || !in_place) fetch(&p->views[t], w->data[t], begin, n, slot, &pieces[t]);
            continue;
        }
        if (t == p->result) slot = out;
        if (!run_stage(p, stage, w, pieces, n, slot)) return false;
        pieces[t].data = slot;
    }
    if (p->result < p->n_inputs) memmove(out, pieces[p->result].data, (size_t)(n * p->result_size));
    return true;
}

/* The `count` rows after the one that the pieces and `out` stand at, of a formula that is one sum.
 */
static void sum_next_rows(const Program *p, const Work *w, const Piece *pieces, int64_t count,
                          char *out) {
    const Sum *sum = p->stages.at[p->stages.n - 1].sum;
    WeightedSum s;
    fill_sum(sum, p->terms[p->result].dtype, w, pieces, &s);
    for (; count > 0; count--) {
        for (int i = 0; i < s.n_addends; i++)
            s.arrays[i] = (const char *)s.arrays[i] + p->pitches[sum->terms[i]];
        out += p->pitches[p->n_inputs];
        sum->loop(p->row, out, &s);
    }
}

/* `values` is as for formula_update, or NULL. */
static bool run_range(const Program *p, const Work *w, int64_t begin, int64_t end, char *values) {
    Piece *pieces = (Piece *)((char *)w->scratch + (size_t)p->n_slots * SLOT_BYTES);
    memset(pieces, 0, (size_t)(p->result + 1) * sizeof *pieces);
    const View *view = &p->views[p->n_inputs];
    char *own_slot = slot_of(&p->stages.at[p->stages.n - 1], w);
    for (int64_t row_end = round_up(begin + 1, p->row); begin < end;) {
        int64_t n = min_i64(p->piece, min_i64(end, row_end) - begin);
        if (values) {
            if (!run_piece(p, w, pieces, begin, n, values, true)) return false;
            values += n * p->result_size;
        } else {
            Cursor c = cursor_at(view, begin);
            char *base = w->data[p->n_inputs];
            char *out = are_adjacent(&c, n) ? base + c.offset : own_slot;
            if (!run_piece(p, w, pieces, begin, n, out, false)) return false;
            if (out == own_slot) copy_piece(view, base, c, n, own_slot, true);
            if (p->pitches && n == p->row) {
                int64_t more = (min_i64(end, round_up(row_end, p->sheet)) - row_end) / n;
                sum_next_rows(p, w, pieces, more, out);
                begin += more * n;
                row_end += more * n;
            }
        }
        begin += n;
        if (begin == row_end) row_end += p->row;
    }
    return true;
}

static bool run_formula(const void *params, const Work *w) {
    const Program *p = params;
    return run_range(p, w, block_begin(p->blocks, w), block_end(p->blocks, w), NULL);
}

bool formula_run(const Job *job, const Work *w, int64_t n) {
    return run_range(job->params, w, 0, n, NULL);
}

bool formula_update(const Job *job, const Work *w, int64_t begin, int64_t n, void *values) {
    return run_range(job->params, w, begin, begin + n, values);
}

/* ---- Planning */

typedef struct {
    Arena *arena;
    Program *program;
    bool may_fuse;
    int *n_uses;    /* By term. */
    int *last_read; /* By term: the last term whose stage reads its piece; 0 if none does. */
} Planner;

static bool is_scalar(const Program *p, int t) {
    return t < p->n_inputs && p->views[t].type.rank == 1 && p->views[t].strides[0] == 0;
}

/* Takes terms into the sum that makes `root`, from the last operation back. */
typedef struct {
    const Planner *planner;
    int root, n_taken;
} SumFinder;

/* The term, if it is that operation, and nothing but the sum needs its value; else NULL. */
static const Term *inner_term(const SumFinder *f, int t, Arithmetic op) {
    const Term *term = &f->planner->program->terms[t];
    return term->arithmetic == op && (t == f->root || f->planner->n_uses[t] == 1) ? term : NULL;
}

/* If `*t` is `other op scalar`, in either order where that is the same, makes it `other`. */
static Scalar take_scalar(SumFinder *f, int *t, Arithmetic op) {
    const Term *term = inner_term(f, *t, op);
    for (int i = 1; term && i >= (op == ARITHMETIC_SUB); i--) {
        if (!is_scalar(f->planner->program, term->args[i])) continue;
        *t = term->args[!i];
        f->n_taken++;
        return (Scalar){term->args[i], op == ARITHMETIC_SUB};
    }
    return (Scalar){NONE};
}

/* The term, if it is an inner sum or difference of two arrays; else NULL. */
static const Term *inner_pair(const SumFinder *f, int t) {
    const Program *p = f->planner->program;
    const Term *term = inner_term(f, t, ARITHMETIC_ADD);
    if (!term) term = inner_term(f, t, ARITHMETIC_SUB);
    return term && !is_scalar(p, term->args[0]) && !is_scalar(p, term->args[1]) ? term : NULL;
}

/* Adds the addends of `t`, at most `room` of them, in the order in which they are summed. */
static void take_addends(SumFinder *f, Sum *sum, int t, int room) {
    const Term *pair = room > 1 ? inner_pair(f, t) : NULL;
    bool subtracts = pair && pair->arithmetic == ARITHMETIC_SUB;
    if (pair) {
        bool turned = !subtracts && !inner_pair(f, pair->args[0]) && inner_pair(f, pair->args[1]);
        take_addends(f, sum, pair->args[turned], room - 1);
        t = pair->args[!turned];
        f->n_taken++;
    }
    Scalar weight = take_scalar(f, &t, ARITHMETIC_MUL);
    sum->weights[sum->n_addends] = (Scalar){weight.input, subtracts};
    sum->terms[sum->n_addends++] = t;
}

/* NULL if it would be one operation, which has a loop of its own. */
static const Sum *find_sum(const Planner *x, int t) {
    SumFinder f = {x, t};
    Sum sum = {.loop = sum_loop(x->program->terms[t].dtype), .may_fuse = x->may_fuse};
    sum.offset = take_scalar(&f, &t, ARITHMETIC_ADD);
    if (sum.offset.input == NONE) sum.offset = take_scalar(&f, &t, ARITHMETIC_SUB);
    sum.scale = take_scalar(&f, &t, ARITHMETIC_MUL);
    take_addends(&f, &sum, t, MAX_ADDENDS);
    return f.n_taken > 1 ? COPY_ARRAY(x->arena, Sum, &sum, 1) : NULL;
}

static int count_reads(const Program *p, const Stage *stage) {
    return stage->sum ? stage->sum->n_addends : p->terms[stage->term].arity;
}

/* A term whose piece the stage reads. */
static int read_by(const Program *p, const Stage *stage, int i) {
    return stage->sum ? stage->sum->terms[i] : p->terms[stage->term].args[i];
}

/* The result has a stage, and so has each term whose piece a stage reads. */
static void find_stages(Planner *x) {
    Program *p = x->program;
    Stage *stages = NEW_ARRAY(x->arena, Stage, p->result + 1);
    for (int t = 0; t <= p->result; t++)
        for (int i = 0; i < p->terms[t].arity; i++) x->n_uses[p->terms[t].args[i]]++;
    x->last_read[p->result] = p->result + 1;
    for (int t = p->result; t >= 0; t--) {
        if (!x->last_read[t]) continue;
        stages[t].term = t;
        if (p->terms[t].arithmetic) stages[t].sum = find_sum(x, t);
        for (int i = 0; i < count_reads(p, &stages[t]); i++) {
            int read = read_by(p, &stages[t], i);
            if (!x->last_read[read]) x->last_read[read] = t;
        }
    }
    for (int t = 0; t <= p->result; t++)
        if (x->last_read[t]) PUSH(x->arena, &p->stages, stages[t]);
}

/* A stage's slot is used again once its last reader has run. Inputs keep theirs. */
static void assign_slots(Planner *x) {
    Program *p = x->program;
    int *slots = NEW_ARRAY(x->arena, int, p->result + 1);
    int *unused = NEW_ARRAY(x->arena, int, p->stages.n), n_unused = 0;
    EACH_ITEM(Stage, stage, &p->stages) {
        stage->slot = slots[stage->term] = n_unused ? unused[--n_unused] : p->n_slots++;
        for (int i = 0; i < count_reads(p, stage); i++) {
            int read = read_by(p, stage, i);
            if (read < p->n_inputs || x->last_read[read] != stage->term) continue;
            unused[n_unused++] = slots[read];
            x->last_read[read] = 0;
        }
    }
}

static bool has_adjacent_rows(const Program *p, const View *v) {
    int last = v->type.rank - 1;
    return v->strides[last] == 1 && v->type.dims[last] % p->row == 0;
}

/* If not, pieces may be as long as rows. */
static bool uses_slots(const Program *p) {
    EACH_ITEM(const Stage, stage, &p->stages) {
        int t = stage->term;
        if (t < p->n_inputs ? !has_adjacent_rows(p, &p->views[t]) : t != p->result) return true;
    }
    return !has_adjacent_rows(p, &p->views[p->n_inputs]);
}

static void find_pitches(Arena *a, Program *p) {
    int64_t *pitches = NEW_ARRAY(a, int64_t, p->n_inputs + 1);
    p->sheet = p->blocks.n_items;
    for (int k = 0; k <= p->n_inputs; k++) {
        const View *v = &p->views[k];
        int last = v->type.rank - 1;
        bool is_row = last > 0 && v->type.dims[last] == p->row;
        pitches[k] = (is_row ? v->strides[last - 1] : p->row) * dtype_size(v->type.dtype);
        if (has_adjacent_rows(p, v))
            p->sheet = min_i64(p->sheet, dims_product(v->type.dims, last - is_row, last + 1));
    }
    p->pitches = pitches;
    if (p->row < p->blocks.per_block) p->blocks.per_block = round_up(p->blocks.per_block, p->row);
}

void view_axis_order(const View *v, int *order) {
    int rank = v->type.rank;
    for (int i = 0; i < rank; i++) order[i] = i;
    for (int i = 0; i < rank; i++)
        for (int k = rank - 1; k > i && v->type.dims[i] != 1; k--) {
            int outer = order[i], inner = order[k];
            if (v->type.dims[inner] == 1 || v->strides[inner] <= v->strides[outer]) continue;
            order[i] = inner, order[k] = outer;
        }
}

static View in_order(const View *v, const int *order) {
    View ordered = *v;
    for (int i = 0; i < v->type.rank; i++) {
        ordered.type.dims[i] = v->type.dims[order[i]];
        ordered.strides[i] = v->strides[order[i]];
    }
    views_coalesce(&ordered, 1);
    return ordered;
}

Job formula_job(const Formula *f, int result, const View *inputs, const View *out) {
    int order[MAX_RANK];
    view_axis_order(out, order);
    int64_t total = type_elements(&out->type);
    Program *p = NEW(f->arena, Program);
    View *views = NEW_ARRAY(f->arena, View, f->n_inputs + 1);
    *p = (Program){.terms = f->terms.at,
                   .n_inputs = f->n_inputs,
                   .result = result,
                   .result_size = dtype_size(out->type.dtype),
                   .views = views,
                   .row = max_i64(total, 1),
                   .blocks = blocks_of(total, 1)};
    for (int k = 0; k <= f->n_inputs; k++) {
        View whole = k < f->n_inputs ? view_broadcast(&inputs[k], &out->type) : *out;
        views[k] = in_order(&whole, order);
        int64_t width = views[k].type.dims[views[k].type.rank - 1];
        if (width >= LONG_ROW) p->row = min_i64(p->row, width);
    }
    Planner planner = {.arena = f->arena,
                       .program = p,
                       .may_fuse = f->may_fuse,
                       .n_uses = NEW_ARRAY(f->arena, int, result + 1),
                       .last_read = NEW_ARRAY(f->arena, int, result + 1)};
    find_stages(&planner);
    assign_slots(&planner);
    p->piece = uses_slots(p) ? PIECE : p->row;
    if (!uses_slots(p) && p->stages.at[p->stages.n - 1].sum) find_pitches(f->arena, p);
    return job_in_blocks(run_formula, p, p->blocks,
                         (size_t)p->n_slots * SLOT_BYTES + (size_t)(result + 1) * sizeof(Piece));
}
