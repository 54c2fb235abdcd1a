#include "ir/ir.h"

Module *module_new(Ctx *cx, const OpList *ops, const char *path) {
    Module *m = NEW(&cx->arena, Module);
    *m = (Module){.cx = cx, .arena = &cx->arena, .ops = ops, .opset = OPSET_DEFAULT};
    m->path = path ? arena_strdup(m->arena, path) : NULL;
    return m;
}

Status module_add_mesh(Module *m, Mesh *mesh) {
    void **slot = map_slot_name(m->arena, &m->meshes_by_name, mesh->name);
    if (*slot) return REFUSE(m->cx, mesh->loc, "there are two meshes named \"%s\"", mesh->name);
    *slot = mesh;
    mesh->index = m->meshes.n;
    PUSH(m->arena, &m->meshes, mesh);
    return STATUS_OK;
}

Status module_add_func(Module *m, const char *name, Loc loc, Func **out) {
    void **slot = map_slot_name(m->arena, &m->funcs_by_name, name);
    if (*slot) return REFUSE(m->cx, loc, "there are two functions named @%s", name);
    Func *f = NEW(m->arena, Func);
    *f = (Func){.name = arena_strdup(m->arena, name), .loc = loc};
    *slot = *out = f;
    PUSH(m->arena, &m->funcs, f);
    return STATUS_OK;
}

Mesh *module_find_mesh(const Module *m, const char *name) {
    return map_get_name(&m->meshes_by_name, name);
}

Func *module_find_func(const Module *m, const char *name) {
    return map_get_name(&m->funcs_by_name, name);
}

int64_t module_symbol_dim(Module *m, const char *name) {
    void **slot = map_slot_name(m->arena, &m->symbols_by_name, name);
    if (!*slot) {
        *slot = COPY_ARRAY(m->arena, int, &m->symbols.n, 1);
        PUSH(m->arena, &m->symbols, arena_strdup(m->arena, name));
    }
    return dim_of_symbol(*(const int *)*slot);
}

const Origin *origin_new(Module *m, Loc loc) {
    Origin *origin = NEW(m->arena, Origin);
    origin->loc = loc;
    return origin;
}

Value *value_new(Module *m, int index) {
    Value *v = NEW(m->arena, Value);
    v->type.rank = RANK_UNKNOWN;
    v->index = index;
    v->id = m->n_values++;
    return v;
}

static Attr attr_copy(Arena *a, Attr attr) {
    if (attr.kind == ATTR_INTS) attr.ints = COPY_ARRAY(a, int64_t, attr.ints, attr.n);
    if (attr.kind == ATTR_FLOATS) attr.floats = COPY_ARRAY(a, double, attr.floats, attr.n);
    if (attr.kind == ATTR_STRINGS) attr.strings = COPY_ARRAY(a, const char *, attr.strings, attr.n);
    return attr;
}

Node *node_new(Module *m, const OpDef *op, const Origin *origin, Values in, Attrs attrs,
               int n_out) {
    Node *n = NEW(m->arena, Node);
    *n = (Node){.op = op,
                .in = COPY_ARRAY(m->arena, Value *, in.at, in.n),
                .out = NEW_ARRAY(m->arena, Value *, n_out),
                .attrs = NEW_ARRAY(m->arena, Attr, attrs.n),
                .regions = NEW_ARRAY(m->arena, Region *, op->n_regions),
                .n_in = in.n,
                .n_out = n_out,
                .n_attrs = attrs.n,
                .n_regions = op->n_regions,
                .opset = m->opset,
                .id = m->n_nodes++,
                .origin = origin};
    for (int i = 0; i < attrs.n; i++) n->attrs[i] = attr_copy(m->arena, attrs.at[i]);
    for (int i = 0; i < n_out; i++) {
        n->out[i] = value_new(m, i);
        n->out[i]->def = n;
    }
    for (int i = 0; i < n->n_regions; i++) {
        n->regions[i] = NEW(m->arena, Region);
        n->regions[i]->owner = n;
    }
    return n;
}

void node_insert(Region *r, Node *before, Node *n) {
    n->parent = r;
    n->next = before;
    n->prev = before ? before->prev : r->last;
    *(n->prev ? &n->prev->next : &r->first) = n;
    *(before ? &before->prev : &r->last) = n;
}

void node_unlink(Node *n) {
    *(n->prev ? &n->prev->next : &n->parent->first) = n->next;
    *(n->next ? &n->next->prev : &n->parent->last) = n->prev;
    n->parent = NULL;
    n->prev = n->next = NULL;
}

static void append_value(Arena *a, ValueVec *grown, Value ***values, int *n, Value *v) {
    if (grown->at != *values) *grown = (ValueVec){*values, *n, *n};
    grown->n = *n;
    PUSH(a, grown, v);
    *values = grown->at;
    *n = grown->n;
}

