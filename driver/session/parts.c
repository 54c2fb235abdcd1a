#include "driver/session/parts.h"

#include "ir/by_name.h"
#include "lowering/graph.h"

typedef struct {
    Parts *parts;
    Rest *next;
    const NamedTensors *inputs, *outputs;
} Move;

static Status copy_output(Arena *holder, const Rest *next, const Tensor *from, Tensor *to) {
    if (tensor_allocate(holder, next->loc, &from->type, to) != STATUS_OK) return STATUS_FAILED;
    if (type_bytes(&from->type)) memcpy(to->data, from->data, (size_t)type_bytes(&from->type));
    return STATUS_OK;
}

static Status move_on(Ctx *cx, void *move) {
    const Move *m = move;
    Parts *p = m->parts;
    (void)cx;
    if (!p->rest) arena_reset(p->arena);
    Arena *a = arena_child(p->arena);
    rest_hold(a, m->next);
    const ValueVec args = main_body(m->next->module)->args;
    const Map given = tensors_by_name(a, m->inputs);
    NamedTensors inputs = {0};
    Arena **holders = NEW_ARRAY(a, Arena *, args.n);
    for (int i = 0, next_output = 0; i < args.n; i++) {
        const Crossing *c = &m->next->crossings.at[i];
        NamedTensor input = {.name = args.at[i]->name};
        if (c->is_output) {
            holders[i] = arena_child(p->arena);
            const NamedTensor *output = tensor_find_next(m->outputs, c->name, &next_output);
            TRY(copy_output(holders[i], m->next, &output->tensor, &input.tensor));
        } else {
            const NamedTensor *passed = map_get_name(&given, c->name);
            input.tensor = passed->tensor;
            if (p->rest) holders[i] = p->holders[passed - m->inputs->at];
            if (p->rest) p->holders[passed - m->inputs->at] = NULL;
        }
        PUSH(a, &inputs, input);
    }
    for (int i = 0; p->rest && i < p->inputs.n; i++)
        if (p->holders[i]) arena_reset(p->holders[i]);
    if (p->rest) arena_reset(p->current);
    *p = (Parts){.rest = m->next,
                 .inputs = inputs,
                 .n_done = p->n_done + 1,
                 .arena = p->arena,
                 .current = a,
                 .holders = holders};
    return STATUS_OK;
}

Status parts_advance(Parts *p, Rest *next, const NamedTensors *of_request,
                     const NamedTensors *outputs) {
    Move m = {.parts = p, .next = next, .inputs = part_inputs(p, of_request), .outputs = outputs};
    return ctx_guard(p->arena->cx, move_on, &m);
}

void parts_rewind(Parts *p) { *p = (Parts){.arena = p->arena}; }
