#include <limits.h>

#include "ir/binary.h"

typedef struct {
    Ctx *cx;
    Arena *scratch;
    Module *module;
    const uint8_t *next, *end;
    PlaceOpener *open_place;
    void *user;
    VEC(void *) shared[N_SHARED_KINDS];
    int n_defined, depth;
} Reader;

static void require(const Reader *r, bool holds) {
    if (!holds) ctx_escape(r->cx, STATUS_REFUSED);
}

static int64_t take_number(Reader *r) {
    uint64_t bits = 0;
    for (int shift = 0;; shift += 7) {
        require(r, r->next < r->end && shift < 64);
        bits |= (uint64_t)(*r->next & 127) << shift;
        if (*r->next++ < 128) return (int64_t)(bits >> 1 ^ -(bits & 1));
    }
}

static int take_int(Reader *r, int64_t least, int64_t most) {
    const int64_t number = take_number(r);
    require(r, number >= least && number <= most && number <= INT_MAX);
    return (int)number;
}

/* Of things that take at least a byte each. */
static int take_count(Reader *r) { return take_int(r, 0, r->end - r->next); }

static const void *take_bytes(Reader *r, int64_t bytes) {
    require(r, bytes <= r->end - r->next);
    r->next += bytes;
    return r->next - bytes;
}

static IntVec take_ints(Reader *r, Arena *a) {
    IntVec ints = {0};
    for (int n = take_count(r); n > 0; n--) PUSH(a, &ints, take_int(r, 0, INT_MAX));
    return ints;
}

/* Sets `thing`, unless it is new. Its contents then follow, and it must be given to `note`. */
static bool is_new(Reader *r, SharedKind kind, void **thing) {
    const int mention = take_int(r, 0, MENTION_FIRST_KNOWN + r->shared[kind].n - 1);
    *thing =
        mention < MENTION_FIRST_KNOWN ? NULL : r->shared[kind].at[mention - MENTION_FIRST_KNOWN];
    return mention == MENTION_NEW;
}

static void *note(Reader *r, SharedKind kind, const void *thing) {
    require(r, thing);
    PUSH(r->scratch, &r->shared[kind], (void *)thing);
    return (void *)thing;
}

static const char *take_optional_text(Reader *r) {
    void *known;
    if (!is_new(r, SHARED_TEXT, &known)) return known;
    const int bytes = take_count(r);
    const char *text = take_bytes(r, bytes);
    require(r, bytes && !text[bytes - 1]);
    return note(r, SHARED_TEXT, text);
}

static const char *take_text(Reader *r) {
    const char *text = take_optional_text(r);
    require(r, text);
    return text;
}

static StringVec take_texts(Reader *r) {
    StringVec texts = {0};
    for (int n = take_count(r); n > 0; n--) PUSH(r->module->arena, &texts, take_text(r));
    return texts;
}

static Loc take_loc(Reader *r) {
    Loc loc = {.file = take_optional_text(r)};
    loc.line = take_int(r, 0, INT_MAX);
    loc.column = take_int(r, 0, INT_MAX);
    loc.node = take_optional_text(r);
    loc.op = take_optional_text(r);
    return loc;
}

static void take_type(Reader *r, Type *type) {
    type->dtype = (DType)take_int(r, DTYPE_UNKNOWN, DTYPE_END - 1);
    type->rank = take_int(r, RANK_UNKNOWN, MAX_RANK);
    for (int i = 0; i < type->rank; i++) type->dims[i] = take_number(r);
}

static const Mesh *take_mesh(Reader *r) {
    void *known;
    if (!is_new(r, SHARED_MESH, &known)) return known;
    const char *name = take_text(r);
    const Loc loc = take_loc(r);
    MeshDim dims[MAX_MESH_DIMS] = {0};
    const int n_dims = take_int(r, 0, MAX_MESH_DIMS);
    for (MeshDim *dim = dims; dim < dims + n_dims; dim++) {
        dim->name = take_text(r);
        dim->size = take_int(r, 1, MAX_DEVICES);
        const IntVec shares = take_ints(r, r->scratch);
        require(r, !shares.n || shares.n == dim->size);
        dim->shares = shares.at;
    }
    const int n_devices = take_count(r);
    int64_t *devices = NEW_ARRAY(r->scratch, int64_t, n_devices);
    for (int i = 0; i < n_devices; i++) devices[i] = take_number(r);
    Mesh *mesh = module_find_mesh(r->module, name);
    if (!mesh)
        require(r,
                !mesh_new(r->module->arena, loc, name, dims, n_dims, devices, n_devices, &mesh) &&
                    !module_add_mesh(r->module, mesh));
    return note(r, SHARED_MESH, mesh);
}

