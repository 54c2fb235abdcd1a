#include "kernels/image/sweeps.h"

#include <string.h>

#include "kernels/copy.h"
#include "mesh/ranges.h"

enum {
    CACHE_BYTES = 400 << 10, /* For a block's buffers. Most of a small second-level cache. */
    LINE_BYTES = 64,
    ROW_ELEMENTS = 16, /* Rows are padded to a multiple of this, so that they are aligned alike. */
};

typedef struct {
    Sweeps s;
    const Patch *patches;
    Reach reach[MAX_RANK];
    int64_t core[MAX_RANK], parts[MAX_RANK]; /* The largest block, and how many there are. */
    int64_t capacity;                        /* The elements of one buffer. */
    Job formula, lean;                       /* Over a buffer as one row. */
    size_t formula_bytes;
} Plan;

typedef struct {
    Range axes[MAX_RANK];
} Region;

/* A block in the cache. Its buffers are alike, and have the elements of `held`. */
typedef struct {
    const Plan *plan;
    Region core, held;
    int64_t strides[MAX_RANK], elements;
    char *buffers[2];
    Work formula;
} Cached;

static bool is_scalar(const Type *field) { return type_elements(field) == 1; }

bool is_sweep_field(const Type *field, const Type *grid) {
    bool fits = field->rank == grid->rank;
    for (int i = 0; fits && i < grid->rank; i++)
        fits = field->dims[i] == 1 || field->dims[i] == grid->dims[i];
    return fits || is_scalar(field);
}

Reach sweeps_reach(const Sweeps *s, int axis) {
    Reach reach = {0};
    for (int i = 0; i < s->n_taps; i++) {
        reach.before = max_i64(reach.before, -s->offsets[i * s->grid.rank + axis]);
        reach.after = max_i64(reach.after, s->offsets[i * s->grid.rank + axis]);
    }
    return reach;
}

/* ---- Running */

/* The core with the halo of so many sweeps, up to `ghosts` reaches outside the grid. */
static Region grown(const Cached *c, int64_t sweeps, int64_t ghosts) {
    const Plan *p = c->plan;
    Region region = c->core;
    for (int i = 0; i < p->s.grid.rank; i++) {
        const Reach r = p->reach[i];
        Range *axis = &region.axes[i];
        *axis =
            range_overlap((Range){axis->begin - sweeps * r.before, axis->end + sweeps * r.after},
                          (Range){-ghosts * r.before, p->s.grid.dims[i] + ghosts * r.after});
    }
    return region;
}

/* Copies a region between a buffer and a patch, or to the patch if `stores`. */
static void copy_region(const Cached *c, const Region *r, int axis, char *buffer,
                        const Patch *patch, char *data, bool stores) {
    const int size = dtype_size(patch->view.type.dtype);
    const int64_t step = patch->view.strides[axis], n = range_length(r->axes[axis]);
    if (n == 0) return;
    buffer += (r->axes[axis].begin - c->held.axes[axis].begin) * c->strides[axis] * size;
    data += (r->axes[axis].begin - patch->origin[axis]) * step * size;
    if (axis + 1 < c->plan->s.grid.rank)
        for (int64_t i = 0; i < n; i++)
            copy_region(c, r, axis + 1, buffer + i * c->strides[axis] * size, patch,
                        data + i * step * size, stores);
    else if (stores)
        copy_run(data, step, buffer, 1, n, size);
    else
        copy_run(buffer, 1, data, step, n, size);
}

/* The elements outside the grid, along the axes from `first` on. */
static void fill_ghosts(const Cached *c, char *buffer, int first) {
    const Sweeps *s = &c->plan->s;
    const Patch everywhere = {.view.type.dtype = s->grid.dtype};
    double fill = 0;
    element_set_double(s->grid.dtype, &fill, 0, s->fill);
    for (int i = first; i < s->grid.rank; i++) {
        Region sides[] = {c->held, c->held};
        sides[0].axes[i].end = 0;
        sides[1].axes[i].begin = s->grid.dims[i];
        for (int k = 0; k < COUNT_OF(sides); k++)
            if (range_length(sides[k].axes[i]))
                copy_region(c, &sides[k], 0, buffer, &everywhere, (char *)&fill, false);
    }
}

/* From a region's first element in a buffer to its last. */
static Range span_of(const Cached *c, const Region *r) {
    Range span = {0, 1};
    for (int i = 0; i < c->plan->s.grid.rank; i++) {
        span.begin += (r->axes[i].begin - c->held.axes[i].begin) * c->strides[i];
        span.end += (r->axes[i].end - 1 - c->held.axes[i].begin) * c->strides[i];
    }
    return span;
}

