/* The later module is first rewritten in place, so that its dimensions, meshes and names mean the
 * right thing in the earlier one. Then it is copied over. Nodes keep their opset and origin. */
#include "ir/append.h"

#include "base/names.h"

typedef struct {
    Module *module, *next;
    Arena *scratch;
    Value **sources;     /* By argument of next's @main: what it joins, or NULL. */
    int64_t *dims;       /* By next's symbol: what it becomes. */
    const Mesh **meshes; /* By the index of next's mesh: what it becomes. */
} Joint;

static Region *body_of(const Module *m) { return &module_main(m)->body; }

static void list_region_values(Arena *a, const Region *r, ValueVec *out) {
    for (int i = 0; i < r->args.n; i++) PUSH(a, out, r->args.at[i]);
    EACH_NODE(n, r) {
        for (int i = 0; i < n->n_out; i++) PUSH(a, out, n->out[i]);
        for (int i = 0; i < n->n_regions; i++) list_region_values(a, n->regions[i], out);
    }
}

static ValueVec all_values(Arena *a, const Module *m) {
    ValueVec values = {0};
    for (int f = 0; f < m->funcs.n; f++) list_region_values(a, &m->funcs.at[f]->body, &values);
    return values;
}

static NodeVec all_nodes(Arena *a, const Module *m) {
    NodeVec nodes = {0};
    for (int f = 0; f < m->funcs.n; f++)
        EACH_NESTED_NODE(n, &m->funcs.at[f]->body) PUSH(a, &nodes, n);
    return nodes;
}

/* ---- Inputs */

static void offer_outputs(Joined *j) {
    Arena *a = j->module->arena;
    const Func *entry = module_main(j->module);
    for (int i = 0; i < entry->result_names.n; i++) {
        void **slot = map_slot_name(a, &j->outputs, entry->result_names.at[i]);
        if (!*slot) PUSH(a, &j->output_names, entry->result_names.at[i]);
        *slot = entry->body.results.at[i];
    }
}

static Status refuse_unjoined(const Joined *j, const Joint *t) {
    const ValueVec *args = &body_of(t->next)->args;
    Text names = {.arena = t->scratch};
    for (int i = 0; i < j->output_names.n; i++)
        text_printf(&names, "%s\"%s\"", i ? ", " : "", j->output_names.at[i]);
    const char *hint = "";
    for (int i = 0; i < args->n && !*hint; i++) {
        Nearest nearest = {.typed = args->at[i]->name};
        for (int k = 0; !t->sources[i] && k < j->output_names.n; k++)
            nearest_offer(&nearest, j->output_names.at[k]);
        hint = nearest_hint(t->scratch, &nearest);
    }
    return REFUSE(t->module->cx, module_main(t->next)->loc,
                  "none of its inputs is named after an output of %s, which gives %s%s",
                  t->module->path, names.length ? names.data : "none", hint);
}

static Status find_sources(const Joined *j, Joint *t) {
    const ValueVec *args = &body_of(t->next)->args, *earlier = &body_of(t->module)->args;
    Map inputs = {0};
    for (int i = 0; i < earlier->n; i++)
        *map_slot_name(t->scratch, &inputs, earlier->at[i]->name) = earlier->at[i];
    t->sources = NEW_ARRAY(t->scratch, Value *, args->n);
    bool takes_an_output = false;
    for (int i = 0; i < args->n; i++) {
        const char *name = args->at[i]->name;
        t->sources[i] = map_get_name(&j->outputs, name);
        takes_an_output |= t->sources[i] != NULL;
        /* Some exporters list every weight as an input. Such weights are not joined by name. */
        bool two_weights = named_tensor_find(&t->next->defaults, name) &&
                           named_tensor_find(&t->module->defaults, name);
        if (!t->sources[i] && !two_weights) t->sources[i] = map_get_name(&inputs, name);
    }
    return takes_an_output ? STATUS_OK : refuse_unjoined(j, t);
}

