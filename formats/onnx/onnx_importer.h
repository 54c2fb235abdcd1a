/* What the files of the ONNX importer share. */
#pragma once

#include "formats/onnx/onnx_tensor.h"
#include "ir/ir.h"

/* A node with multi-device annotations, of its own or on the call that it was inlined for. */
typedef struct {
    Node *node;
    const Onnx__Node *proto, *call;
} Annotated;

typedef struct {
    Ctx *cx;
    Module *module;
    Arena *scratch; /* Holds the unpacked model, so the module must copy its strings. */
    const Onnx__Model *model;
    DataFile *file;
    Folder folder;
    Map functions;         /* See onnx_find_function. */
    int64_t inlined_bytes; /* Roughly the memory that copies of functions have taken. */
    bool noted_pads;
    NamedTensors initializers; /* For OnnxFiles. */
    VEC(Annotated) annotated;
    Map stated_types; /* By value id. Exports get these wrong, so only annotations rely on them. */
} Importer;

/* onnx_support.c */

/* Fills im->functions and sets the module's opset. Refuses, in one message, every op, domain and
 * type that the model uses and meshc lacks. What it lets pass needs no second check. */
Status onnx_check_support(Importer *im);

/* Each is NULL if the node is no such thing. */
const OpDef *onnx_find_op(const Importer *im, const Onnx__Node *node);
const Onnx__Function *onnx_find_function(const Importer *im, const Onnx__Node *node);

/* The opset in which to read the default domain, given a list of imports. */
int onnx_opset(Onnx__Opset *const *opsets, size_t n, int otherwise);

/* onnx_names.c: further names for globs, since exporters call things `node_MatMul_135`. */

/* Adds the names of the module that the node came from. Returns false if it tells of none. */
bool onnx_alias_scope(Module *m, Origin *origin, const Onnx__Node *node);

/* Adds the names of the parameters that a weight was computed from. */
void onnx_alias_sources(Module *m, Origin *origin, Onnx__Entry *const *metadata, size_t n);

/* Lets a node and a weight that it uses lend each other names, where one of them has none. */
void onnx_alias_use(Module *m, Origin *node, bool has_scope, Origin *weight);

/* onnx_devices.c */

/* Places the annotated nodes as the configuration that suits `n_ranks` says (see onnx_import). */
Status onnx_apply_annotations(Importer *im, int n_ranks);
