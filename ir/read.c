/* Reads the structure of a .meshir text: declarations, functions, regions and nodes. The grammar
 * is in docs/language.md. What a program may mean is left to the verifier. */
#include <limits.h>

#include "base/names.h"
#include "ir/reader.h"
#include "ir/verify.h"

enum { MAX_LISTED_OPS = 50 };

static void read_body(Reader *r, Scope scope, Region *region, Func *f);

/* A suffix stands on the line of what it follows; on the next, `fork` would begin an op. */
static bool accept_suffix(Lexer *l, const char *word) {
    return !l->token.starts_line && accept_word(l, word);
}

static const char *read_optional_string(Reader *r) {
    if (accept_word(&r->lexer, "_")) return NULL;
    Token t = expect_token(&r->lexer, TOKEN_STRING, "a string or `_`");
    return intern(r, &t);
}

/* `("file", line, column, "node", "op", "alias", ...)` */
static Origin read_origin(Reader *r) {
    Lexer *l = &r->lexer;
    Origin origin = {0};
    expect_mark(l, '(');
    for (int i = 0; list_continues(l, i, ')'); i++) {
        switch (i) {
        case 0: origin.loc.file = read_optional_string(r); break;
        case 1: origin.loc.line = (int)expect_int(l, "a line", 0, INT_MAX); break;
        case 2: origin.loc.column = (int)expect_int(l, "a column", 0, INT_MAX); break;
        case 3: origin.loc.node = read_optional_string(r); break;
        case 4: origin.loc.op = read_optional_string(r); break;
        default: {
            Token alias = expect_token(l, TOKEN_STRING, "an alias in quotes");
            PUSH(r->module->arena, &origin.aliases, intern(r, &alias));
        }
        }
    }
    return origin;
}

/* `3 (...)` where origin 3 first appears, then just `3`. */
static const Origin *read_shared_origin(Reader *r) {
    Lexer *l = &r->lexer;
    const Token start = l->token;
    int number = (int)expect_int(l, "an origin's number", 0, INT_MAX);
    void **slot = map_slot(r->scratch, &r->origins, &number, sizeof number);
    if (at_mark(l, '(')) {
        Origin origin = read_origin(r);
        *slot = COPY_ARRAY(r->module->arena, Origin, &origin, 1);
    }
    if (!*slot) FAIL_AT(l, &start, "origin %d is not stated above", number);
    return *slot;
}

static void read_suffixes(Reader *r, Node *n) {
    Lexer *l = &r->lexer;
    while (l->token.kind == TOKEN_WORD) {
        if (n->op->syntax != SYNTAX_CLUSTER && accept_suffix(l, "on"))
            n->mesh = read_mesh_name(r);
        else if (accept_suffix(l, "fork"))
            n->fork = (int)expect_int(l, "a fork's number", 0, MAX_NODES);
        else if (accept_suffix(l, "order"))
            n->order = (int)expect_int(l, "a place in the order", 0, INT_MAX);
        else if (accept_suffix(l, "opset"))
            n->opset = (int)expect_int(l, "an opset", 1, OPSET_NEWEST);
        else if (accept_suffix(l, "from"))
            n->origin = read_shared_origin(r);
        else
            return;
    }
}

/* `: type <layout>, ...` and the suffixes, whose `on` gives the layouts their mesh. */
static void read_node_end(Reader *r, Node *n) {
    Lexer *l = &r->lexer;
    const Token colon = l->token;
    r->result_layouts.n = 0;
    for (bool more = accept_mark(l, ':'); more; more = accept_mark(l, ',')) {
        Type spare;
        LayoutText layout;
        int i = r->result_layouts.n;
        read_value_type(r, i < n->n_out ? &n->out[i]->type : &spare, &layout);
        PUSH(r->scratch, &r->result_layouts, layout);
    }
    int n_types = r->result_layouts.n;
    if (n_types && n_types != n->n_out)
        FAIL_AT(l, &colon, "%d type%s for %d result%s; give one for each, `?` if it is unknown",
                n_types, plural(n_types), n->n_out, plural(n->n_out));
    read_suffixes(r, n);
    for (int i = 0; i < n_types; i++)
        n->out[i]->layout = resolve_layout(r, &r->result_layouts.at[i],
                                           n->mesh ? n->mesh : r->cluster, &n->out[i]->type);
}

