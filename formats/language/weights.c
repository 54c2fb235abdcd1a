#include "formats/language/weights.h"

enum { MAX_KEPT_OPEN = 32 };

Status weights_open_file(Weights *w, Arena *lasting, const char *path, DataFile **out) {
    if (++w->n_files > MAX_WEIGHT_FILES)
        return REFUSE(lasting->cx, FILE_LOC(path), "is past the limit of %d files for a model",
                      MAX_WEIGHT_FILES);
    TRY(data_file_open(lasting, path, out));
    (*out)->reopens = w->n_files > MAX_KEPT_OPEN;
    return STATUS_OK;
}

Status weights_add(Weights *w, Weight weight) {
    Loc loc = FILE_LOC(weight.stored.file->path);
    if (w->all.n == MAX_WEIGHTS)
        return REFUSE(w->arena->cx, loc, "has more than the limit of %d tensors", MAX_WEIGHTS);
    void **slot = map_slot_name(w->arena, &w->by_name, weight.name);
    if (*slot) return REFUSE(w->arena->cx, loc, "repeats the tensor \"%s\"", weight.name);
    *slot = COPY_ARRAY(w->arena, Weight, &weight, 1);
    PUSH(w->arena, &w->all, *slot);
    return STATUS_OK;
}