/* ---- Dimensions and meshes */

/* A symbol of a joined input takes that value's dimension. One that only a new input has keeps its
 * name. Any other becomes unknown, since nothing could bind it. */
static void match_symbols(Joint *t) {
    const ValueVec *args = &body_of(t->next)->args;
    t->dims = NEW_ARRAY(t->scratch, int64_t, t->next->symbols.n);
    for (int s = 0; s < t->next->symbols.n; s++) t->dims[s] = DIM_UNKNOWN;
    for (int further = 0; further <= 1; further++)
        for (int i = 0; i < args->n; i++) {
            const Type *type = &args->at[i]->type;
            const Value *source = t->sources[i];
            if (further != !source || (source && source->type.rank != type->rank)) continue;
            for (int d = 0; d < type->rank; d++) {
                int s = symbol_of_dim(type->dims[d]);
                if (s < 0 || t->dims[s] != DIM_UNKNOWN) continue;
                t->dims[s] = source ? source->type.dims[d]
                                    : module_symbol_dim(t->module, t->next->symbols.at[s]);
            }
        }
}

/* `name`, with the stem of `path` in front as often as it takes for neither map to have it. */
static const char *free_name(Arena *a, const char *path, const char *name, const Map *earlier,
                             const Map *later) {
    const char *stem = basename(path), *dot = strrchr(stem, '.');
    int length = (int)(dot ? (size_t)(dot - stem) : strlen(stem));
    do name = arena_printf(a, "%.*s/%s", length, stem, name);
    while (map_get_name(earlier, name) || map_get_name(later, name));
    return name;
}

/* For a name of the later module. */
static const char *unclashed(const Joint *t, const char *name, const Map *earlier,
                             const Map *later) {
    if (!map_get_name(earlier, name)) return name;
    return free_name(t->module->arena, t->next->path, name, earlier, later);
}

static bool is_same_grid(const Mesh *a, const Mesh *b) {
    if (a->n_dims != b->n_dims) return false;
    for (int d = 0; d < a->n_dims; d++)
        if (!dims_deal_alike(&a->dims[d], &b->dims[d]) ||
            !same_text(a->dims[d].name, b->dims[d].name))
            return false;
    return memcmp(a->devices, b->devices, (size_t)a->n_devices * sizeof *a->devices) == 0;
}

static Status match_meshes(Joint *t) {
    Module *m = t->module, *next = t->next;
    t->meshes = NEW_ARRAY(t->scratch, const Mesh *, next->meshes.n);
    for (int i = 0; i < next->meshes.n; i++) {
        const Mesh *mesh = next->meshes.at[i];
        t->meshes[i] = module_find_mesh(m, mesh->name);
        if (t->meshes[i] && is_same_grid(t->meshes[i], mesh)) continue;
        Mesh *copy = COPY_ARRAY(m->arena, Mesh, mesh, 1);
        copy->name = unclashed(t, mesh->name, &m->meshes_by_name, &next->meshes_by_name);
        t->meshes[i] = copy;
        TRY(module_add_mesh(m, copy));
    }
    if (m->assignment.n == 0) m->assignment = next->assignment;
    if (next->assignment.n == 0 ||
        (next->assignment.n == m->assignment.n &&
         memcmp(m->assignment.at, next->assignment.at, (size_t)m->assignment.n * sizeof(int)) == 0))
        return STATUS_OK;
    return REFUSE(m->cx, FILE_LOC(next->path),
                  "its assignment of devices to ranks is not that of %s; leave one out", m->path);
}

static const Layout *moved_layout(const Joint *t, const Layout *layout) {
    Layout *copy = COPY_ARRAY(t->module->arena, Layout, layout, 1);
    copy->mesh = t->meshes[layout->mesh->index];
    return copy;
}