/* `%name: type <layout>` */
static Value *read_argument(Reader *r, Region *region, Mention *name) {
    *name = read_mention(r);
    Value *v = region_add_arg(r->module, region, &UNKNOWN_TYPE, NULL);
    if (accept_mark(&r->lexer, ':')) {
        LayoutText layout;
        read_value_type(r, &v->type, &layout);
        v->layout = resolve_layout(r, &layout, r->cluster, &v->type);
    }
    return v;
}

/* `(%a: type, ...)`, or if `bound`, `(%a: type = %operand, ...)`. The names are defined later,
 * by read_region, since the operands belong to the enclosing scope. */
static void read_arguments(Reader *r, Region *region, bool bound) {
    Lexer *l = &r->lexer;
    expect_mark(l, '(');
    for (int i = 0; list_continues(l, i, ')'); i++) {
        Mention name;
        read_argument(r, region, &name);
        PUSH(r->scratch, &r->arguments, name);
        if (!bound) continue;
        expect_mark(l, '=');
        PUSH(r->scratch, &r->operands, read_mention(r));
    }
}

static void read_region(Reader *r, Region *region) {
    if (++r->depth > MAX_NESTING)
        FAIL_AT(&r->lexer, &r->lexer.token, "regions nest deeper than the limit of %d",
                MAX_NESTING);
    Scope scope = scope_open(r);
    for (int i = 0; i < r->arguments.n; i++)
        scope_define(r, &r->arguments.at[i], region->args.at[i]);
    r->arguments.n = 0;
    read_body(r, scope, region, NULL);
    r->depth--;
}

static void read_operands(Reader *r) {
    Lexer *l = &r->lexer;
    expect_mark(l, '(');
    for (int i = 0; list_continues(l, i, ')'); i++)
        PUSH(r->scratch, &r->operands, accept_word(l, "_") ? (Mention){0} : read_mention(r));
}

/* Hands the mentions that were just read to the current scope, which will fill the array. */
static Value **take_operands(Reader *r, int *count) {
    Value **values = NEW_ARRAY(r->module->arena, Value *, r->operands.n);
    for (int i = 0; i < r->operands.n; i++) scope_use(r, r->operands.at[i], &values[i]);
    *count = r->operands.n;
    r->operands.n = 0;
    return values;
}

/* Gives the node its attributes: those in r->attrs, and any that follow. */
static void read_node_attrs(Reader *r, Node *n) {
    if (at_mark(&r->lexer, '{')) read_attrs(r, n->op);
    n->attrs = COPY_ARRAY(r->module->arena, Attr, r->attrs.at, r->attrs.n);
    n->n_attrs = r->attrs.n;
    r->attrs.n = 0;
}

static void read_plain(Reader *r, Node *n) {
    if (n->op->syntax == SYNTAX_CALL) {
        Token callee = expect_token(&r->lexer, TOKEN_GLOBAL, "a function such as @f");
        PUSH(r->scratch, &r->attrs, STRING_ATTR("callee", intern(r, &callee)));
    }
    read_operands(r);
    n->in = take_operands(r, &n->n_in);
    read_node_attrs(r, n);
    for (int i = 0; i < n->n_regions; i++) {
        if (!at_mark(&r->lexer, '('))
            fail_expected(&r->lexer, "a region, as in (%a: f32[2]) {...}");
        read_arguments(r, n->regions[i], false);
        read_region(r, n->regions[i]);
    }
}

