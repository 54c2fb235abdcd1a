#include "ops/call.h"

#include "kernels/copy.h"

void call_job(Call *c, Job job, Operands read, Operands written) {
    Arena *a = c->list_arena ? c->list_arena : c->arena;
    const Operand **all = NEW_ARRAY(a, const Operand *, read.n + written.n);
    for (int i = 0; i < read.n + written.n; i++) {
        const Operand *operand = i < read.n ? read.at[i] : written.at[i - read.n];
        all[i] = operand ? COPY_ARRAY(a, Operand, operand, 1) : NULL;
    }
    PUSH(a, &c->jobs,
         (CallJob){
             .job = job, .operands = {all, read.n + written.n}, .n_read = read.n, .recipe = NULL});
}

Operand *call_temporary(Call *c, const Type *type) {
    Operand *operand = NEW(c->arena, Operand);
    operand->view = view_dense(type);
    operand->storage = NEW(c->arena, Storage);
    operand->storage->bytes = type_bytes(type);
    return operand;
}

const Operand *call_pages(Call *c, PageKind kind, const char *name, int64_t bytes) {
    Operand *operand = call_temporary(c, &(Type){.dtype = DTYPE_U8, .rank = 1, .dims = {bytes}});
    operand->storage->share = name;
    operand->storage->page_kind = kind;
    return operand;
}

Operand *call_view(Call *c, const Operand *base, const View *view) {
    Operand *operand = COPY_ARRAY(c->arena, Operand, base, 1);
    operand->view = *view;
    return operand;
}

void call_alias(Call *c, int index, const Operand *base, const View *view) {
    c->out[index]->view = *view;
    c->out[index]->storage = base->storage;
}

const Operand *call_derive_from(Call *c, const char *recipe, Job job, Operands sources,
                                const Type *type) {
    Operand *result = call_temporary(c, type);
    result->storage->constant = sources.at[0]->storage->constant;
    for (int i = 1; i < sources.n; i++)
        result->storage->constant &= !sources.at[i] || sources.at[i]->storage->constant;
    memcpy(result->origin, sources.at[0]->origin, sizeof result->origin);
    call_job(c, job, sources, OPERANDS(result));
    c->jobs.at[c->jobs.n - 1].recipe = arena_strdup(c->arena, recipe);
    return result;
}

const Operand *call_derive(Call *c, const char *recipe, Job job, const Operand *source,
                           const Type *type) {
    return call_derive_from(c, recipe, job, OPERANDS(source), type);
}

const Operand *call_dense(Call *c, const Operand *operand) {
    if (view_is_dense(&operand->view)) return operand;
    View dense = view_dense(&operand->view.type);
    return call_derive(c, "dense", copy_job(c->arena, &operand->view, &dense), operand,
                       &dense.type);
}

void call_copy(Call *c, const Operand *from, const Operand *to) {
    call_job(c, copy_job(c->arena, &from->view, &to->view), OPERANDS(from), OPERANDS(to));
}

Status call_prepare(Call *c) {
    const Node *n = c->node;
    bool empty = true;
    for (int i = 0; i < n->n_out; i++) empty &= type_elements(&c->out[i]->view.type) == 0;
    if (empty) return STATUS_OK;
    for (int i = 0; i < n->n_in; i++) {
        if (!c->in[i] || (n->op->strided >> min_i64(i, 31) & 1)) continue;
        /* An axis of length 1 may have any stride in a dense view; give it the usual one. */
        const Operand *dense = call_dense(c, c->in[i]);
        View view = view_dense(&dense->view.type);
        view.offset = dense->view.offset;
        c->in[i] = call_view(c, dense, &view);
    }
    return n->op->prepare(c);
}
