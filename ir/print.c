/* Prints the structure of a module: declarations, functions, regions and nodes. */
#include "ir/printer.h"

static void put(Printer *p, const char *string) { text_put(p->out, string); }

static void print_numbered(Printer *p, const char *before, int64_t number) {
    put(p, before);
    print_int(p->out, number);
}

static void new_line(Printer *p) {
    put(p, "\n");
    for (int i = 0; i < p->depth; i++) put(p, "  ");
}

static int next_serial(Printer *p, const char *name) {
    if (!name) return ++p->n_unnamed;
    void **count = map_slot_name(p->scratch, &p->name_counts, name);
    if (!*count) *count = NEW(p->scratch, int);
    return ++*(int *)*count;
}

/* Values that share a name are %x, %x#2, %x#3; those without one are %#1, %#2. */
static void print_value(Printer *p, const Value *v) {
    if (!v) {
        put(p, "_");
        return;
    }
    int *serial = &p->serials[v->id];
    const char *name = v->name;
    if (!*serial) *serial = next_serial(p, name);
    if (name) print_name(p->out, "%", name);
    if (!name || *serial > 1) print_numbered(p, name ? "#" : "%#", *serial);
}

static void print_values(Printer *p, Value *const *values, int n) {
    for (int i = 0; i < n; i++) {
        if (i) put(p, ", ");
        print_value(p, values[i]);
    }
}

static void print_operands(Printer *p, const Node *n, int count) {
    put(p, "(");
    print_values(p, n->in, count);
    put(p, ")");
}

static bool has_type(const Value *v) {
    return v->type.dtype != DTYPE_UNKNOWN || v->type.rank != RANK_UNKNOWN;
}

/* The layout names its mesh unless that is `implied`. */
static void print_value_type(Printer *p, const Value *v, const Mesh *implied) {
    if (has_type(v) || !v->layout) print_type(p, &v->type);
    if (!v->layout) return;
    if (has_type(v)) put(p, " ");
    print_layout(p->out, v->layout, (int)max_i64(v->type.rank, 0), v->layout->mesh != implied);
}

static void print_argument(Printer *p, const Value *v) {
    print_value(p, v);
    if (!has_type(v) && !v->layout) return;
    put(p, ": ");
    print_value_type(p, v, p->cluster);
}

/* `bound` is NULL, or has an operand for each argument. */
static void print_arguments(Printer *p, const Region *region, Value *const *bound) {
    put(p, " (");
    for (int i = 0; i < region->args.n; i++) {
        if (i) put(p, ", ");
        print_argument(p, region->args.at[i]);
        if (!bound) continue;
        put(p, " = ");
        print_value(p, bound[i]);
    }
    put(p, ")");
}

static void print_optional_string(Printer *p, const char *before, const char *string) {
    put(p, before);
    if (string)
        print_string(p->out, string);
    else
        put(p, "_");
}

static void print_origin(Printer *p, const Origin *origin) {
    print_optional_string(p, " (", origin->loc.file);
    print_numbered(p, ", ", origin->loc.line);
    print_numbered(p, ", ", origin->loc.column);
    print_optional_string(p, ", ", origin->loc.node);
    print_optional_string(p, ", ", origin->loc.op);
    for (int i = 0; i < origin->aliases.n; i++)
        print_optional_string(p, ", ", origin->aliases.at[i]);
    put(p, ")");
}

static void print_shared_origin(Printer *p, const Origin *origin) {
    void **number = map_slot(p->scratch, &p->origins, (const void *)&origin, sizeof(void *));
    bool is_new = !*number;
    if (is_new) *number = COPY_ARRAY(p->scratch, int, &(int){(int)p->origins.n}, 1);
    print_numbered(p, " from ", *(const int *)*number);
    if (is_new) print_origin(p, origin);
}

static void print_declared_at(Printer *p, Loc loc) {
    if (!p->options->origins) return;
    put(p, " from");
    print_origin(p, &(Origin){loc});
}

static void print_attrs(Printer *p, const Node *n) {
    int n_printed = 0;
    for (int i = 0; i < n->n_attrs; i++) {
        if (n->op->syntax == SYNTAX_CALL && same_text(n->attrs[i].name, "callee")) continue;
        put(p, n_printed++ ? ", " : " {");
        print_attr(p, &n->attrs[i]);
    }
    if (n_printed) put(p, "}");
}

static void print_node(Printer *p, const Node *n);

/* `f` is set for a function's body. */
static void print_body(Printer *p, const Region *region, const Func *f) {
    put(p, " {");
    p->depth++;
    EACH_NODE(n, region) print_node(p, n);
    if (region->results.n) new_line(p);
    for (int i = 0; i < region->results.n; i++) {
        const Value *v = region->results.at[i];
        put(p, i ? ", " : f ? "return " : "yield ");
        print_value(p, v);
        const char *output = f && i < f->result_names.n ? f->result_names.at[i] : NULL;
        if (output && !(v->name && same_text(v->name, output)))
            print_optional_string(p, " as ", output);
    }
    p->depth--;
    new_line(p);
    put(p, "}");
}

static void print_plain(Printer *p, const Node *n) {
    if (n->op->syntax == SYNTAX_CALL) print_name(p->out, " @", node_string(n, "callee", ""));
    print_operands(p, n, n->n_in);
    print_attrs(p, n);
    for (int i = 0; i < n->n_regions; i++) {
        print_arguments(p, n->regions[i], NULL);
        print_body(p, n->regions[i], NULL);
    }
}