static Split take_split(Reader *r, int n_parts) {
    Split split = {.kind = (SplitKind)take_int(r, SPLIT_WHOLE, SPLIT_LISTED)};
    split.axis = take_int(r, split_has_axis(split) ? 0 : INT_MIN, MAX_RANK - 1);
    split.outer = take_number(r);
    split.inner = take_number(r);
    split.combiner = (Combiner)take_int(r, 0, N_COMBINERS - 1);
    if (split.kind != SPLIT_LISTED) return split;
    RangeVec *lists = NEW_ARRAY(r->scratch, RangeVec, n_parts);
    for (int part = 0; part < n_parts; part++)
        for (int n = take_count(r); n > 0; n--) {
            Range range = {.begin = take_number(r)};
            range.end = take_number(r);
            require(r, range.begin >= 0 && range.begin < range.end && range.end <= MAX_ELEMENTS);
            PUSH(r->scratch, &lists[part], range);
        }
    split.parts = part_ranges_new(r->module->arena, lists, n_parts);
    return split;
}

static const Layout *take_layout(Reader *r) {
    void *known;
    if (!is_new(r, SHARED_LAYOUT, &known)) return known;
    Layout *layout = NEW(r->module->arena, Layout);
    layout->mesh = take_mesh(r);
    require(r, layout->mesh);
    layout->stated_rank = take_int(r, 0, INT_MAX);
    layout->star = take_number(r);
    for (int d = 0; d < layout->mesh->n_dims; d++)
        layout->splits[d] = take_split(r, layout->mesh->dims[d].size);
    return note(r, SHARED_LAYOUT, layout);
}

static void take_tensor(Reader *r, Tensor *t) {
    take_type(r, &t->type);
    if (!take_number(r)) return;
    require(r, type_is_static(&t->type));
    const int place = take_int(r, -1, INT_MAX);
    if (place >= 0) {
        t->offset = take_number(r);
        require(r, r->open_place(r->user, place, t));
        return;
    }
    const int64_t bytes = type_bytes(&t->type);
    t->data = COPY_ARRAY(r->module->arena, char, take_bytes(r, bytes), bytes);
}

static void take_named_tensors(Reader *r, NamedTensors *list) {
    for (int n = take_count(r); n > 0; n--) {
        NamedTensor entry = {.name = take_text(r)};
        take_tensor(r, &entry.tensor);
        PUSH(r->module->arena, list, entry);
    }
}

static void take_attr(Reader *r, Attr *attr) {
    Arena *a = r->module->arena;
    attr->name = take_text(r);
    attr->kind = (AttrKind)take_int(r, 0, CHAR_MAX);
    if (attr->kind == ATTR_INTS || attr->kind == ATTR_FLOATS) attr->n = take_count(r);
    switch (attr->kind) {
    case ATTR_INT:
    case ATTR_FLOAT: attr->i = take_number(r); return;
    case ATTR_STRING: attr->s = take_text(r); return;
    case ATTR_INTS: {
        int64_t *ints = NEW_ARRAY(a, int64_t, attr->n);
        for (int i = 0; i < attr->n; i++) ints[i] = take_number(r);
        attr->ints = ints;
        return;
    }
    case ATTR_FLOATS:
        attr->floats =
            COPY_ARRAY(a, double, take_bytes(r, attr->n * (int64_t)sizeof(double)), attr->n);
        return;
    case ATTR_STRINGS: {
        const StringVec texts = take_texts(r);
        attr->strings = texts.at;
        attr->n = texts.n;
        return;
    }
    case ATTR_TENSOR: {
        Tensor *t = NEW(a, Tensor);
        take_tensor(r, t);
        attr->tensor = t;
        return;
    }
    case ATTR_LAYOUT:
        attr->layout = take_layout(r);
        require(r, attr->layout);
        return;
    }
    require(r, false);
}

static ValueVec take_uses(Reader *r) {
    const int n = take_count(r);
    Value **values = NEW_ARRAY(r->module->arena, Value *, n);
    for (int i = 0; i < n; i++) {
        void *known;
        values[i] = is_new(r, SHARED_VALUE, &known) ? note(r, SHARED_VALUE, value_new(r->module, 0))
                                                    : known;
    }
    return (ValueVec){.at = values, .n = n, .capacity = n};
}

