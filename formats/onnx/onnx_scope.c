#include "formats/onnx/onnx_scope.h"

const char *scope_keep_name(const Importer *im, const Scope *scope, const char *name) {
    Arena *a = im->module->arena;
    return *scope->prefix ? arena_printf(a, "%s%s", scope->prefix, name) : arena_strdup(a, name);
}

Status scope_spend(Importer *im, const Scope *scope, size_t bytes) {
    if (scope->call) im->inlined_bytes += (int64_t)bytes;
    if (im->inlined_bytes <= MAX_INLINED_BYTES && im->module->n_nodes < MAX_NODES) return STATUS_OK;
    return REFUSE(im->cx, FILE_LOC(im->module->path),
                  "is too large: the limits are %d nodes, and %s of inlined functions", MAX_NODES,
                  bytes_text(im->scratch, MAX_INLINED_BYTES));
}

Status scope_spend_on_names(Importer *im, const Scope *scope, char *const *names, size_t n) {
    size_t bytes = n * (OPERAND_BYTES + strlen(scope->prefix));
    for (size_t i = 0; i < n; i++) bytes += strlen(names[i]);
    return scope_spend(im, scope, bytes);
}

Status scope_bind_name(const Importer *im, Scope *scope, Loc loc, const char *name, Binding b) {
    void **slot = map_slot_name(im->scratch, &scope->bindings, name);
    if (*slot) return REFUSE(im->cx, loc, "the value \"%s\" is defined twice", name);
    *slot = COPY_ARRAY(im->scratch, Binding, &b, 1);
    return STATUS_OK;
}

Status scope_look_up(const Importer *im, const Scope *scope, Loc loc, const char *name,
                     Binding *out) {
    *out = (Binding){.caller = scope, .argument = name};
    while (!out->value && *out->argument) {
        const Binding *found = NULL;
        for (const Scope *s = out->caller; s && !found; s = s->outer)
            found = map_get_name(&s->bindings, out->argument);
        if (!found)
            return REFUSE(im->cx, loc, "\"%s\" is no input, initializer or output of a node",
                          out->argument);
        *out = *found;
    }
    return STATUS_OK;
}

Status scope_check_depth(const Importer *im, const Scope *scope, Loc loc) {
    if (scope->depth < MAX_NESTING) return STATUS_OK;
    return REFUSE(im->cx, loc,
                  "subgraphs and functions are nested deeper than the limit of %d, or a function "
                  "calls itself",
                  MAX_NESTING);
}