static void move_dims_and_meshes(const Joint *t) {
    ValueVec values = all_values(t->scratch, t->next);
    for (int i = 0; i < values.n; i++) {
        Value *v = values.at[i];
        for (int d = 0; d < v->type.rank; d++)
            if (symbol_of_dim(v->type.dims[d]) >= 0)
                v->type.dims[d] = t->dims[symbol_of_dim(v->type.dims[d])];
        if (v->layout) v->layout = moved_layout(t, v->layout);
    }
    NodeVec nodes = all_nodes(t->scratch, t->next);
    for (int i = 0; i < nodes.n; i++) {
        Node *n = nodes.at[i];
        if (n->mesh) n->mesh = t->meshes[n->mesh->index];
        for (Attr *attr = n->attrs; attr < n->attrs + n->n_attrs; attr++)
            if (attr->kind == ATTR_LAYOUT) attr->layout = moved_layout(t, attr->layout);
    }
}

/* ---- Names */

static Map names_of(Arena *a, ValueVec values) {
    Map names = {0};
    for (int i = 0; i < values.n; i++)
        if (values.at[i]->name) *map_slot_name(a, &names, values.at[i]->name) = values.at[i];
    return names;
}

/* What a value of next's @main joins; NULL if it is no joined input. */
static Value *source_of(const Joint *t, const Value *v) {
    return v->region == body_of(t->next) ? t->sources[v->index] : NULL;
}

/* The outputs and further inputs of the later graph keep their names, and so do the earlier
 * inputs. In any other clash the later value is renamed. */
static void rename_values(const Joint *t) {
    Arena *a = t->module->arena;
    const Func *entry = module_main(t->next);
    ValueVec earlier = all_values(t->scratch, t->module), later = all_values(t->scratch, t->next);
    Map earlier_names = names_of(t->scratch, earlier), later_names = names_of(t->scratch, later);
    Map kept = {0};
    for (int i = 0; i < entry->body.args.n; i++) {
        Value *arg = entry->body.args.at[i];
        NamedTensor *weight = named_tensor_find(&t->next->defaults, arg->name);
        if (t->sources[i]) continue;
        if (weight)
            weight->name = arg->name = unclashed(t, arg->name, &earlier_names, &later_names);
        *map_slot_name(t->scratch, &kept, arg->name) = arg;
    }
    for (int i = 0; i < entry->result_names.n; i++) {
        Value *v = entry->body.results.at[i];
        *map_slot_name(t->scratch, &kept, entry->result_names.at[i]) =
            source_of(t, v) ? source_of(t, v) : v;
    }
    for (int i = 0; i < earlier.n; i++) {
        Value *v = earlier.at[i], *owner = v->name ? map_get_name(&kept, v->name) : NULL;
        if (owner && owner != v && v->def)
            v->name = free_name(a, node_loc(v->def).file ? node_loc(v->def).file : t->module->path,
                                v->name, &earlier_names, &later_names);
    }
    for (int i = 0; i < later.n; i++) {
        Value *v = later.at[i];
        if (v->name && v->region != &entry->body && map_get_name(&kept, v->name) != v)
            v->name = unclashed(t, v->name, &earlier_names, &later_names);
    }
}

static Map keys_of(Arena *a, NodeVec nodes) {
    Map keys = {0};
    for (int i = 0; i < nodes.n; i++)
        if (node_attr(nodes.at[i], "key"))
            *map_slot_name(a, &keys, node_string(nodes.at[i], "key", "")) = nodes.at[i];
    return keys;
}

static void rename_attr(const Joint *t, Node *n, const char *attr, const Map *earlier,
                        const Map *later) {
    if (!node_attr(n, attr)) return;
    const char *name = unclashed(t, node_string(n, attr, ""), earlier, later);
    node_set_attr(t->module->arena, n, STRING_ATTR(attr, name));
}

