#include "ops/evaluate.h"

#include "base/id_table.h"
#include "ops/call.h"
#include "ops/shape.h"

typedef struct {
    Dependence dependence; /* 0 until it is worked out. */
    const Tensor *tensor;  /* NULL until it is evaluated. */
    const Tensor *offered;
} Fact;

struct Evaluator {
    Module *module;
    Arena *arena;
    Arena *work; /* Reset after each node. */
    Map facts;   /* By value id. */
    VEC(const Value *) stack;
    StringVec inputs_used;
};

Evaluator *evaluator_new(Module *m) {
    Evaluator *e = NEW(&m->cx->scratch, Evaluator);
    *e = (Evaluator){.module = m, .arena = &m->cx->scratch, .work = arena_child(&m->cx->scratch)};
    return e;
}

static Fact *fact_of(Evaluator *e, const Value *v) {
    return id_table_entry(e->arena, &e->facts, v->id, sizeof(Fact));
}

void evaluator_offer_input(Evaluator *e, const Value *input, const Tensor *tensor) {
    *fact_of(e, input) = (Fact){tensor ? DEPENDS_ON_INPUTS : DEPENDS_ON_WORK, .offered = tensor};
}

StringVec evaluator_inputs_used(const Evaluator *e) { return e->inputs_used; }

static bool is_computable(const Value *v) {
    return v->def && v->def->op->prepare && !(v->def->op->flags & (OP_EFFECT | OP_OPAQUE)) &&
           type_bytes(&v->type) <= MAX_EVALUATED_BYTES;
}

Dependence evaluator_dependence(Evaluator *e, const Value *v) {
    e->stack.n = 0;
    PUSH(e->arena, &e->stack, v);
    while (e->stack.n) {
        int top = e->stack.n;
        const Value *u = e->stack.at[top - 1];
        Fact *fact = fact_of(e, u);
        Dependence worst = is_computable(u) ? DEPENDS_ON_CONSTANTS : DEPENDS_ON_DATA;
        for (int i = 0; !fact->dependence && is_computable(u) && i < u->def->n_in; i++) {
            if (!u->def->in[i]) continue;
            Dependence d = fact_of(e, u->def->in[i])->dependence;
            if (!d) PUSH(e->arena, &e->stack, u->def->in[i]);
            if (d == DEPENDS_ON_INPUTS &&
                type_elements(&u->def->in[i]->type) > type_elements(&u->type))
                d = DEPENDS_ON_WORK;
            if (d > worst) worst = d;
        }
        if (e->stack.n > top) continue;
        if (!fact->dependence) fact->dependence = worst;
        e->stack.n--;
    }
    return fact_of(e, v)->dependence;
}

/* Here a storage's owner is simply its memory. */
static char *address_of(Arena *a, const Operand *operand) {
    if (!operand) return NULL;
    Storage *s = operand->storage;
    if (!s->owner) s->owner = arena_try_bulk(a, (size_t)s->bytes);
    if (!s->owner) ctx_escape(a->cx, FAIL(a->cx, STATUS_FAILED, NO_LOC, "out of memory"));
    return (char *)s->owner + operand->view.offset * dtype_size(operand->view.type.dtype);
}

static Status run_jobs(const Call *c) {
    for (int j = 0; j < c->jobs.n; j++) {
        const CallJob *job = &c->jobs.at[j];
        void **data = NEW_ARRAY(c->arena, void *, job->operands.n);
        for (int i = 0; i < job->operands.n; i++)
            data[i] = address_of(c->arena, job->operands.at[i]);
        Operand scratch = {.storage = &(Storage){.bytes = (int64_t)job->job.scratch_bytes}};
        char error[JOB_ERROR_BYTES];
        Work work = {.data = data, .scratch = address_of(c->arena, &scratch), .error = error};
        if (!job_run(&job->job, work)) return REFUSE_NODE(c->cx, c->node, "%s", error);
    }
    return STATUS_OK;
}

static Operand *operand_of(Call *c, const Tensor *t) {
    Operand *operand = call_temporary(c, &t->type);
    operand->storage->owner = t->data;
    return operand;
}

static Status allocate_result(Evaluator *e, const Node *n, char **data) {
    Tensor *result = NEW(e->module->arena, Tensor);
    TRY(tensor_allocate(e->module->arena, node_loc(n), &n->out[0]->type, result));
    fact_of(e, n->out[0])->tensor = result;
    *data = result->data;
    return STATUS_OK;
}