static void read_structured(Reader *r, Node *n) {
    Lexer *l = &r->lexer;
    Syntax syntax = n->op->syntax;
    const Mesh *enclosing = r->cluster;
    if (syntax == SYNTAX_CLUSTER) {
        if (l->token.kind != TOKEN_GLOBAL)
            FAIL_AT(l, &l->token, "this %s has no mesh; name one, as in `%s @a {`", n->op->name,
                    n->op->name);
        r->cluster = n->mesh = read_mesh_name(r);
    }
    if (syntax == SYNTAX_IF || syntax == SYNTAX_WHILE) read_operands(r);
    if ((syntax == SYNTAX_CLUSTER || syntax == SYNTAX_WHILE) && at_mark(l, '('))
        read_arguments(r, n->regions[0], true);
    n->in = take_operands(r, &n->n_in);
    read_region(r, n->regions[0]);
    if (syntax == SYNTAX_IF && accept_word(l, "else")) read_region(r, n->regions[1]);
    read_node_attrs(r, n);
    r->cluster = enclosing;
}

/* Reading goes on past an unknown op, so that one message can list them all. */
static const OpDef *find_op(Reader *r, const Token *name) {
    static const OpDef unknown = {"?"};
    const char *text = intern(r, name);
    const OpDef *op = op_list_find(r->module->ops, text);
    if (op) return op;
    for (int i = 0; i < r->unknown_ops.n; i++)
        if (token_is(&r->unknown_ops.at[i], text)) return &unknown;
    if (r->unknown_ops.n < MAX_LISTED_OPS) PUSH(r->scratch, &r->unknown_ops, *name);
    return &unknown;
}

static Status refuse_unknown_ops(Reader *r) {
    const OpList *ops = r->module->ops;
    bool several = r->unknown_ops.n > 1;
    Text list = {.arena = r->scratch};
    for (int i = 0; i < r->unknown_ops.n; i++) {
        const Token *t = &r->unknown_ops.at[i];
        Nearest nearest = {.typed = intern(r, t)};
        for (int k = 0; k < ops->n; k++)
            if (!(ops->at[k]->flags & OP_LOWERED)) nearest_offer(&nearest, ops->at[k]->name);
        nearest_offer(&nearest, "return");
        nearest_offer(&nearest, "yield");
        if (several) text_printf(&list, "\n  line %d:", t->line);
        text_printf(&list, " %.100s%s", nearest.typed, nearest_hint(r->scratch, &nearest));
    }
    return REFUSE(r->module->cx, token_loc(&r->lexer, &r->unknown_ops.at[0]), "unknown op%s%s",
                  several ? "s:" : "", list.data);
}

static void read_node(Reader *r, Region *region) {
    Lexer *l = &r->lexer;
    Loc loc = token_loc(l, &l->token);
    if (r->module->n_nodes == MAX_NODES)
        FAIL_AT(l, &l->token, "a program has at most %d ops", MAX_NODES);
    r->results.n = 0;
    if (l->token.kind == TOKEN_VALUE) {
        do PUSH(r->scratch, &r->results, read_mention(r));
        while (accept_mark(l, ','));
        expect_mark(l, '=');
    }
    Token name = expect_token(l, TOKEN_WORD, r->results.n ? "an op" : "an op or `}`");
    int n_unknown = r->unknown_ops.n;
    const OpDef *op = find_op(r, &name);
    if (r->unknown_ops.n > n_unknown && !at_mark(l, '(')) must(r, refuse_unknown_ops(r));
    loc.op = op->name;
    Node *n = node_new(r->module, op, NULL, NO_VALUES, NO_ATTRS, r->results.n);
    node_insert(region, NULL, n);
    for (int i = 0; i < n->n_out; i++) scope_define(r, &r->results.at[i], n->out[i]);
    if (op->syntax == SYNTAX_PLAIN || op->syntax == SYNTAX_CALL)
        read_plain(r, n);
    else
        read_structured(r, n);
    read_node_end(r, n);
    if (!n->origin) n->origin = origin_new(r->module, loc);
}

static const char *read_output_name(Reader *r, const Name *value) {
    Lexer *l = &r->lexer;
    if (value->text && !at_word(l, "as")) return value->text;
    if (!accept_word(l, "as")) fail_expected(l, "`as` and a name for this output");
    Token name = expect_name(l, "the output's name");
    return intern(r, &name);
}