static void rename_keys_and_functions(const Joint *t) {
    const Map *earlier_funcs = &t->module->funcs_by_name, *later_funcs = &t->next->funcs_by_name;
    NodeVec nodes = all_nodes(t->scratch, t->next);
    Map earlier_keys = keys_of(t->scratch, all_nodes(t->scratch, t->module));
    Map later_keys = keys_of(t->scratch, nodes);
    for (int i = 0; i < nodes.n; i++) {
        rename_attr(t, nodes.at[i], "key", &earlier_keys, &later_keys);
        rename_attr(t, nodes.at[i], "callee", earlier_funcs, later_funcs);
    }
    for (int i = 0; i < t->next->funcs.n; i++) {
        Func *f = t->next->funcs.at[i];
        f->name = unclashed(t, f->name, earlier_funcs, later_funcs);
    }
}

/* ---- Copying */

/* An Identity stands for the argument, so that lowering checks the type that it declares. */
static void join_argument(const Joint *t, Value *arg, Value *source, Node *before) {
    Module *m = t->module;
    Loc loc = module_main(t->next)->loc;
    loc.op = arena_printf(m->arena, "the input \"%s\"", arg->name);
    Node *n = node_new(m, op_list_find(m->ops, "Identity"), origin_new(m, loc), VALUES(source),
                       NO_ATTRS, 0);
    arg->region = NULL;
    arg->name = NULL;
    node_adopt_result(m, n, arg);
    node_insert(body_of(m), before, n);
}

static void copy_main(const Joint *t, Cloner *cloner) {
    Func *to = module_main(t->module);
    const Func *from = module_main(t->next);
    Region *body = &to->body;
    const Node *last = body->last;
    int n_args = body->args.n;
    body->results.n = 0;
    clone_region(cloner, &from->body, body);
    Node *first = last ? last->next : body->first;
    body->args.n = n_args;
    for (int i = 0; i < from->body.args.n; i++) {
        Value *arg = cloner_get(cloner, from->body.args.at[i]);
        const NamedTensor *fallback = named_tensor_find(&t->next->defaults, arg->name);
        if (t->sources[i]) {
            join_argument(t, arg, t->sources[i], first);
            continue;
        }
        arg->index = body->args.n;
        PUSH(t->module->arena, &body->args, arg);
        if (fallback) PUSH(t->module->arena, &t->module->defaults, *fallback);
    }
    for (int i = 0; i < body->results.n; i++)
        if (source_of(t, from->body.results.at[i]))
            body->results.at[i] = source_of(t, from->body.results.at[i]);
    to->result_names = from->result_names;
}

static Status copy_functions(const Joint *t) {
    Cloner cloner = {.module = t->module, .arena = t->scratch};
    for (int i = 0; i < t->next->funcs.n; i++) {
        const Func *from = t->next->funcs.at[i];
        if (from == module_main(t->next)) continue;
        Func *to = NULL;
        TRY(module_add_func(t->module, from->name, from->loc, &to));
        clone_region(&cloner, &from->body, &to->body);
    }
    copy_main(t, &cloner);
    return STATUS_OK;
}

static Status refuse_unless_source(const Module *m) {
    if (m->form == FORM_SOURCE) return STATUS_OK;
    return REFUSE(m->cx, FILE_LOC(m->path),
                  "is partly lowered, so it cannot be joined; give the program that it came from");
}

Status module_append(Joined *j, Module *next) {
    Module *m = j->module;
    TRY(refuse_unless_source(m));
    TRY(refuse_unless_source(next));
    Joint t = {m, next, arena_child(m->arena)};
    offer_outputs(j);
    TRY(find_sources(j, &t));
    match_symbols(&t);
    TRY(match_meshes(&t));
    move_dims_and_meshes(&t);
    rename_values(&t);
    rename_keys_and_functions(&t);
    TRY(copy_functions(&t));
    arena_reset(t.scratch);
    m->path = arena_printf(m->arena, "%s + %s", m->path, next->path);
    return STATUS_OK;
}