static size_t buffer_bytes(const Plan *p, DType dtype) {
    return (size_t)round_up(p->capacity * dtype_size(dtype), LINE_BYTES) + LINE_BYTES;
}

/* Fills a buffer from an operand. What the operand lacks is zero, so that no sweep is slowed by
 * whatever was there. */
static void load(const Cached *c, const Work *w, int operand, char *buffer) {
    const Patch *patch = &c->plan->patches[operand];
    const Region inside = grown(c, c->plan->s.count, 0);
    memset(buffer, 0, (size_t)(c->elements * dtype_size(patch->view.type.dtype)));
    copy_region(c, &inside, 0, buffer, patch, w->data[operand], false);
}

/* A sweep takes a whole span as one row. So it also writes to the ghosts between the rows, and to
 * the halo that no later sweep needs. */
static void sweep(Cached *c, const Work *w, const Job *formula, int64_t number) {
    const Plan *p = c->plan;
    const Sweeps *s = &p->s;
    const Region region = grown(c, s->count - 1 - number, 0);
    const Range span = span_of(c, &region);
    const int size = dtype_size(s->grid.dtype);
    char *from = c->buffers[number % 2], *to = c->buffers[!(number % 2)];
    char *field = c->buffers[1] + buffer_bytes(p, s->grid.dtype);
    void **data = (void **)c->formula.data;
    for (int i = 0; i < s->n_fields; i++) {
        const DType dtype = s->fields[i].dtype;
        *data++ =
            is_scalar(&s->fields[i]) ? w->data[1 + i] : field + span.begin * dtype_size(dtype);
        if (!is_scalar(&s->fields[i])) field += buffer_bytes(p, dtype);
    }
    for (int i = 0; i < s->n_taps; i++) {
        int64_t at = span.begin;
        for (int k = 0; k < s->grid.rank; k++)
            at += s->offsets[i * s->grid.rank + k] * c->strides[k];
        *data++ = from + at * size;
    }
    *data = to + span.begin * size;
    formula_run(formula, &c->formula, range_length(span));
    if (number == 0) {
        memcpy(to, from, (size_t)(span.begin * size));
        memcpy(to + span.end * size, from + span.end * size,
               (size_t)((c->elements - span.end) * size));
    }
    fill_ghosts(c, to, 1);
}

static void sweep_all(Cached *c, const Work *w, const Job *formula) {
    load(c, w, 0, c->buffers[0]);
    fill_ghosts(c, c->buffers[0], 0);
    for (int64_t i = 0; i < c->plan->s.count; i++) sweep(c, w, formula, i);
}

/* By the words that hold the exponents. */
static bool is_finite(const Cached *c, const void *buffer) {
    const bool wide = c->plan->s.grid.dtype == DTYPE_F64;
    const uint32_t *words = buffer, exponent = wide ? 0x7ff00000 : 0x7f800000;
    uint32_t carries[2] = {0};
    for (int64_t i = 0; i < c->elements << wide; i += 2)
        for (int k = 0; k < 2; k++)
            carries[k] |= (words[i + k] & exponent) + (exponent & -exponent);
    return !((carries[1] | (wide ? 0 : carries[0])) >> 31);
}

static Cached find_block(const Plan *p, const Work *w) {
    const Patch *result = &p->patches[1 + p->s.n_fields];
    Cached c = {.plan = p, .elements = 1, .formula = *w};
    int64_t index = w->block;
    for (int i = p->s.grid.rank - 1; i >= 0; index /= p->parts[i--]) {
        int64_t begin = index % p->parts[i] * p->core[i];
        int64_t end = min_i64(begin + p->core[i], result->view.type.dims[i]);
        c.core.axes[i] = (Range){result->origin[i] + begin, result->origin[i] + end};
    }
    c.held = grown(&c, p->s.count, 1);
    for (int i = p->s.grid.rank - 1; i >= 0; i--) {
        c.strides[i] = c.elements;
        c.elements = round_up(c.elements * range_length(c.held.axes[i]), ROW_ELEMENTS);
    }
    c.formula.data = (void **)((char *)w->scratch + p->formula_bytes) - MAX_SWEEP_INPUTS - 1;
    c.buffers[0] = (char *)w->scratch + p->formula_bytes;
    c.buffers[1] = c.buffers[0] + buffer_bytes(p, p->s.grid.dtype);
    return c;
}

