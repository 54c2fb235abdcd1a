#include "kernels/formula.h"

#include "base/text.h"
#include "kernels/copy.h"

static int add_term(Formula *f, Term term) {
    PUSH(f->arena, &f->terms, term);
    return f->terms.n - 1;
}

static DType dtype_of(const Formula *f, int term) { return f->terms.at[term].dtype; }

int formula_input(Formula *f, DType dtype) {
    f->n_inputs++;
    return add_term(f, (Term){dtype});
}

int formula_convert(Formula *f, int term, DType to) {
    DType from = dtype_of(f, term), wide = dtype_widened(from);
    if (from == to) return term;
    Loop loop = conversion_loop(from, to);
    if (!loop && wide != from) return formula_convert(f, formula_convert(f, term, wide), to);
    return add_term(f, (Term){to, loop, 1, {term}});
}

static int apply_where(Formula *f, const int *args) {
    DType dtype = dtype_of(f, args[1]);
    if (dtype_of(f, args[0]) != DTYPE_BOOL || dtype_of(f, args[2]) != dtype) return -1;
    return add_term(f,
                    (Term){dtype, select_loop(dtype_size(dtype)), 3, {args[0], args[1], args[2]}});
}

int formula_apply(Formula *f, const char *function, const int *args, int n_args) {
    const Function *found = function_find(function);
    if (!found) {
        if (same_text(function, "Where")) return n_args == 3 ? apply_where(f, args) : -1;
        DType to = dtype_from_name(function);
        return to != DTYPE_UNKNOWN && n_args == 1 ? formula_convert(f, args[0], to) : -1;
    }
    if (n_args != found->arity) return -1;
    DType dtype = dtype_of(f, args[0]), wide = dtype_widened(dtype);
    Term term = {found->predicate ? DTYPE_BOOL : wide, function_loop(found, dtype), n_args};
    if (!term.loop) return -1;
    for (int i = 0; i < n_args; i++) {
        if (dtype_of(f, args[i]) != dtype) return -1;
        term.args[i] = formula_convert(f, args[i], wide);
    }
    int result = add_term(f, term);
    return found->predicate ? result : formula_convert(f, result, dtype);
}

/* ---- Running */

enum {
    PIECE = 1024,                /* Elements. */
    SLOT_BYTES = PIECE * 8 + 64, /* The extra line keeps slots in different cache sets. */
    LONG_ROW = 96,               /* From here on, a row is worth a piece of its own. */
};

typedef struct {
    const Term *terms;
    int n_inputs, result, result_size;
    const int *slots; /* By term: where its piece is kept. */
    int n_slots;
    /* Each input as the result's elements meet it in memory order, on its own fewest axes. */
    const View *inputs;
    int64_t row; /* Pieces do not cross multiples of this. */
    Blocks blocks;
} Program;

/* A term's current piece. */
typedef struct {
    const void *data;
    /* An input's slot holds `repeats` copies of the element at `repeated`. */
    const void *repeated;
    int64_t repeats;
} Piece;

