/* Finds the batch, and whether its rows are independent. */
#include "lowering/shard/split_propagation.h"
#include "lowering/state/paged.h"

static bool has_rows(const Value *v) { return v->type.rank > 0 && v->type.dims[0] > 1; }

static void start_from_inputs(SplitPropagation *f, ValueVec inputs, int first, int end) {
    for (int i = first; i < end; i++)
        if (has_rows(inputs.at[i]) && inputs.at[i]->type.dims[0] == inputs.at[first]->type.dims[0])
            split_propagation_mark(f, inputs.at[i],
                                   (Split){.kind = SPLIT_AXIS, .axis = 0, .outer = 1, .inner = 1});
    split_propagation_run(f);
}

SplitPropagation *propagate_row_split(Module *m, int64_t *rows) {
    SplitPropagation *f = split_propagation_new(m, false);
    ValueVec inputs = main_body(m)->args;
    int first = is_step_program(m) ? inputs.n : 0;
    while (first < inputs.n && !has_rows(inputs.at[first])) first++;
    *rows = first < inputs.n ? inputs.at[first]->type.dims[0] : 0;
    if (first == inputs.n) return f;

    /* Another input may have as many rows by chance, as a square weight matrix does. */
    PropagationPoint empty = split_propagation_begin(f);
    start_from_inputs(f, inputs, first, inputs.n);
    if (!f->blocker) return f;
    double stopped_with_all = f->stopped_bytes;
    split_propagation_undo(f, empty);
    split_propagation_begin(f);
    start_from_inputs(f, inputs, first, first + 1);
    if (f->stopped_bytes < stopped_with_all) return f;
    split_propagation_undo(f, empty);
    split_propagation_begin(f);
    start_from_inputs(f, inputs, first, inputs.n);
    return f;
}
