#include "base/number_map.h"
#include "ir/binary.h"

typedef struct {
    Arena *scratch;
    Text *out;
    PlaceFinder *find_place;
    void *user;
    int *values; /* By id: how each is mentioned again; 0 until it has been. */
    NumberMap mentions[N_SHARED_KINDS]; /* The same for the others, by address. */
    int counts[N_SHARED_KINDS];
    Map layouts; /* By their Layout's bytes, since most values have a copy of their own. */
} Writer;

static void put_number(Writer *w, int64_t number) {
    Text *out = w->out;
    char bytes[10];
    size_t n = 0;
    uint64_t rest = (uint64_t)number << 1 ^ (number < 0 ? UINT64_MAX : 0);
    if (rest < 128 && out->length + 2 <= out->capacity) {
        out->data[out->length++] = (char)rest;
        return;
    }
    for (; rest >= 128; rest >>= 7) bytes[n++] = (char)(rest | 128);
    bytes[n++] = (char)rest;
    text_append(out, bytes, n);
}

static void put_ints(Writer *w, const int *ints, int n) {
    put_number(w, n);
    for (int i = 0; i < n; i++) put_number(w, ints[i]);
}

/* Returns whether the thing is new, so that its contents must follow. */
static bool put_mention(Writer *w, SharedKind kind, const void *thing) {
    if (!thing) {
        put_number(w, MENTION_NONE);
        return false;
    }
    void **slot = number_map_slot(w->scratch, &w->mentions[kind], (uintptr_t)thing);
    const int *known = *slot;
    put_number(w, known ? *known : MENTION_NEW);
    if (known) return false;
    int *mention = *slot = NEW(w->scratch, int);
    *mention = MENTION_FIRST_KNOWN + w->counts[kind]++;
    return true;
}

static void put_text(Writer *w, const char *text) {
    if (!put_mention(w, SHARED_TEXT, text)) return;
    const size_t bytes = strlen(text) + 1;
    put_number(w, (int64_t)bytes);
    text_append(w->out, text, bytes);
}

static void put_texts(Writer *w, const char *const *texts, int n) {
    put_number(w, n);
    for (int i = 0; i < n; i++) put_text(w, texts[i]);
}

static void put_loc(Writer *w, Loc loc) {
    put_text(w, loc.file);
    put_number(w, loc.line);
    put_number(w, loc.column);
    put_text(w, loc.node);
    put_text(w, loc.op);
}

static void put_type(Writer *w, const Type *type) {
    put_number(w, type->dtype);
    put_number(w, type->rank);
    for (int i = 0; i < type->rank; i++) put_number(w, type->dims[i]);
}

static void put_mesh(Writer *w, const Mesh *mesh) {
    if (!put_mention(w, SHARED_MESH, mesh)) return;
    put_text(w, mesh->name);
    put_loc(w, mesh->loc);
    put_number(w, mesh->n_dims);
    for (const MeshDim *dim = mesh->dims; dim < mesh->dims + mesh->n_dims; dim++) {
        put_text(w, dim->name);
        put_number(w, dim->size);
        put_ints(w, dim->shares, dim->shares ? dim->size : 0);
    }
    put_ints(w, mesh->devices, mesh->n_devices);
}

static void put_split(Writer *w, Split split) {
    const int64_t facts[] = {split.kind, split.axis, split.outer, split.inner, split.combiner};
    for (int i = 0; i < COUNT_OF(facts); i++) put_number(w, facts[i]);
    const PartRanges *parts = split.parts;
    for (int part = 0; split.kind == SPLIT_LISTED && part < parts->n_parts; part++) {
        put_number(w, parts->first[part + 1] - parts->first[part]);
        for (int i = parts->first[part]; i < parts->first[part + 1]; i++) {
            put_number(w, parts->ranges[i].begin);
            put_number(w, parts->ranges[i].end);
        }
    }
}

static const Layout *first_alike(Writer *w, const Layout *layout) {
    enum { HEAD = 3, PER_SPLIT = 6 };
    int64_t key[HEAD + PER_SPLIT * MAX_MESH_DIMS], *end = key;
    *end++ = (intptr_t)layout->mesh, *end++ = layout->stated_rank, *end++ = layout->star;
    for (const Split *s = layout->splits; s < layout->splits + layout->mesh->n_dims; s++) {
        *end++ = s->kind, *end++ = s->axis, *end++ = s->outer, *end++ = s->inner;
        *end++ = s->combiner, *end++ = (intptr_t)s->parts;
    }
    void **slot = map_slot(w->scratch, &w->layouts, key, (size_t)(end - key) * sizeof *key);
    if (!*slot) *slot = (void *)layout;
    return *slot;
}

static void put_layout(Writer *w, const Layout *layout) {
    if (!put_mention(w, SHARED_LAYOUT, layout ? first_alike(w, layout) : NULL) || !layout) return;
    put_mesh(w, layout->mesh);
    put_number(w, layout->stated_rank);
    put_number(w, layout->star);
    for (int d = 0; d < layout->mesh->n_dims; d++) put_split(w, layout->splits[d]);
}

