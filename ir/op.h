/* What the compiler knows about one op. The definitions are in ops/, which also completes the
 * structs that are only named here. */
#pragma once

#include "base/context.h"
#include "mesh/type.h"

typedef struct Node Node;
typedef struct Value Value;
typedef struct Builder Builder;
typedef struct Factors Factors;
typedef struct AxisWindow AxisWindow;
typedef struct Call Call;
typedef struct Layout Layout;

/* ONNX's default domain. */
enum { OPSET_OLDEST = 7, OPSET_DEFAULT = 23, OPSET_NEWEST = 29 };

enum { VARIADIC = 1 << 24 }; /* As a largest count of inputs or results. */

/* How the text form writes an op, and what its regions mean to the verifier. */
typedef enum {
    SYNTAX_PLAIN,   /* Op(%a, _, %c) {attrs}, then each region as (%arg: type, ...) { ... } */
    SYNTAX_CLUSTER, /* cluster @mesh { ... }, or @mesh (%arg = %operand, ...) { ... } */
    SYNTAX_BLOCK,   /* parallel { ... } and fork { ... }: the results are what it yields. */
    SYNTAX_CALL,    /* call @func(%a), with the function's name in the attribute "callee". */
    /* if (%c) { ... } else { ... }: always two regions. Every operand is a condition: one in
     * the source, one per mesh later. */
    SYNTAX_IF,
    /* while (%c) (%v = %first, ...) { ... yield %again, %next, ... }: the operands are the
     * conditions, then one first value per result. The region takes the carried values, and
     * yields as many conditions, then the next values. */
    SYNTAX_WHILE,
} Syntax;

typedef enum {
    OP_EFFECT = 1 << 0,  /* Never removed, folded or merged with a twin. */
    OP_VIEW = 1 << 1,    /* Only re-indexes its input: costs nothing, moves nothing. */
    OP_LOWERED = 1 << 2, /* Made by lowering; refused in a source program. */
    OP_ELEMENTWISE = 1 << 3,
    /* It finds its part of a FACTOR_SUM axis by the tile's origin, so that axis only takes
     * plain splits: one run of elements per device. */
    OP_PLAIN_SUM = 1 << 4,
    OP_PER_DEVICE = 1 << 5, /* Stands only in a manual region. */
    OP_ON_TILES = 1 << 6, /* Takes its operands, and gives its results, in the layouts they have. */
    OP_MAY_OMIT = 1 << 8, /* Variadic, yet some inputs are optional; the op checks which. */
    OP_OPAQUE = 1 << 9,   /* Its result is constant, but the compiler must not look at it. */
    OP_MOVES = 1 << 10,   /* Copies elements unchanged, unless its `reduction` says otherwise. */
    OP_PRODUCT = 1 << 11, /* Multiplies input 0 by input 1, its weights, and sums. */
    OP_READS_SHAPE = 1 << 12, /* Looks at its input's shape, and at no element. */
    OP_STORED = 1 << 13,      /* Gives one of the model's tensors. */
    OP_SINK = 1 << 14,        /* Leaves its input on the ranks, in the layout of its result. */
    OP_TAKES_DEVICE_ID = 1 << 15,
    OP_PAGED = 1 << 16, /* Reads or writes the rank's pool of pages. */
} OpFlags;

/* An op is composite (it has `expand`), core (`infer` and `prepare`), or both: its `expand` may
 * then decline. A core op means the same in every opset. */
typedef struct OpDef {
    const char *name;   /* Capitalised for ONNX's ops, after any domain; lower-case for ours. */
    int since;          /* The first opset that has it; 0 for any. */
    int min_in, max_in; /* Inputs below min_in cannot be omitted, nor any of a variadic op. */
    int max_out;        /* 0 means 1. A node has at least one result, unless `resultless`. */
    bool resultless;    /* It may have no results; without a max_out, it has none. */
    int n_regions;
    /* Every attribute of any opset, as "axis:i perm:I mode:s!"; the letters are AttrKind's, and
     * `!` marks a required one. */
    const char *attrs;
    const char *limits; /* For the table of ops: what ONNX allows and we refuse. */
    Syntax syntax;
    unsigned flags;

    /* Rewrites a node, whose inputs have static types, into other ops, as of n->opset. Sets
     * out[0] to out[n->n_out - 1], or none of them to decline. */
    Status (*expand)(Builder *b, const Node *n, Value **out);

    /* Checks everything that `prepare` relies on, and sets the result types. On entry `out`
     * holds the declared ones, from which ops such as reshape take their shape. */
    Status (*infer)(Ctx *cx, const Node *n, Type *out);

    /* The sharding rule (ops/factors.h). Without one the op runs replicated. */
    void (*factors)(const Node *n, Factors *f);

    /* Which indices along `axis` of an input each index along that axis of the result reads; false
     * if it has no such window (ops/factors.h). `prepare` then gets just the part that its result's
     * tile reads, and finds their places by the operands' origins. */
    bool (*window)(const Node *n, int input, int axis, AxisWindow *out);

    /* Rewrites a node whose FACTOR_COUPLED is split into local ops and exchanges
     * (ops/tensor/stacked_tiles.h). `layouts` are what the rule asks of its inputs, then of its
     * results. Sets all of `out`, or none to decline: that factor is then gathered. */
    void (*distribute)(Builder *b, const Node *n, const Layout *layouts, Value **out);

    /* Floating-point operations on the whole tensors, for ops bound by arithmetic. Without it
     * the cost is that of reading the inputs and writing the results. */
    double (*flops)(const Node *n);

    /* Turns one device's share into kernel jobs (ops/call.h). */
    Status (*prepare)(Call *c);
    unsigned strided;    /* Bit i: input i may have any strides. Bit 31 covers all later inputs. */
    unsigned references; /* With OP_PER_DEVICE, bit i: input i names memory or a semaphore. */

    /* Builds the gradient of a floating-point input from `dy`, that of the result; NULL stands for
     * zero (ops/grad/grad.h). Without a rule the op cannot be differentiated. */
    Value *(*grad)(Builder *b, const Node *n, int input, Value *dy);
} OpDef;

#define ALL_STRIDED (~0U)

/* The op list, as handed to the readers. */
typedef struct {
    const OpDef *const *at; /* Sorted by name. */
    int n;
} OpList;

/* NULL if there is none. */
const OpDef *op_list_find(const OpList *ops, const char *name);

/* One entry of OpDef.attrs. */
typedef struct {
    const char *name; /* Not terminated. */
    size_t length;
    int kind;
    bool required;
} AttrEntry;

/* Takes the first entry of `*list`, which may be NULL. False if there is none. */
bool next_attr_entry(const char **list, AttrEntry *entry);

/* Looks an attribute up in op->attrs. Returns its AttrKind, or 0. */
int op_attr_kind(const OpDef *op, const char *name);