/* Finds elements `begin` to `begin + n - 1` of an input: in place if they are adjacent. */
static void fetch(const View *v, const char *base, int64_t begin, int64_t n, char *slot,
                  Piece *piece) {
    int last = v->type.rank - 1, size = dtype_size(v->type.dtype);
    int64_t width = v->type.dims[last], step = v->strides[last];
    int64_t row = last ? begin / width : 0, column = begin - row * width;
    const char *first = base + (view_offset_of(v, last, row) + column * step) * size;
    bool one_row = column + n <= width, constant = one_row && step == 0;
    piece->data = one_row && step == 1 ? first : slot;
    if (piece->data == first || (constant && piece->repeated == first && n <= piece->repeats))
        return;
    piece->repeated = constant ? first : NULL;
    piece->repeats = n;
    for (int64_t done = 0;; column = 0) {
        int64_t count = min_i64(n - done, width - column);
        copy_run(slot + done * size, 1, first, step, count, size);
        done += count;
        if (done == n) return;
        first = base + view_offset_of(v, last, ++row) * size;
    }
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

/* The pieces of the terms before `first` are in place already. */
static bool run_piece(const Program *p, const Work *w, Piece *pieces, int first, int64_t begin,
                      int64_t n, char *out) {
    for (int t = first; t <= p->result; t++) {
        const Term *term = &p->terms[t];
        char *slot = (char *)w->scratch + (size_t)p->slots[t] * SLOT_BYTES;
        if (t < p->n_inputs) {
            fetch(&p->inputs[t], w->data[t], begin, n, slot, &pieces[t]);
            continue;
        }
        const void *args[MAX_ARITY] = {pieces[term->args[0]].data, pieces[term->args[1]].data,
                                       pieces[term->args[2]].data};
        if (t == p->result) slot = out;
        pieces[t].data = slot;
        if (!term->loop)
            convert_slowly(p->terms[term->args[0]].dtype, args[0], term->dtype, slot, n);
        else if (!term->loop(n, slot, args))
            return job_fail(w, "an integer is divided by zero");
    }
    if (p->result < p->n_inputs) memmove(out, pieces[p->result].data, (size_t)(n * p->result_size));
    return true;
}

static bool run_range(const Program *p, const Work *w, int64_t begin, int64_t end, char *out,
                      bool in_place) {
    Piece *pieces = (Piece *)((char *)w->scratch + (size_t)p->n_slots * SLOT_BYTES);
    memset(pieces, 0, (size_t)(p->result + 1) * sizeof *pieces);
    for (int64_t row_end = round_up(begin + 1, p->row); begin < end;) {
        int64_t n = min_i64(PIECE, min_i64(end, row_end) - begin);
        if (in_place) pieces[0].data = out;
        if (!run_piece(p, w, pieces, in_place ? 1 : 0, begin, n, out)) return false;
        begin += n;
        out += n * p->result_size;
        if (begin == row_end) row_end += p->row;
    }
    return true;
}

static bool run_formula(const void *params, const Work *w) {
    const Program *p = params;
    int64_t begin = block_begin(p->blocks, w);
    char *out = (char *)w->data[p->n_inputs] + begin * p->result_size;
    return run_range(p, w, begin, block_end(p->blocks, w), out, false);
}

bool formula_update(const Job *job, const Work *w, int64_t begin, int64_t n, void *values) {
    return run_range(job->params, w, begin, begin + n, values, true);
}

/* A step's slot is used again once its last reader has run. Inputs keep theirs. */
static void assign_slots(Arena *a, Program *p) {
    int n = p->result + 1, *slots = NEW_ARRAY(a, int, n), *last_use = NEW_ARRAY(a, int, n);
    int *unused = NEW_ARRAY(a, int, n), n_unused = 0;
    for (int t = 0; t < n; t++)
        for (int i = 0; i < p->terms[t].arity; i++) last_use[p->terms[t].args[i]] = t;
    for (int t = 0; t < n; t++) {
        slots[t] = n_unused ? unused[--n_unused] : p->n_slots++;
        for (int i = 0; i < p->terms[t].arity; i++) {
            int arg = p->terms[t].args[i];
            if (arg < p->n_inputs || last_use[arg] != t) continue;
            unused[n_unused++] = slots[arg];
            last_use[arg] = 0;
        }
    }
    p->slots = slots;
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

Job formula_job(const Formula *f, int result, const View *inputs, const View *out) {
    int order[MAX_RANK];
    view_axis_order(out, order);
    int64_t total = type_elements(&out->type);
    Program *p = NEW(f->arena, Program);
    View *views = NEW_ARRAY(f->arena, View, f->n_inputs);
    *p = (Program){f->terms.at,     f->n_inputs,
                   result,          dtype_size(out->type.dtype),
                   .inputs = views, .row = max_i64(total, 1)};
    for (int k = 0; k < f->n_inputs; k++) {
        View broadcast = view_broadcast(&inputs[k], &out->type);
        views[k] = broadcast;
        for (int i = 0; i < out->type.rank; i++) {
            views[k].type.dims[i] = broadcast.type.dims[order[i]];
            views[k].strides[i] = broadcast.strides[order[i]];
        }
        views_coalesce(&views[k], 1);
        int64_t width = views[k].type.dims[views[k].type.rank - 1];
        if (width >= LONG_ROW) p->row = min_i64(p->row, width);
    }
    assign_slots(f->arena, p);
    p->blocks = blocks_of(total, 1);
    return (Job){run_formula, p, blocks_count(p->blocks),
                 (size_t)p->n_slots * SLOT_BYTES + (size_t)(result + 1) * sizeof(Piece)};
}