/* Most of a model's arithmetic on shapes picks from lists and joins them, which needs no kernel. */
static bool only_moves_a_list(const Node *n) {
    if (n->n_out != 1 || n->out[0]->type.rank > 1) return false;
    return NODE_IS_ANY(n, &op_reshape, &op_Concat) ||
           (node_is(n, &op_slice) && n->out[0]->type.rank == 1 && node_ints(n, "steps").at[0] == 1);
}

static Status evaluate_list(Evaluator *e, const Node *n) {
    char *next = NULL;
    TRY(allocate_result(e, n, &next));
    const bool is_slice = node_is(n, &op_slice);
    for (int i = 0; i < n->n_in; i++) {
        const Tensor *from = fact_of(e, n->in[i])->tensor;
        const int64_t first = is_slice ? node_ints(n, "starts").at[0] : 0;
        const int64_t bytes = type_bytes(is_slice ? &n->out[0]->type : &from->type);
        if (bytes) TRY(tensor_read(from, first * dtype_size(from->type.dtype), bytes, next));
        next += bytes;
    }
    return STATUS_OK;
}

static Status evaluate_node(Evaluator *e, const Node *n) {
    if (only_moves_a_list(n)) return evaluate_list(e, n);
    Call c = {.cx = e->module->cx, .arena = e->work, .target = &(Target){.threads = 1}, .node = n};
    c.in = NEW_ARRAY(c.arena, const Operand *, n->n_in);
    c.out = NEW_ARRAY(c.arena, Operand *, n->n_out);
    for (int i = 0; i < n->n_in; i++)
        if (n->in[i]) c.in[i] = operand_of(&c, fact_of(e, n->in[i])->tensor);
    for (int i = 0; i < n->n_out; i++) c.out[i] = call_temporary(&c, &n->out[i]->type);
    TRY(call_prepare(&c));
    Tensor *results = NEW_ARRAY(e->module->arena, Tensor, n->n_out);
    for (int i = 0; i < n->n_out; i++) {
        TRY(tensor_allocate(e->module->arena, node_loc(n), &n->out[i]->type, &results[i]));
        call_copy(&c, c.out[i], operand_of(&c, &results[i]));
    }
    TRY(run_jobs(&c));
    for (int i = 0; i < n->n_out; i++) fact_of(e, n->out[i])->tensor = &results[i];
    return STATUS_OK;
}

static Status load_leaf(Evaluator *e, const Value *v, Fact *fact) {
    const Tensor *source = v->def ? value_constant(v) : fact->offered;
    if (!v->def) {
        if (!source)
            return REFUSE(e->module->cx, NO_LOC,
                          "the input \"%s\" stays on the ranks, so its value is not known; pass it "
                          "to each run as an ordinary input",
                          v->name);
        if (!source->data && !source->file)
            return REFUSE(e->module->cx, NO_LOC,
                          "the value of input \"%s\" is needed; give it with --input", v->name);
        PUSH(e->module->arena, &e->inputs_used, v->name);
    }
    Tensor *loaded = NEW(e->module->arena, Tensor);
    TRY(tensor_load(e->module->arena, source, loaded));
    fact->tensor = loaded;
    return STATUS_OK;
}

Status evaluate(Evaluator *e, const Value *v, const Tensor **out) {
    e->stack.n = 0;
    PUSH(e->arena, &e->stack, v);
    while (e->stack.n) {
        int top = e->stack.n;
        const Value *u = e->stack.at[top - 1];
        Fact *fact = fact_of(e, u);
        if (!fact->tensor && (!u->def || value_constant(u))) TRY(load_leaf(e, u, fact));
        for (int i = 0; !fact->tensor && u->def && i < u->def->n_in; i++)
            if (u->def->in[i] && !fact_of(e, u->def->in[i])->tensor)
                PUSH(e->arena, &e->stack, u->def->in[i]);
        if (e->stack.n > top) continue;
        Status status = fact->tensor ? STATUS_OK : evaluate_node(e, u->def);
        arena_reset(e->work);
        TRY(status);
        e->stack.n--;
    }
    *out = fact_of(e, v)->tensor;
    return STATUS_OK;
}