/* The results of `def`, or the arguments of `region`. */
static ValueVec take_definitions(Reader *r, Node *def, Region *region) {
    const ValueVec values = take_uses(r);
    for (int i = 0; i < values.n; i++) {
        Value *v = values.at[i];
        require(r, v && !v->def && !v->region);
        v->def = def, v->region = region, v->index = i;
        take_type(r, &v->type);
        v->layout = take_layout(r);
        v->name = take_optional_text(r);
    }
    r->n_defined += values.n;
    return values;
}

static const Origin *take_origin(Reader *r) {
    void *known;
    if (!is_new(r, SHARED_ORIGIN, &known)) return known;
    Origin *origin = NEW(r->module->arena, Origin);
    origin->loc = take_loc(r);
    origin->aliases = take_texts(r);
    return note(r, SHARED_ORIGIN, origin);
}

static const OpDef *take_op(Reader *r) {
    void *known;
    if (!is_new(r, SHARED_OP, &known)) return known;
    return note(r, SHARED_OP, op_list_find(r->module->ops, take_text(r)));
}

static void take_region(Reader *r, Region *region);

static Node *take_node(Reader *r, const OpDef *op) {
    Node *n = node_new(r->module, op, take_origin(r), NO_VALUES, NO_ATTRS, 0);
    require(r, n->origin);
    n->mesh = take_mesh(r);
    int *const facts[] = {&n->opset, &n->fork, &n->microbatch, &n->order};
    for (int i = 0; i < COUNT_OF(facts); i++) *facts[i] = take_int(r, 0, INT_MAX);
    n->n_attrs = take_count(r);
    n->attrs = NEW_ARRAY(r->module->arena, Attr, n->n_attrs);
    for (int i = 0; i < n->n_attrs; i++) take_attr(r, &n->attrs[i]);
    const ValueVec in = take_uses(r), out = take_definitions(r, n, NULL);
    n->in = in.at, n->n_in = in.n;
    n->out = out.at, n->n_out = out.n;
    for (int i = 0; i < n->n_regions; i++) take_region(r, n->regions[i]);
    return n;
}

static void take_region(Reader *r, Region *region) {
    require(r, r->depth++ <= MAX_NESTING);
    region->args = take_definitions(r, NULL, region);
    for (const OpDef *op; (op = take_op(r));) node_insert(region, NULL, take_node(r, op));
    region->results = take_uses(r);
    r->depth--;
}

static Status take_module(Ctx *cx, void *reader) {
    (void)cx;
    Reader *r = reader;
    Module *m = r->module;
    m->path = take_optional_text(r);
    m->form = (Form)take_int(r, FORM_SOURCE, FORM_LOWERED);
    m->opset = take_int(r, 0, INT_MAX);
    m->language.context_length = take_number(r);
    m->language.end_tokens = take_ints(r, m->arena);
    m->assignment = take_ints(r, m->arena);
    for (int n = take_count(r); n > 0; n--) module_symbol_dim(m, take_text(r));
    take_named_tensors(r, &m->defaults);
    take_named_tensors(r, &m->wrt);
    for (int n = take_count(r); n > 0; n--) take_mesh(r);
    for (int n = take_count(r); n > 0; n--) {
        const char *name = take_text(r);
        Func *f = NULL;
        TRY(module_add_func(m, name, take_loc(r), &f));
        f->result_names = take_texts(r);
        take_region(r, &f->body);
    }
    require(r, r->next == r->end && r->n_defined == m->n_values && module_main(m));
    return STATUS_OK;
}

Module *ir_read_binary(Ctx *cx, const OpList *ops, const void *bytes, size_t length,
                       PlaceOpener *open_place, void *user) {
    Reader r = {.cx = cx,
                .scratch = arena_child(&cx->scratch),
                .module = module_new(cx, ops, NULL),
                .next = bytes,
                .end = (const uint8_t *)bytes + length,
                .open_place = open_place,
                .user = user};
    const Status status = ctx_guard(cx, take_module, &r);
    arena_reset(r.scratch);
    if (status == STATUS_FAILED) ctx_escape(cx, status); /* Out of memory. */
    return status == STATUS_OK ? r.module : NULL;
}
