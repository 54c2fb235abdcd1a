/* Building typed graphs, for ops' `expand` and for passes.
 *
 * Each op is settled as it is added: a composite op is expanded, a core op gets its types, and
 * small constant results are folded. So what comes back is a core op's result with a static type.
 * An op that is refused leaves by ctx_escape, with the builder's origin in the message; callers
 * need no checks. ONNX ops that are built here have the meaning of OPSET_NEWEST. */
#pragma once

#include "ir/ir.h"
#include "ops/registry.h"

typedef struct Evaluator Evaluator;
typedef struct Deferral Deferral;     /* ops/defer.h */
typedef struct Randomness Randomness; /* ops/tensor/random.h */

/* A `while` that is being built. */
typedef struct Trips {
    Value *counter; /* Of its trips, if whoever opened it keeps one. */
    const struct Trips *outer;
} Trips;

struct Builder {
    Ctx *cx;
    Module *module;
    Region *region;
    Node *before; /* NULL appends. */
    /* Given to every new node. */
    const Origin *origin;
    const Mesh *mesh;
    int fork;

    Evaluator *evaluator; /* Shared by nested builders; made on first use. */
    Cloner *scope;        /* While inlining: what the values of the source have become. */
    Value **carried;      /* In the body of build_while: the values that the loop carries. */
    int depth;
    bool stores_state; /* The op being inlined gives what will be carried to the next run. */

    Trips *trips;           /* The innermost loop; NULL outside any. */
    Randomness *randomness; /* NULL where random ops are refused. */
    Deferral *deferral;     /* NULL if the graph cannot be cut. */
    bool defers;            /* An op that it builds may be put off. */
    const Node *deferrable; /* The op being expanded, if that holds for it. */
    /* Set when a Slice is taken to keep its size although its bounds could be waited for or worked
     * out (ops/tensor/computed_slice.h). NULL if none may be. */
    bool *assumes_unclamped;
};

/* Inserts before `n`, with its origin, mesh and fork. */
Builder builder_before(Module *m, Node *n);

Value *build(Builder *b, const OpDef *op, Values in, Attrs attrs);

/* For several results, or with `declared` types (else NULL). Fills out[0] to out[n_out - 1]. */
void build_many(Builder *b, const OpDef *op, Values in, Attrs attrs, const Type *declared,
                int n_out, Value **out);

/* For core ops that take their result's shape from its type, such as reshape. */
Value *build_typed(Builder *b, const OpDef *op, Values in, Attrs attrs, const Type *type);

static inline Value *build1(Builder *b, const OpDef *op, Value *x) {
    return build(b, op, VALUES(x), NO_ATTRS);
}

static inline Value *build2(Builder *b, const OpDef *op, Value *x, Value *y) {
    return build(b, op, VALUES(x, y), NO_ATTRS);
}

/* `x` itself if it has that type already. To a 16-bit float it is implicit (ops/half.h). */
Value *build_cast(Builder *b, Value *x, DType to);

Value *build_transfer(Builder *b, Value *x, const Layout *to);

/* Constants. build_tensor keeps the tensor's data, which must live as long as the module. */
Value *build_tensor(Builder *b, const Tensor *tensor);
Value *build_scalar(Builder *b, DType dtype, double value);
Value *build_int_scalar(Builder *b, DType dtype, int64_t value);
Value *build_ints(Builder *b, const int64_t *values, int64_t n); /* i64[n] */

/* The tensor of a Constant, in memory or in a file; else NULL. */
const Tensor *value_constant(const Value *v);

/* The same, or the tensor that a `variable` starts as: what each device reads its tile of. */
const Tensor *value_stored(const Value *v);

/* The value, in memory, if it depends on constants alone and is no larger than
 * MAX_EVALUATED_BYTES; else NULL. */
const Tensor *build_peek(Builder *b, Value *v);

/* The value of something that decides a shape, such as Reshape's second input. It may depend on
 * inputs, which the lowering is then specific to. If it takes a run to compute, the op is put off
 * (ops/defer.h) or refused; `what` names the operand in messages. */
const Tensor *build_require(Builder *b, Value *v, const char *what);

enum { MAX_EVALUATED_BYTES = 64 << 20 };

/* Builds a copy of a sorted region with `args` for its arguments, and fills `results`. Values
 * from outside the region are those of the enclosing build_inline. */
void build_inline(Builder *b, const Region *source, Values args, Value **results);

/* Opens a loop that carries `first`, and returns the builder of its body. */
Builder build_while(Builder *b, Value *condition, Values first);

/* Inserts before the loop whose body that is. */
Builder builder_around(const Builder *body);

/* Closes it, and fills one result per carried value. Refuses a value that changes type. */
void build_while_end(Builder *body, Value *again, Values next, Value **results);

/* Builds `if` from two source regions without arguments; only one if the condition is constant.
 * Where the branches differ in type, the condition decides a shape (see build_require). */
void build_if(Builder *b, Value *condition, const Region *then, const Region *otherwise,
              Value **results);
