#include "api/results.h"

void results_clear(Results *r) {
    arena_reset(r->arena);
    *r = (Results){.arena = r->arena};
}

static bool overlap(const Tensor *a, const Tensor *b) {
    uintptr_t start = (uintptr_t)a->data, other = (uintptr_t)b->data;
    return start < other + (uintptr_t)type_bytes(&b->type) &&
           other < start + (uintptr_t)type_bytes(&a->type);
}

static void copy_data(const Tensor *from, const Tensor *to) {
    tensor_read(from, 0, type_bytes(&from->type), to->data); /* From memory it cannot fail. */
}

static Status move_to(Arena *a, Tensor *t) {
    const Tensor old = *t;
    TRY(tensor_allocate(a, NO_LOC, &old.type, t));
    return tensor_read(&old, 0, type_bytes(&old.type), t->data);
}

Status results_release_input(Arena *a, const Results *r, Tensor *input) {
    for (int i = 0; i < r->published.n; i++)
        if (!r->is_owned[i] && overlap(input, &r->tensors.at[i].tensor)) return move_to(a, input);
    return STATUS_OK;
}

Status results_save(Arena *a, const Results *r, NamedTensors *saved) {
    for (int i = 0; i < r->published.n; i++) {
        NamedTensor copy = r->tensors.at[i];
        if (!r->is_owned[i]) TRY(move_to(a, &copy.tensor));
        PUSH(a, saved, copy);
    }
    return STATUS_OK;
}

void results_restore(const Results *r, const NamedTensors *saved) {
    for (int i = 0; i < saved->n; i++)
        if (!r->is_owned[i]) copy_data(&saved->at[i].tensor, &r->tensors.at[i].tensor);
}

Status results_complete(Results *r, const NamedTensors *whole, const NamedTensors *inputs) {
    r->is_owned = NEW_ARRAY(r->arena, bool, r->tensors.n + whole->n);
    for (int i = 0; i < r->tensors.n; i++) r->is_owned[i] = true;
    for (int i = 0; i < whole->n; i++) {
        NamedTensor output = whole->at[i];
        bool is_input = false;
        for (int k = 0; k < inputs->n; k++)
            is_input |= overlap(&output.tensor, &inputs->at[k].tensor);
        if (is_input) TRY(move_to(r->arena, &output.tensor));
        r->is_owned[r->tensors.n] = is_input;
        PUSH(r->arena, &r->tensors, output);
    }
    r->published = publish_tensors(r->arena, &r->tensors);
    return STATUS_OK;
}

Status results_make_twin(const Results *r, Results *twin) {
    results_clear(twin);
    Arena *a = twin->arena;
    twin->is_owned = COPY_ARRAY(a, bool, r->is_owned, r->tensors.n);
    for (int i = 0; i < r->tensors.n; i++) {
        NamedTensor output = r->tensors.at[i];
        if (r->is_owned[i])
            TRY(tensor_allocate(a, NO_LOC, &r->tensors.at[i].tensor.type, &output.tensor));
        PUSH(a, &twin->tensors, output);
    }
    twin->published = publish_tensors(a, &twin->tensors);
    return STATUS_OK;
}

void results_refresh(Results *r, const NamedTensors *whole) {
    for (int i = 0, at = r->tensors.n - whole->n; i < whole->n; i++, at++) {
        const Tensor *from = &whole->at[i].tensor;
        Tensor *to = &r->tensors.at[at].tensor;
        if (r->is_owned[at])
            copy_data(from, to);
        else
            r->published.at[at].data = to->data = from->data;
    }
}
