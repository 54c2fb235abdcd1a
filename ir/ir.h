/* The IR: a module of functions, whose regions hold nodes, which define values.
 *
 * Everything lives in the arena of the module's context. There are no use lists: a pass counts
 * uses when it needs them, and replaces a value by leaving a forwarding pointer. */
#pragma once

#include "base/map.h"
#include "base/text.h"
#include "ir/attr.h"
#include "ir/op.h"

typedef struct Region Region;
typedef struct Module Module;

enum { MAX_NESTING = 64 };    /* Of regions, calls included. */
enum { MAX_NODES = 1 << 22 }; /* After calls are inlined and loops unrolled. */

/* What a module promises. Each form includes the promises of those before it. */
typedef enum {
    FORM_SOURCE,    /* As written: in any order, with clusters, forks and calls as regions. */
    FORM_FLAT,      /* Only @main is left; meshes and forks are marks on nodes. */
    FORM_SORTED,    /* Sends and recvs are transfers; definitions come before uses. */
    FORM_TYPED,     /* Only core ops, with static types. */
    FORM_PLACED,    /* Every node that depends on an input has a mesh. */
    FORM_SHARDED,   /* Every value that depends on an input has a layout. */
    FORM_LOCAL,     /* Every node has a mesh and runs on tiles; only transfers move data. */
    FORM_DECIDED,   /* Every mesh that takes part in an `if` or `while` has its own condition. */
    FORM_SCHEDULED, /* The order of the nodes is the one in which they run. */
    FORM_SPLIT,     /* Transfers are pairs of ends with waits, and nodes have an `order`. */
    FORM_MERGED,    /* One cluster per mesh. */
    FORM_MPI,       /* The ends are mpi.isend and mpi.irecv. */
    FORM_DEVICE,    /* Clusters, called functions and MPI ops take the device id. */
    FORM_PHYSICAL,  /* MPI ops take the table of ranks. */
    FORM_LOWERED,   /* One function per mesh. */
} Form;

/* The piece of the user's program that a node stands for. Shared by all that derive from it. */
typedef struct Origin {
    Loc loc;
    StringVec aliases; /* Further names that globs see. */
} Origin;

struct Value {
    Type type;            /* Before FORM_TYPED, as much as was declared. */
    const Layout *layout; /* NULL while open. Before FORM_PLACED its mesh is that of the text. */
    const char *name;     /* May be NULL, and need not be unique. */
    Node *def;            /* NULL for a region's argument. */
    Region *region;       /* Set for a region's argument. */
    int index;            /* Among the results or arguments. */
    int id;               /* Below module->n_values, for side tables. */
    Value *forward;       /* See value_replace. */

    /* Of a stored 16-bit float, only while the program is being typed (ops/half.h). */
    Value *widened; /* Its latest Cast to f32. */
    bool is_state;  /* It is carried state, or that with elements added. */
};

typedef VEC(Value *) ValueVec;
typedef VEC(Node *) NodeVec;

typedef struct {
    Value *const *at;
    int n;
} Values;

#define VALUES(...)                                                                                \
    ((Values){(Value *const[]){__VA_ARGS__}, COUNT_OF(((Value *const[]){__VA_ARGS__}))})
#define NO_VALUES ((Values){0})
#define VALUES_OF(vec) ((Values){(vec).at, (vec).n})

struct Node {
    const OpDef *op;
    Value **in; /* NULL for an omitted optional input. */
    Value **out;
    Attr *attrs;
    Region **regions;
    int n_in, n_out, n_attrs, n_regions;
    int opset;
    int id; /* Below module->n_nodes, for side tables. */

    const Origin *origin; /* Never NULL. */
    const Mesh *mesh;     /* Where it runs; NULL while open. */
    int fork;             /* Nodes of different forks may run at once. 0 outside any. */
    int microbatch;       /* From 1; 0 if it serves the whole batch. Only a hint for ordering. */
    int order;            /* From FORM_SPLIT: its place in the order that all ranks share. */

    Region *parent;
    Node *prev, *next;
    ValueVec grown_in, grown_out; /* Hold `in` and `out` once they have grown. */
};

/* Nodes may use the values of enclosing regions. */
struct Region {
    ValueVec args, results;
    Node *first, *last;
    Node *owner; /* NULL for a function's body. */
};

typedef struct Func {
    const char *name;
    Region body;            /* The names of @main's arguments are those of the inputs. */
    StringVec result_names; /* Of @main's results: the outputs. Empty for other functions. */
    Loc loc;
} Func;

/* What a language model's files say about generating with it. Zero for any other program. */
typedef struct {
    int64_t context_length; /* The most tokens that a sequence may have; 0 if unknown. */
    IntVec end_tokens;      /* Each of them ends a sequence. */
} LanguageModel;

struct Module {
    Ctx *cx;
    Arena *arena;
    const OpList *ops;
    const char *path; /* The user's file, for messages. */
    Form form;
    int opset;
    VEC(Mesh *) meshes;
    IntVec assignment; /* Logical device to MPI rank. From FORM_PLACED, covers every rank. */
    StringVec symbols; /* The names of symbolic dimensions. */
    /* Inputs that may be left out, as ONNX initializers that are also listed as inputs. */
    NamedTensors defaults;
    /* From select-gradients until autodiff: the inputs and the `weight`s, with their types, to
     * differentiate by. If there are any, the loss is @main's last result. */
    NamedTensors wrt;
    /* The types that an ONNX file gives its outputs. Only shown: exporters often get them wrong. */
    NamedTensors stated_outputs;
    LanguageModel language;
    VEC(Func *) funcs;
    int n_values, n_nodes;

