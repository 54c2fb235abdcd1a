/* The names and attributes that a graph, or an inlined call of a function, can see. */
#pragma once

#include "formats/onnx/onnx_importer.h"

/* Functions that call each other can stand for exponentially many nodes. */
enum { MAX_INLINED_BYTES = 512 << 20, NODE_BYTES = 1024, OPERAND_BYTES = 256 };

typedef struct Scope Scope;

/* What a name stands for: a value, or the actual argument of the call that is being inlined. */
typedef struct {
    Value *value;
    Origin *weight; /* Set for an initializer. */
    const Scope *caller;
    const char *argument;
} Binding;

/* One graph, or one inlined call. */
struct Scope {
    const Scope *outer; /* Whose names a subgraph sees. */
    Map bindings;
    Map attributes;     /* Of the call, or else the function's defaults. */
    const Scope *call;  /* The innermost inlined call, which may be this scope; else NULL. */
    const char *prefix; /* Makes the names in an inlined function unique. */
    const Onnx__Node *annotated_call; /* The innermost one; may be NULL. */
    int opset, depth;
};

/* onnx_scope.c */

/* With the prefix of the scope, in the module's arena. */
const char *scope_keep_name(const Importer *im, const Scope *scope, const char *name);

/* Counts the memory of an inlined call, and refuses a model that has grown too large. */
Status scope_spend(Importer *im, const Scope *scope, size_t bytes);

Status scope_spend_on_names(Importer *im, const Scope *scope, char *const *names, size_t n);

Status scope_bind_name(const Importer *im, Scope *scope, Loc loc, const char *name, Binding b);

/* Gives a binding with no value for an omitted input. */
Status scope_look_up(const Importer *im, const Scope *scope, Loc loc, const char *name,
                     Binding *out);

Status scope_check_depth(const Importer *im, const Scope *scope, Loc loc);

/* onnx_attributes.c */

/* The attribute that holds the value; NULL if it refers to one that the caller left out. */
const Onnx__Attribute *onnx_resolve_attribute(const Scope *scope, const Onnx__Attribute *a);

Status onnx_read_tensor(Importer *im, const Scope *scope, Loc loc, const Onnx__Tensor *proto,
                        Tensor **out);

/* Which of the op's regions a graph attribute is; -1 if none. */
int onnx_region_index(const OpDef *op, const Onnx__Attribute *a);

/* All but the subgraphs. The list lies in the scratch arena. */
Status onnx_read_attributes(Importer *im, const Scope *scope, Loc loc, const OpDef *op,
                            const Onnx__Node *proto, Attrs *out);