static void read_results(Reader *r, Region *region, Func *f) {
    Lexer *l = &r->lexer;
    bool outputs = f && same_text(f->name, "main");
    for (bool more = !at_mark(l, '}'); more; more = accept_mark(l, ',')) {
        Mention m = read_mention(r);
        PUSH(r->scratch, &r->operands, m);
        if (outputs) PUSH(r->module->arena, &f->result_names, read_output_name(r, m.name));
    }
    region->results.at = take_operands(r, &region->results.n);
    region->results.capacity = region->results.n;
}

/* `{ nodes yield ... }`; `f` is set for a function's body, which returns instead. */
static void read_body(Reader *r, Scope scope, Region *region, Func *f) {
    Lexer *l = &r->lexer;
    const char *terminator = f ? "return" : "yield";
    expect_mark(l, '{');
    while (!at_mark(l, '}') && !at_word(l, "yield") && !at_word(l, "return")) read_node(r, region);
    if (accept_word(l, terminator))
        read_results(r, region, f);
    else if (!at_mark(l, '}'))
        FAIL_AT(l, &l->token, "a %s ends with `%s`", f ? "function" : "region", terminator);
    if (!accept_mark(l, '}'))
        fail_expected(l, arena_printf(r->scratch, "`}` after `%s`", terminator));
    scope_close(r, scope, region);
}

static void read_func(Reader *r) {
    Lexer *l = &r->lexer;
    Module *m = r->module;
    Token name = expect_token(l, TOKEN_GLOBAL, "a function's name such as @main");
    Func *f = NULL;
    must(r, module_add_func(m, intern(r, &name), token_loc(l, &name), &f));
    Scope scope = scope_open(r);
    expect_mark(l, '(');
    for (int i = 0; list_continues(l, i, ')'); i++) {
        Mention argument;
        Value *v = read_argument(r, &f->body, &argument);
        scope_define(r, &argument, v);
        if (v->name && same_text(f->name, "main") && accept_mark(l, '='))
            PUSH(m->arena, &m->defaults, ((NamedTensor){v->name, *read_tensor(r)}));
    }
    read_body(r, scope, &f->body, f);
    if (accept_suffix(l, "from")) f->loc = read_origin(r).loc;
}

/* `x=2`, or `x=2 shares [3, 1]` */
static MeshDim read_mesh_dim(Reader *r) {
    Lexer *l = &r->lexer;
    Token name = expect_name(l, "a dimension such as x=2");
    expect_mark(l, '=');
    MeshDim dim = {.name = intern(r, &name), .size = (int)expect_int(l, "a size", 1, MAX_DEVICES)};
    if (!accept_word(l, "shares")) return dim;
    IntVec shares = {0};
    expect_mark(l, '[');
    while (list_continues(l, shares.n, ']'))
        PUSH(r->scratch, &shares, (int)expect_int(l, "a share", 1, MAX_SHARE));
    if (shares.n != dim.size)
        must(r, REFUSE(r->module->cx, token_loc(l, &name),
                       "dimension \"%s\" has size %d, but lists %d share%s", dim.name, dim.size,
                       shares.n, plural(shares.n)));
    dim.shares = shares.at;
    return dim;
}

/* `mesh @a [x=2, y=3] devices [0, 1, 2, 3, 4, 5]` */
static void read_mesh(Reader *r) {
    Lexer *l = &r->lexer;
    Token name = expect_token(l, TOKEN_GLOBAL, "a mesh's name such as @a");
    VEC(MeshDim) dims = {0};
    VEC(int64_t) devices = {0};
    expect_mark(l, '[');
    while (list_continues(l, dims.n, ']')) PUSH(r->scratch, &dims, read_mesh_dim(r));
    if (!accept_word(l, "devices")) fail_expected(l, "`devices`");
    expect_mark(l, '[');
    while (list_continues(l, devices.n, ']'))
        PUSH(r->scratch, &devices, expect_int(l, "a device", 0, MAX_DEVICES - 1));
    Loc loc = accept_suffix(l, "from") ? read_origin(r).loc : token_loc(l, &name);
    Mesh *mesh = NULL;
    must(r, mesh_new(r->module->arena, loc, intern(r, &name), dims.at, dims.n, devices.at,
                     devices.n, &mesh));
    must(r, module_add_mesh(r->module, mesh));
}