static bool run_sweeps(const void *params, const Work *w) {
    const Plan *p = params;
    const Sweeps *s = &p->s;
    Cached c = find_block(p, w);
    char *field = c.buffers[1] + buffer_bytes(p, s->grid.dtype);
    for (int i = 0; i < s->n_fields; i++) {
        if (is_scalar(&s->fields[i])) continue;
        load(&c, w, 1 + i, field);
        field += buffer_bytes(p, s->fields[i].dtype);
    }
    if (p->lean.run) sweep_all(&c, w, &p->lean);
    if (!p->lean.run || !is_finite(&c, c.buffers[0]) || !is_finite(&c, c.buffers[1]))
        sweep_all(&c, w, &p->formula);
    copy_region(&c, &c.core, 0, c.buffers[s->count % 2], &p->patches[1 + s->n_fields],
                w->data[1 + s->n_fields], true);
    return true;
}

/* ---- Planning */

static int64_t halo_of(const Plan *p, int axis) {
    return p->s.count * (p->reach[axis].before + p->reach[axis].after);
}

static double count_held(const Plan *p) {
    double elements = 1;
    for (int i = p->s.grid.rank - 1; i >= 0; i--) {
        int64_t most = p->s.grid.dims[i] + p->reach[i].before + p->reach[i].after;
        int64_t held = min_i64(p->core[i] + halo_of(p, i), most);
        elements *= (double)(i == p->s.grid.rank - 1 ? round_up(held, ROW_ELEMENTS) : held);
    }
    return elements;
}

/* The axis whose halo is the smallest share of the block; -1 if the block is one element. Rows are
 * kept longer, since memory delivers those faster. */
static int axis_to_cut(const Plan *p) {
    int best = -1;
    double least = 0;
    for (int i = 0; i < p->s.grid.rank; i++) {
        int64_t halo = i == p->s.grid.rank - 1 ? 3 * halo_of(p, i) + ROW_ELEMENTS : halo_of(p, i);
        double share = (double)halo / (double)p->core[i];
        if (p->core[i] > 1 && (best < 0 || share < least)) best = i, least = share;
    }
    return best;
}

static Plan cut_blocks(const Sweeps *s, const Type *tile) {
    Plan p = {.s = *s};
    int64_t element_bytes = 2 * (int64_t)dtype_size(s->grid.dtype);
    for (int i = 0; i < s->n_fields; i++)
        if (!is_scalar(&s->fields[i])) element_bytes += dtype_size(s->fields[i].dtype);
    for (int i = 0; i < tile->rank; i++)
        p.reach[i] = sweeps_reach(s, i), p.core[i] = tile->dims[i], p.parts[i] = 1;
    for (int i;
         count_held(&p) * (double)element_bytes > CACHE_BYTES && (i = axis_to_cut(&p)) >= 0;) {
        p.core[i] =
            min_i64(p.core[i] - 1, ceil_div(tile->dims[i], p.parts[i] + 1 + p.parts[i] / 16));
        p.parts[i] = ceil_div(tile->dims[i], p.core[i]);
    }
    return p;
}

double sweeps_efficiency(const Sweeps *s, const Type *tile) {
    const Plan p = cut_blocks(s, tile);
    return (double)dims_product(p.core, 0, tile->rank) / count_held(&p);
}

static Job row_job(Plan *p, const Formula *f, int result) {
    const View row = {.type = {.dtype = p->s.grid.dtype, .rank = 1, .dims = {p->capacity}},
                      .strides = {1}};
    View inputs[MAX_SWEEP_INPUTS];
    for (int i = 0; i < f->n_inputs; i++) {
        inputs[i] = row;
        inputs[i].type.dtype = f->terms.at[i].dtype;
        inputs[i].strides[0] = i >= p->s.n_fields || !is_scalar(&p->s.fields[i]);
    }
    Job job = formula_job(f, result, inputs, &row);
    size_t bytes = job.scratch_bytes + (MAX_SWEEP_INPUTS + 1) * sizeof(void *);
    p->formula_bytes =
        (size_t)max_i64((int64_t)p->formula_bytes, round_up((int64_t)bytes, LINE_BYTES));
    return job;
}

Job sweeps_job(const Sweeps *s, const Formula *f, int result, int lean, const Patch *patches) {
    const Plan cut = cut_blocks(s, &patches[1 + s->n_fields].view.type);
    Plan *p = COPY_ARRAY(f->arena, Plan, &cut, 1);
    p->patches = patches;
    p->capacity = (int64_t)count_held(p);
    p->formula = row_job(p, f, result);
    if (lean >= 0) p->lean = row_job(p, f, lean);
    size_t bytes = p->formula_bytes + 2 * buffer_bytes(p, s->grid.dtype);
    for (int i = 0; i < s->n_fields; i++)
        if (!is_scalar(&s->fields[i])) bytes += buffer_bytes(p, s->fields[i].dtype);
    return (Job){.run = run_sweeps,
                 .params = p,
                 .n_blocks = dims_product(p->parts, 0, s->grid.rank),
                 .scratch_bytes = bytes};
}