    Map meshes_by_name, funcs_by_name, symbols_by_name;
};

Module *module_new(Ctx *cx, const OpList *ops, const char *path);

/* A copy in `a` that passes may change. It shares origins, tensors and strings with `m`. */
Module *module_clone(Arena *a, const Module *m);

/* Refuses a repeated name. */
Status module_add_mesh(Module *m, Mesh *mesh);
Status module_add_func(Module *m, const char *name, Loc loc, Func **out);

/* NULL if there is none. */
Mesh *module_find_mesh(const Module *m, const char *name);
Func *module_find_func(const Module *m, const char *name);
static inline Func *module_main(const Module *m) { return module_find_func(m, "main"); }

/* The dimension that stands for the symbol, which is added if it is new. */
int64_t module_symbol_dim(Module *m, const char *name);

const Origin *origin_new(Module *m, Loc loc);

/* A node in no region, with results of unknown type, the module's opset and the op's number of
 * regions, all empty. Copies `in` and `attrs`. */
Node *node_new(Module *m, const OpDef *op, const Origin *origin, Values in, Attrs attrs, int n_out);

/* Appends when `before` is NULL. */
void node_insert(Region *r, Node *before, Node *n);
void node_unlink(Node *n);
void node_insert_operand(Module *m, Node *n, int index, Value *v);

/* Makes an existing value the next result of `n`, so that its uses stay as they are. */
void node_adopt_result(Module *m, Node *n, Value *v);

/* Of unknown type, and yet to be given to a node or region as its value number `index`. */
Value *value_new(Module *m, int index);

Value *region_add_arg(Module *m, Region *r, const Type *type, const char *name);

static inline bool node_is(const Node *n, const OpDef *op) { return n && n->op == op; }

bool node_is_any(const Node *n, const OpDef *const *ops); /* The list ends with NULL. */
#define NODE_IS_ANY(n, ...) node_is_any(n, (const OpDef *const[]){__VA_ARGS__, NULL})

/* Whether its op has any of these OpFlags. */
static inline bool node_has(const Node *n, unsigned flags) { return n && (n->op->flags & flags); }

static inline Loc node_loc(const Node *n) { return n->origin->loc; }
static inline Values node_inputs(const Node *n) { return (Values){n->in, n->n_in}; }
static inline Attrs node_attrs(const Node *n) { return (Attrs){n->attrs, n->n_attrs}; }

/* What the user knows it by: its ONNX name, or its op and line. */
const char *node_label(Arena *a, const Node *n);

/* NULL if omitted or past the end. */
static inline Value *node_input(const Node *n, int i) { return i < n->n_in ? n->in[i] : NULL; }

static inline Region *value_region(const Value *v) { return v->def ? v->def->parent : v->region; }

/* Whether `inner` is `outer`, or lies within it. */
static inline bool region_contains(const Region *outer, const Region *inner) {
    while (inner && inner != outer) inner = inner->owner ? inner->owner->parent : NULL;
    return inner != NULL;
}

#define REFUSE_NODE(cx, n, ...) REFUSE(cx, node_loc(n), __VA_ARGS__)

/* Marks `old` as standing for `replacement`, which inherits its name if it has none. Uses change
 * at node_resolve, or for all nodes at module_resolve. */
void value_replace(Value *old, Value *replacement);
Value *value_resolve(Value *v);
void node_resolve(Node *n);
void module_resolve(Module *m);

/* By value id: its uses as an operand or as a region's result. In the scratch arena. */
int *module_count_uses(const Module *m);

/* The node after `n` in a walk of `root` that enters each node's regions right after it. */
Node *node_walk_next(const Node *n, const Region *root);

#define EACH_NODE(n, region) for (Node *n = (region)->first; n; n = n->next)
#define EACH_NESTED_NODE(n, region)                                                                \
    for (Node *n = (region)->first; n; n = node_walk_next(n, region))

/* The loop's body may unlink `n`. Nodes that it inserts right after `n` are not visited. */
#define EACH_NODE_SAFE(n, region)                                                                  \
    for (Node *n = (region)->first, *after_##n; n && (after_##n = n->next, true); n = after_##n)

/* Copies nodes, and remembers which value became which. Values it has not seen stay as they are.
 * Start one as `Cloner c = {.module = m, .arena = scratch}`. */
typedef struct {
    Module *module; /* Where copies are made. */
    Arena *arena;
    Map copies;
} Cloner;

void cloner_map(Cloner *c, const Value *from, Value *to);
Value *cloner_get(const Cloner *c, Value *v);

/* A copy in no region, with copies of its regions. */
Node *clone_node(Cloner *c, const Node *n);

/* Appends copies of the arguments, nodes and results of `from`, in whatever order they are. */
void clone_region(Cloner *c, const Region *from, Region *to);