static void read_assignment(Reader *r) {
    Lexer *l = &r->lexer;
    Module *m = r->module;
    const Token start = l->token;
    if (m->assignment.n) FAIL_AT(l, &start, "there is already an assignment");
    expect_mark(l, '[');
    bool *taken = NEW_ARRAY(r->scratch, bool, MAX_DEVICES);
    while (list_continues(l, m->assignment.n, ']')) {
        const Token token = l->token;
        int rank = (int)expect_int(l, "a rank", 0, MAX_DEVICES - 1);
        if (taken[rank])
            FAIL_AT(l, &token,
                    "the assignment puts device %d on rank %d; each needs a rank of its own",
                    m->assignment.n, rank);
        taken[rank] = true;
        PUSH(m->arena, &m->assignment, rank);
    }
    if (!m->assignment.n) FAIL_AT(l, &start, "the assignment lists no devices");
}

static void read_end_tokens(Reader *r) {
    IntVec *ids = &r->module->language.end_tokens;
    expect_mark(&r->lexer, '[');
    for (int i = 0; list_continues(&r->lexer, i, ']'); i++)
        PUSH(r->module->arena, ids, (int)expect_int(&r->lexer, "a token id", 0, INT32_MAX));
}

static Form read_form(Lexer *l) {
    for (int form = 0; form < COUNT_OF(form_names); form++)
        if (accept_word(l, form_names[form])) return (Form)form;
    fail_expected(l, "the name of a form, such as `typed`");
}

/* `grad x: f32[2]` */
static void read_pending_gradient(Reader *r) {
    Token name = expect_name(&r->lexer, "the name of an input or weight");
    NamedTensor wrt = {intern(r, &name)};
    expect_mark(&r->lexer, ':');
    read_value_type(r, &wrt.tensor.type, &(LayoutText){0});
    PUSH(r->module->arena, &r->module->wrt, wrt);
}

static void read_declaration(Reader *r) {
    Lexer *l = &r->lexer;
    Module *m = r->module;
    if (m->funcs.n && (at_word(l, "opset") || at_word(l, "form")))
        FAIL_AT(l, &l->token, "this line must come before the first function");
    if (accept_word(l, "func"))
        read_func(r);
    else if (accept_word(l, "mesh"))
        read_mesh(r);
    else if (accept_word(l, "assignment"))
        read_assignment(r);
    else if (accept_word(l, "opset"))
        m->opset = (int)expect_int(l, "an opset", OPSET_OLDEST, OPSET_NEWEST);
    else if (accept_word(l, "context_length"))
        m->language.context_length = expect_int(l, "a number of tokens", 1, INT32_MAX);
    else if (accept_word(l, "end_tokens"))
        read_end_tokens(r);
    else if (accept_word(l, "form"))
        m->form = read_form(l);
    else if (m->form > FORM_SOURCE && m->form <= FORM_SHARDED && accept_word(l, "grad"))
        read_pending_gradient(r);
    else
        fail_expected(l, "`mesh`, `func`, `opset` or `assignment`");
}

typedef struct {
    Reader reader;
    const char *text;
    size_t length;
} Reading;

static Status read_module(Ctx *cx, void *argument) {
    (void)cx;
    Reading *reading = argument;
    Reader *r = &reading->reader;
    lexer_start(&r->lexer, r->scratch, r->module->path, reading->text, reading->length);
    while (r->lexer.token.kind != TOKEN_END) read_declaration(r);
    return r->unknown_ops.n ? refuse_unknown_ops(r) : STATUS_OK;
}

Status ir_read(Ctx *cx, const OpList *ops, const char *path, const char *text, size_t length,
               const TensorOpener *opener, Module **out) {
    Module *m = module_new(cx, ops, path);
    Arena *scratch = arena_child(&cx->scratch);
    Reading reading = {
        .reader = {.module = m, .scratch = scratch, .opener = opener, .key = {scratch}},
        .text = text ? text : "",
        .length = length};
    Status status = ctx_guard(cx, read_module, &reading);
    arena_reset(scratch);
    TRY(status);
    TRY(verify_module(m));
    *out = m;
    return STATUS_OK;
}
