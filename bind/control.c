/* Gives branches and loops the buffers of their results and carried values.
 *
 * A value that fills a buffer of its own is not copied. A branch makes it in the result's buffer. A
 * loop swaps the address of that buffer with the carried value's, and the memory plan gives
 * them one life. In a manual region all is copied, since other devices may write there. */
#include "bind/kernels.h"
#include "lowering/graph.h"

/* The memory plan drops the copy if nothing needs the first value afterwards. */
static void copy_first_value(KernelBinder *b, Step *loop, const Operand *from, const Operand *to) {
    Call c = call_for(b, loop->node);
    call_copy(&c, from, to);
    int before = loop->kernels.n;
    take_jobs(b, &c, loop, false);
    if (loop->kernels.n > before)
        loop->kernels.at[before].only_moves = !loop->region && filled_buffer(from);
}

/* The results get buffers of their own, which a loop's body also sees as its arguments. */
void bind_control(KernelBinder *b, Step *step) {
    Call c = call_for(b, step->node);
    step->condition = ref_to(b, b->operands[step->node->in[0]->id]);
    for (int k = 0; k < step->parts.n; k++) {
        const Node *n = step->parts.at[k];
        for (int i = 0; i < n->n_out; i++) {
            const Operand *result = new_tile(b, &c, n->out[i]);
            if (step->kind != STEP_WHILE) continue;
            b->operands[n->regions[0]->args.at[i]->id] = result;
            copy_first_value(b, step, b->operands[n->in[n_conditions(n) + i]->id], result);
        }
    }
    step->first_inner_buffer = b->program->buffers.n;
}

/* A value on its way to a result. */
typedef struct {
    const Operand *from, *to;
    Buffer *source; /* What `from` fills, until a result has taken it. */
    bool done;
} Handover;

typedef VEC(Handover) Handovers;

static Handovers list_handovers(KernelBinder *b, const Step *owner, int region) {
    Handovers all = {0};
    for (int k = 0; k < owner->parts.n; k++) {
        const Node *n = owner->parts.at[k];
        for (int i = 0; i < n->n_out; i++) {
            const Operand *from = b->operands[(*yield_slot(n->regions[region], i))->id];
            const Operand *to = b->operands[n->out[i]->id];
            if (from == to || type_elements(&to->view.type) == 0) continue;
            PUSH(b->arena, &all,
                 (Handover){
                     .from = from, .to = to, .source = owner->region ? NULL : filled_buffer(from)});
        }
    }
    return all;
}

/* Gives `source` to the first value that fills it, which is returned; NULL if there is none. */
static Handover *take_buffer(Handovers all, const Buffer *source) {
    Handover *taker = NULL;
    for (int i = all.n - 1; i >= 0; i--) {
        if (all.at[i].source != source) continue;
        taker = &all.at[i];
        taker->source = NULL;
    }
    if (taker) taker->done = true;
    return taker;
}

/* After each swap `spare` holds an old carried value, which may be the next one's new value. */
static void swap_along(KernelBinder *b, Step *yield, Handovers all, Buffer *spare) {
    Buffer *held = spare;
    for (const Handover *h; (h = take_buffer(all, held));) {
        held = ref_to(b, h->to).buffer;
        spare->swapped = held->swapped = true;
        PUSH(b->arena, &yield->swaps, (Swap){{spare, held}});
    }
}

static void make_in_result(KernelBinder *b, Handovers all, Buffer *inner) {
    inner->same = ref_to(b, take_buffer(all, inner)->to).buffer;
    inner->same->swapped |= inner->swapped;
}

static bool is_overwritten(Handovers all, const Storage *storage) {
    for (int i = 0; i < all.n; i++)
        if (!all.at[i].done && all.at[i].to->storage == storage) return true;
    return false;
}

/* The value, or a copy that `aside` makes of it if it lies in the target of a handover. */
static const Operand *out_of_the_way(Call *aside, Handovers all, const Operand *value) {
    if (!value || !is_overwritten(all, value->storage)) return value;
    const Operand *spare = call_temporary(aside, &value->view.type);
    call_copy(aside, value, spare);
    return spare;
}

/* A parallel copy. A loop's condition is read after the copies, and the swaps come last. */
void bind_yield(KernelBinder *b, Step *yield, int region) {
    const Step *owner = yield->owner;
    Handovers all = list_handovers(b, owner, region);
    for (int i = 0; i < all.n; i++) {
        Buffer *source = all.at[i].source;
        if (!source || source->id < owner->first_inner_buffer) continue;
        if (owner->kind == STEP_WHILE)
            swap_along(b, yield, all, source);
        else
            make_in_result(b, all, source);
    }
    Call aside = call_for(b, owner->node), hand_on = aside;
    for (int i = 0; i < all.n; i++)
        if (!all.at[i].done)
            call_copy(&hand_on, out_of_the_way(&aside, all, all.at[i].from), all.at[i].to);
    const Operand *condition =
        owner->kind == STEP_WHILE ? b->operands[owner->node->regions[0]->results.at[0]->id] : NULL;
    condition = out_of_the_way(&aside, all, condition);
    take_jobs(b, &aside, yield, false);
    take_jobs(b, &hand_on, yield, false);
    yield->condition = ref_to(b, condition);
}

void bind_decide(KernelBinder *b, Step *step) {
    Call c = call_for(b, step->node);
    step->condition = ref_to(b, b->operands[step->node->in[0]->id]);
    step->decision = ref_to(b, new_tile(b, &c, step->node->out[0]));
}