static void print_structured(Printer *p, const Node *n) {
    const Mesh *enclosing = p->cluster;
    const Region *body = n->regions[0];
    int n_conditions = n->n_in - body->args.n;
    if (n->op->syntax == SYNTAX_CLUSTER) {
        p->cluster = n->mesh;
        print_name(p->out, " @", n->mesh->name);
    }
    if (n_conditions > 0) {
        put(p, " ");
        print_operands(p, n, n_conditions);
    }
    if (body->args.n) print_arguments(p, body, n->in + n_conditions);
    print_body(p, body, NULL);
    if (n->op->syntax == SYNTAX_IF && (n->regions[1]->first || n->regions[1]->results.n)) {
        put(p, " else");
        print_body(p, n->regions[1], NULL);
    }
    print_attrs(p, n);
    p->cluster = enclosing;
}

static void print_result_types(Printer *p, const Node *n) {
    bool any = false;
    for (int i = 0; i < n->n_out; i++) any |= has_type(n->out[i]) || n->out[i]->layout;
    for (int i = 0; any && i < n->n_out; i++) {
        put(p, i ? ", " : " : ");
        print_value_type(p, n->out[i], n->mesh ? n->mesh : p->cluster);
    }
}

static void print_node(Printer *p, const Node *n) {
    new_line(p);
    print_values(p, n->out, n->n_out);
    if (n->n_out) put(p, " = ");
    put(p, n->op->name);
    if (n->op->syntax == SYNTAX_PLAIN || n->op->syntax == SYNTAX_CALL)
        print_plain(p, n);
    else
        print_structured(p, n);
    print_result_types(p, n);
    if (n->mesh && n->op->syntax != SYNTAX_CLUSTER) print_name(p->out, " on @", n->mesh->name);
    if (n->fork) print_numbered(p, " fork ", n->fork);
    if (n->order) print_numbered(p, " order ", n->order);
    /* Core ops mean the same in every opset. */
    if (p->module->form < FORM_TYPED && n->opset != p->module->opset)
        print_numbered(p, " opset ", n->opset);
    if (p->options->origins) print_shared_origin(p, n->origin);
}

static Map index_defaults(Printer *p) {
    Map by_name = {0};
    for (int i = 0; i < p->module->defaults.n; i++) {
        NamedTensor *entry = &p->module->defaults.at[i];
        *map_slot_name(p->scratch, &by_name, entry->name) = &entry->tensor;
    }
    return by_name;
}

static void print_func(Printer *p, const Func *f) {
    Map defaults = same_text(f->name, "main") ? index_defaults(p) : (Map){0};
    p->name_counts = (Map){0};
    p->n_unnamed = 0;
    print_name(p->out, "\nfunc @", f->name);
    put(p, "(");
    for (int i = 0; i < f->body.args.n; i++) {
        const Value *v = f->body.args.at[i];
        if (i) put(p, ", ");
        print_argument(p, v);
        const Tensor *otherwise = v->name ? map_get_name(&defaults, v->name) : NULL;
        if (!otherwise) continue;
        put(p, " = ");
        print_tensor(p, otherwise);
    }
    put(p, ")");
    print_body(p, &f->body, f);
    print_declared_at(p, f->loc);
    put(p, "\n");
}

static void print_ints(Printer *p, const char *before, const int *values, int n) {
    put(p, before);
    for (int i = 0; i < n; i++) print_numbered(p, i ? ", " : " [", values[i]);
    put(p, "]");
}

static void print_mesh(Printer *p, const Mesh *mesh) {
    print_name(p->out, "\nmesh @", mesh->name);
    put(p, " [");
    for (int d = 0; d < mesh->n_dims; d++) {
        if (d) put(p, ", ");
        print_name(p->out, "", mesh->dims[d].name);
        print_numbered(p, "=", mesh->dims[d].size);
        if (mesh->dims[d].shares)
            print_ints(p, " shares", mesh->dims[d].shares, mesh->dims[d].size);
    }
    print_ints(p, "] devices", mesh->devices, mesh->n_devices);
    print_declared_at(p, mesh->loc);
}

void ir_print(const Module *m, const PrintOptions *options, Text *out) {
    static const PrintOptions plain = {0};
    Printer p = {m, options ? options : &plain, out, arena_child(&m->cx->scratch)};
    p.serials = NEW_ARRAY(p.scratch, int, m->n_values);
    print_numbered(&p, "opset ", m->opset);
    if (m->form != FORM_SOURCE) text_printf(out, "\nform %s", form_names[m->form]);
    const LanguageModel *language = &m->language;
    if (language->context_length) print_numbered(&p, "\ncontext_length ", language->context_length);
    if (language->end_tokens.n)
        print_ints(&p, "\nend_tokens", language->end_tokens.at, language->end_tokens.n);
    for (int i = 0; i < m->meshes.n; i++) print_mesh(&p, m->meshes.at[i]);
    if (m->assignment.n) print_ints(&p, "\nassignment", m->assignment.at, m->assignment.n);
    for (int i = 0; i < m->wrt.n; i++) {
        print_name(out, "\ngrad ", m->wrt.at[i].name);
        put(&p, ": ");
        print_type(&p, &m->wrt.at[i].tensor.type);
    }
    put(&p, "\n");
    for (int i = 0; i < m->funcs.n; i++) print_func(&p, m->funcs.at[i]);
    arena_reset(p.scratch);
}