void node_insert_operand(Module *m, Node *n, int index, Value *v) {
    append_value(m->arena, &n->grown_in, &n->in, &n->n_in, v);
    for (int i = n->n_in - 1; i > index; i--) n->in[i] = n->in[i - 1];
    n->in[index] = v;
}

void node_adopt_result(Module *m, Node *n, Value *v) {
    v->def = n;
    v->index = n->n_out;
    append_value(m->arena, &n->grown_out, &n->out, &n->n_out, v);
}

Value *region_add_arg(Module *m, Region *r, const Type *type, const char *name) {
    Value *v = value_new(m, r->args.n);
    v->type = *type;
    v->name = name;
    v->region = r;
    PUSH(m->arena, &r->args, v);
    return v;
}

const Attr *node_attr(const Node *n, const char *name) {
    for (int i = 0; i < n->n_attrs; i++)
        if (*n->attrs[i].name == *name &&
            (n->attrs[i].name == name || same_text(n->attrs[i].name, name)))
            return &n->attrs[i];
    return NULL;
}

int64_t node_int(const Node *n, const char *name, int64_t otherwise) {
    const Attr *a = node_attr(n, name);
    return a ? a->i : otherwise;
}

double node_float(const Node *n, const char *name, double otherwise) {
    const Attr *a = node_attr(n, name);
    return a ? a->f : otherwise;
}

const char *node_string(const Node *n, const char *name, const char *otherwise) {
    const Attr *a = node_attr(n, name);
    return a && *a->s ? a->s : otherwise;
}

void node_set_attr(Arena *a, Node *n, Attr attr) {
    const Attr *old = node_attr(n, attr.name);
    ptrdiff_t index = old ? old - n->attrs : n->n_attrs;
    if (!old) {
        Attr *attrs = NEW_ARRAY(a, Attr, n->n_attrs + 1);
        for (int i = 0; i < n->n_attrs; i++) attrs[i] = n->attrs[i];
        n->attrs = attrs;
        n->n_attrs++;
    }
    n->attrs[index] = attr_copy(a, attr);
}

void value_replace(Value *old, Value *replacement) {
    replacement = value_resolve(replacement);
    if (old == replacement) return;
    old->forward = replacement;
    if (!replacement->name) replacement->name = old->name;
}

Value *value_resolve(Value *v) {
    Value *end = v;
    while (end && end->forward) end = end->forward;
    while (v != end) {
        Value *next = v->forward;
        v->forward = end;
        v = next;
    }
    return end;
}

static void resolve_all(Value **values, int n) {
    for (int i = 0; i < n; i++)
        if (values[i] && values[i]->forward) values[i] = value_resolve(values[i]);
}

void node_resolve(Node *n) {
    resolve_all(n->in, n->n_in);
    for (int r = 0; r < n->n_regions; r++)
        resolve_all(n->regions[r]->results.at, n->regions[r]->results.n);
}

void module_resolve(Module *m) {
    for (int f = 0; f < m->funcs.n; f++) {
        Region *body = &m->funcs.at[f]->body;
        EACH_NESTED_NODE(n, body) node_resolve(n);
        resolve_all(body->results.at, body->results.n);
    }
}

static void count_uses(int *uses, Values values) {
    for (int i = 0; i < values.n; i++)
        if (values.at[i]) uses[values.at[i]->id]++;
}

int *module_count_uses(const Module *m) {
    int *uses = NEW_ARRAY(&m->cx->scratch, int, m->n_values);
    for (int f = 0; f < m->funcs.n; f++) {
        const Region *body = &m->funcs.at[f]->body;
        count_uses(uses, VALUES_OF(body->results));
        EACH_NESTED_NODE(n, body) {
            count_uses(uses, node_inputs(n));
            for (int r = 0; r < n->n_regions; r++)
                count_uses(uses, VALUES_OF(n->regions[r]->results));
        }
    }
    return uses;
}

static Node *first_in_regions(const Node *n, int from) {
    for (int r = from; r < n->n_regions; r++)
        if (n->regions[r]->first) return n->regions[r]->first;
    return NULL;
}

Node *node_walk_next(const Node *n, const Region *root) {
    Node *next = first_in_regions(n, 0);
    while (!next) {
        if (n->next) return n->next;
        const Region *finished = n->parent;
        if (finished == root) return NULL;
        n = finished->owner;
        int r = 0;
        while (n->regions[r] != finished) r++;
        next = first_in_regions(n, r + 1);
    }
    return next;
}

bool node_is_any(const Node *n, const OpDef *const *ops) {
    while (*ops && !node_is(n, *ops)) ops++;
    return *ops != NULL;
}

const char *node_label(Arena *a, const Node *n) {
    Loc loc = node_loc(n);
    if (loc.node) return loc.node;
    return loc.line ? arena_printf(a, "%s (line %d)", loc.op ? loc.op : n->op->name, loc.line)
                    : n->op->name;
}
