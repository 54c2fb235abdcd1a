/* Reads the attributes of a node, which in a function may refer to those of its call. */
#include "formats/onnx/onnx_scope.h"
#include "ops/registry.h"

const Onnx__Attribute *onnx_resolve_attribute(const Scope *scope, const Onnx__Attribute *a) {
    if (!*a->reference) return a;
    return scope->call ? map_get_name(&scope->call->attributes, a->reference) : NULL;
}

/* Old writers state no kind. An empty value then has the kind that the op wants. */
static int attribute_kind(const Onnx__Attribute *a, bool wants_string) {
    if (a->kind != ONNX__ATTRIBUTE__KIND__UNSTATED) return a->kind;
    return a->has_f                                ? ONNX__ATTRIBUTE__KIND__FLOAT
           : a->has_i                              ? ONNX__ATTRIBUTE__KIND__INT
           : a->tensor                             ? ONNX__ATTRIBUTE__KIND__TENSOR
           : a->graph                              ? ONNX__ATTRIBUTE__KIND__GRAPH
           : a->n_floats                           ? ONNX__ATTRIBUTE__KIND__FLOATS
           : a->n_strings                          ? ONNX__ATTRIBUTE__KIND__STRINGS
           : *a->s || (wants_string && !a->n_ints) ? ONNX__ATTRIBUTE__KIND__STRING
                                                   : ONNX__ATTRIBUTE__KIND__INTS;
}

Status onnx_read_tensor(Importer *im, const Scope *scope, Loc loc, const Onnx__Tensor *proto,
                        Tensor **out) {
    *out = NEW(im->module->arena, Tensor);
    TRY(onnx_weight(&im->folder, im->file, loc, proto, *out));
    return scope_spend(im, scope,
                       NODE_BYTES + ((*out)->data ? (size_t)type_bytes(&(*out)->type) : 0));
}

/* A list is left in the scratch arena, since node_new copies it. */
static Status read_attribute(Importer *im, const Scope *scope, Loc loc, const OpDef *op,
                             const char *name, const Onnx__Attribute *a, Attr *out) {
    Arena *arena = im->module->arena;
    TRY(scope_spend(im, scope, strlen(name) + strlen(a->s) + 16 * (a->n_ints + a->n_floats + 8)));
    TRY(scope_spend_on_names(im, scope, a->strings, a->n_strings));
    name = arena_strdup(arena, name);
    switch (attribute_kind(a, op_attr_kind(op, name) == ATTR_STRING)) {
    case ONNX__ATTRIBUTE__KIND__INT: *out = INT_ATTR(name, a->i); return STATUS_OK;
    case ONNX__ATTRIBUTE__KIND__FLOAT: *out = FLOAT_ATTR(name, a->f); return STATUS_OK;
    case ONNX__ATTRIBUTE__KIND__INTS:
        *out = INTS_ATTR(name, a->ints, (int)a->n_ints);
        return STATUS_OK;
    case ONNX__ATTRIBUTE__KIND__STRING:
        *out = STRING_ATTR(name, arena_strdup(arena, a->s));
        return STATUS_OK;
    case ONNX__ATTRIBUTE__KIND__FLOATS: {
        double *floats = NEW_ARRAY(im->scratch, double, a->n_floats);
        for (size_t i = 0; i < a->n_floats; i++) floats[i] = a->floats[i];
        *out = FLOATS_ATTR(name, floats, (int)a->n_floats);
        return STATUS_OK;
    }
    case ONNX__ATTRIBUTE__KIND__STRINGS: {
        const char **strings = NEW_ARRAY(im->scratch, const char *, a->n_strings);
        for (size_t i = 0; i < a->n_strings; i++) strings[i] = arena_strdup(arena, a->strings[i]);
        *out = STRINGS_ATTR(name, strings, (int)a->n_strings);
        return STATUS_OK;
    }
    case ONNX__ATTRIBUTE__KIND__TENSOR: {
        Tensor *tensor = NULL;
        if (!a->tensor) return REFUSE(im->cx, loc, "the attribute \"%s\" has no tensor", name);
        TRY(onnx_read_tensor(im, scope, loc, a->tensor, &tensor));
        *out = TENSOR_ATTR(name, tensor);
        return STATUS_OK;
    }
    default:
        return REFUSE(im->cx, loc, "the attribute \"%s\" is of a kind that is not supported here",
                      name);
    }
}

int onnx_region_index(const OpDef *op, const Onnx__Attribute *a) {
    static const char *const names[][2] = {{"body"}, {"then_branch", "else_branch"}};
    if (!a->graph || op->n_regions > COUNT_OF(names)) return -1;
    for (int i = 0; i < op->n_regions; i++)
        if (same_text(names[op->n_regions - 1][i], a->name)) return i;
    return -1;
}

Status onnx_read_attributes(Importer *im, const Scope *scope, Loc loc, const OpDef *op,
                            const Onnx__Node *proto, Attrs *out) {
    Attr *attrs = NEW_ARRAY(im->scratch, Attr, proto->n_attributes);
    *out = (Attrs){attrs, 0};
    for (size_t i = 0; i < proto->n_attributes; i++) {
        const Onnx__Attribute *written = proto->attributes[i];
        const Onnx__Attribute *a = onnx_resolve_attribute(scope, written);
        /* Nothing needs the type of the value that an empty optional lacks. */
        if (op == &op_Optional && same_text(written->name, "type")) continue;
        if (a && onnx_region_index(op, written) < 0)
            TRY(read_attribute(im, scope, loc, op, written->name, a, &attrs[out->n++]));
    }
    return STATUS_OK;
}
