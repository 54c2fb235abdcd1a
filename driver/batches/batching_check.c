/* Checks that the batches' outputs can be joined, and that they give the answer of one run. */
#include <inttypes.h>

#include "driver/batches/chooser.h"

/* The first output that has the rows of `other`, but another shape of row; -1 if there is none. */
static int first_with_unlike_rows(const Probe *full, const Probe *other) {
    for (int i = 0; i < full->outputs.n; i++) {
        Type expected = with_rows(full->outputs.at[i].tensor.type, other->rows);
        const Type *found = &other->outputs.at[i].tensor.type;
        if (found->rank == expected.rank && found->dims[0] == other->rows &&
            !same_type(found, &expected))
            return i;
    }
    return -1;
}

static Loc loc_of(const Chooser *c, RowDependence d) {
    return d.node ? node_loc(d.node) : FILE_LOC(c->model->source->path);
}

static Status refuse_output(const Chooser *c, RowDependence d, const char *name,
                            const char *finding) {
    return REFUSE(c->cx, loc_of(c, d),
                  "the output \"%s\" %s, so its batches cannot be joined along axis 0; choose "
                  "others with --output, or reshape it with --then",
                  name, finding);
}

static const char *shape_finding(const Chooser *c, const Probe *p, int output) {
    Arena *a = &c->cx->arena;
    return arena_printf(a, "is %s for %" PRId64 " row%s of \"%s\"",
                        type_text(a, &p->outputs.at[output].tensor.type), p->rows,
                        p->rows == 1 ? "" : "s", c->leader->stored.name);
}

static Status refuse_unlike(const Chooser *c, const Probe *full, const Probe *other, int output) {
    return refuse_output(c, (is_independent(full) ? other : full)->function.dependence,
                         full->outputs.at[output].name,
                         arena_printf(&c->cx->arena, "%s, and %s", shape_finding(c, full, output),
                                      shape_finding(c, other, output)));
}

static Status refuse_padding(const Chooser *c, Loc loc, const char *cause) {
    const Batching *b = c->out;
    int64_t last = b->rows % b->size;
    return REFUSE(c->cx, loc,
                  "%s, so the last %" PRId64 " cannot be padded to the %" PRId64
                  " that the model takes; pad the data "
                  "yourself, or leave them out with --rows %" PRId64 ":%" PRId64,
                  cause, last, b->size, b->first, b->first + b->rows - last);
}

static Status refuse_dependence(const Chooser *c, RowDependence d) {
    if (d.output) return refuse_output(c, d, d.output, d.cause);
    return REFUSE(c->cx, loc_of(c, d),
                  "the rows are not independent here: %s. So --batch-size and --rows could change "
                  "the answer; leave them out, or add --per-batch to run each batch by itself",
                  d.cause);
}

/* Compares a batch with one run of all the rows. If the model cannot take them all, there is no
 * such answer to keep, and `other`, which may be NULL, stands in. */
static RowDependence find_dependence(const Chooser *c, const Probe *full, const Probe *other) {
    const int64_t all = c->leader->stored.type.dims[0];
    if (!is_independent(full)) return full->function.dependence;
    Probe whole;
    if (all != full->rows && all > 0 && probe_unfixed(c, all, DOUBTFUL_CUT, &whole)) {
        /* The constants of a model that fixes its batch size need not suit another. */
        if (c->leader->arg->type.dims[0] < 0 || is_independent(&whole)) other = &whole;
    }
    return other ? row_functions_compare(&c->cx->arena, &full->function, &other->function)
                 : (RowDependence){0};
}

/* `other` has the rows of the last batch if that is short. It is NULL if the batch is padded. */
static Status check_rows(const Chooser *c, const BatchRequest *request, const Probe *full,
                         const Probe *other) {
    Arena *a = &c->cx->arena;
    Batching *b = c->out;
    const bool has_short = b->rows % b->size != 0, pads = has_short && b->padded;
    const bool is_whole_run = b->rows == c->leader->stored.type.dims[0] && batch_count(b) == 1;
    if (b->carried.n && pads)
        return refuse_padding(c, FILE_LOC(c->model->source->path), "all rows may change the state");
    if (b->carried.n || b->rows == 0) return STATUS_OK;
    const bool takes_as_given = request->per_batch || is_whole_run;
    if (takes_as_given && !pads && !full->function.dependence.output) return STATUS_OK;
    RowDependence d = find_dependence(c, full, other);
    if (d.cause && !d.output && request->per_batch)
        return pads ? refuse_padding(c, loc_of(c, d), "the rows are not independent here")
                    : STATUS_OK;
    if (d.cause) return refuse_dependence(c, d);
    /* If only the last batch would be computed in another way, it is filled up. */
    if (has_short && other)
        b->padded = row_functions_compare(a, &full->function, &other->function).cause != NULL;
    if (full->function.quantiser && !is_whole_run)
        ctx_notice(c->cx,
                   "%s: its range is that of each batch, so the results depend on --batch-size",
                   loc_text(a, node_loc(full->function.quantiser)));
    return STATUS_OK;
}

/* A second size tells an axis of rows from one that has their number by chance. */
Status check_batch_outputs(const Chooser *c, const BatchRequest *request) {
    Batching *b = c->out;
    const int64_t last = b->rows % b->size;
    Probe full, other;
    TRY(probe_rows(c, b->size, DOUBTFUL_CUT, &full));
    b->outputs = full.outputs;
    int unlike = first_unlike_output(&full, &full);
    if (unlike >= 0)
        return refuse_output(c, full.function.dependence, full.outputs.at[unlike].name,
                             shape_finding(c, &full, unlike));

    bool takes_others = probe_rows(c, last ? last : b->size + 1, DOUBTFUL_CUT, &other) == STATUS_OK;
    unlike = takes_others ? first_with_unlike_rows(&full, &other) : -1;
    if (unlike >= 0) return refuse_unlike(c, &full, &other, unlike);
    unlike = takes_others ? first_unlike_output(&full, &other) : -1;
    b->padded = !takes_others || unlike >= 0;
    /* Unless it is for a short batch of independent rows, which can be padded. */
    if (unlike >= 0 && (b->carried.n || !is_independent(&full)))
        return refuse_unlike(c, &full, &other, unlike);
    return check_rows(c, request, &full, b->padded ? NULL : &other);
}