static void put_tensor(Writer *w, const Tensor *t) {
    put_type(w, &t->type);
    const bool has_elements = t->file || t->data;
    put_number(w, has_elements);
    if (!has_elements) return;
    const int place = w->find_place(w->user, t);
    put_number(w, place);
    if (place >= 0)
        put_number(w, t->file ? t->offset : 0);
    else
        text_append(w->out, t->data, (size_t)type_bytes(&t->type));
}

static void put_named_tensors(Writer *w, const NamedTensors *list) {
    put_number(w, list->n);
    for (int i = 0; i < list->n; i++) {
        put_text(w, list->at[i].name);
        put_tensor(w, &list->at[i].tensor);
    }
}

static void put_attr(Writer *w, const Attr *attr) {
    put_text(w, attr->name);
    put_number(w, attr->kind);
    switch (attr->kind) {
    case ATTR_INT:
    case ATTR_FLOAT: put_number(w, attr->i); break;
    case ATTR_STRING: put_text(w, attr->s); break;
    case ATTR_INTS:
        put_number(w, attr->n);
        for (int i = 0; i < attr->n; i++) put_number(w, attr->ints[i]);
        break;
    case ATTR_FLOATS:
        put_number(w, attr->n);
        text_append(w->out, (const char *)attr->floats, (size_t)attr->n * sizeof(double));
        break;
    case ATTR_STRINGS: put_texts(w, attr->strings, attr->n); break;
    case ATTR_TENSOR: put_tensor(w, attr->tensor); break;
    case ATTR_LAYOUT: put_layout(w, attr->layout); break;
    }
}

/* In a source module, a use may come before the definition. */
static void put_uses(Writer *w, Values values) {
    put_number(w, values.n);
    for (int i = 0; i < values.n; i++) {
        int *mention = values.at[i] ? &w->values[values.at[i]->id] : NULL;
        put_number(w, !mention ? MENTION_NONE : *mention ? *mention : MENTION_NEW);
        if (mention && !*mention) *mention = MENTION_FIRST_KNOWN + w->counts[SHARED_VALUE]++;
    }
}

static void put_definitions(Writer *w, Values values) {
    put_uses(w, values);
    for (int i = 0; i < values.n; i++) {
        put_type(w, &values.at[i]->type);
        put_layout(w, values.at[i]->layout);
        put_text(w, values.at[i]->name);
    }
}

static void put_region(Writer *w, const Region *r);

static void put_node(Writer *w, const Node *n) {
    if (put_mention(w, SHARED_OP, n->op)) put_text(w, n->op->name);
    if (put_mention(w, SHARED_ORIGIN, n->origin)) {
        put_loc(w, n->origin->loc);
        put_texts(w, n->origin->aliases.at, n->origin->aliases.n);
    }
    put_mesh(w, n->mesh);
    const int facts[] = {n->opset, n->fork, n->microbatch, n->order, n->n_attrs};
    for (int i = 0; i < COUNT_OF(facts); i++) put_number(w, facts[i]);
    for (int i = 0; i < n->n_attrs; i++) put_attr(w, &n->attrs[i]);
    put_uses(w, node_inputs(n));
    put_definitions(w, (Values){n->out, n->n_out});
    for (int r = 0; r < n->n_regions; r++) put_region(w, n->regions[r]);
}

static void put_region(Writer *w, const Region *r) {
    put_definitions(w, VALUES_OF(r->args));
    EACH_NODE(n, r) put_node(w, n);
    put_mention(w, SHARED_OP, NULL);
    put_uses(w, VALUES_OF(r->results));
}

void ir_write_binary(const Module *m, PlaceFinder *find_place, void *user, Text *out) {
    Writer writer = {.scratch = arena_child(&m->cx->scratch),
                     .out = out,
                     .find_place = find_place,
                     .user = user};
    Writer *w = &writer;
    w->values = NEW_ARRAY(w->scratch, int, m->n_values);
    put_text(w, m->path);
    put_number(w, m->form);
    put_number(w, m->opset);
    put_number(w, m->language.context_length);
    put_ints(w, m->language.end_tokens.at, m->language.end_tokens.n);
    put_ints(w, m->assignment.at, m->assignment.n);
    put_texts(w, m->symbols.at, m->symbols.n);
    put_named_tensors(w, &m->defaults);
    put_named_tensors(w, &m->wrt);
    put_number(w, m->meshes.n);
    for (int i = 0; i < m->meshes.n; i++) put_mesh(w, m->meshes.at[i]);
    put_number(w, m->funcs.n);
    for (int i = 0; i < m->funcs.n; i++) {
        const Func *f = m->funcs.at[i];
        put_text(w, f->name);
        put_loc(w, f->loc);
        put_texts(w, f->result_names.at, f->result_names.n);
        put_region(w, &f->body);
    }
    arena_reset(w->scratch);
}
