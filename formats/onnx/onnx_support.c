/* Surveys a model before it is imported, so that one message can list all that is unsupported. */
#include <ctype.h>
#include <inttypes.h>

#include "base/names.h"
#include "formats/onnx/onnx_importer.h"
#include "ops/registry.h"

enum { MAX_LISTED = 60 };

typedef struct {
    const char *what, *first_place;
    int count;
} Lack;

typedef struct {
    Importer *im;
    int64_t opset;
    VEC(Lack *) lacks;
    Map lacks_by_text, missing_ops, reached;
    Map zipped; /* The names of the outputs that a ZipMap gives. */
    VEC(const Onnx__Function *) worklist;
} Survey;

static bool is_default_domain(const char *domain) {
    return !*domain || same_text(domain, "ai.onnx");
}

static const char *function_key(Arena *a, const char *domain, const char *name,
                                const char *overload) {
    if (is_default_domain(domain)) domain = "";
    return arena_printf(a, "%zu %zu %s%s%s", strlen(domain), strlen(name), domain, name, overload);
}

/* The other domains that have ops here, with the newest version of each; 0 for any else. */
static int64_t newest_version(const char *domain) {
    return same_text(domain, CONTRIB_DOMAIN) ? 1 : same_text(domain, ML_DOMAIN) ? 5 : 0;
}

const OpDef *onnx_find_op(const Importer *im, const Onnx__Node *node) {
    const OpList *ops = im->module->ops;
    if (!isupper((unsigned char)*node->op_type)) return NULL;
    if (is_default_domain(node->domain)) return op_list_find(ops, node->op_type);
    if (!newest_version(node->domain) || onnx_find_function(im, node)) return NULL;
    return op_list_find(ops, arena_printf(im->scratch, "%s.%s", node->domain, node->op_type));
}

const Onnx__Function *onnx_find_function(const Importer *im, const Onnx__Node *node) {
    return map_get_name(&im->functions,
                        function_key(im->scratch, node->domain, node->op_type, node->overload));
}

/* Of several imports of one domain, ONNX says that the highest counts. */
static int64_t stated_opset(Onnx__Opset *const *opsets, size_t n, int64_t otherwise) {
    const Onnx__Opset *highest = NULL;
    for (size_t i = 0; i < n; i++)
        if (is_default_domain(opsets[i]->domain) &&
            (!highest || opsets[i]->version > highest->version))
            highest = opsets[i];
    return highest ? highest->version : otherwise;
}

static int64_t stated_version(const Onnx__Model *model, const char *domain) {
    int64_t highest = 1;
    for (size_t i = 0; i < model->n_opsets; i++)
        if (same_text(model->opsets[i]->domain, domain))
            highest = max_i64(highest, model->opsets[i]->version);
    return highest;
}

static void note_other_reading(const Importer *im, int64_t opset) {
    size_t end = im->model->n_opsets;
    while (end > 0 && !is_default_domain(im->model->opsets[end - 1]->domain)) end--;
    if (end == 0 || im->model->opsets[end - 1]->version == opset) return;
    ctx_notice(im->cx,
               "%s imports several opsets; using %" PRId64 ", the highest, as ONNX says, where "
               "ONNX Runtime uses %" PRId64 ", the last",
               im->module->path, opset, im->model->opsets[end - 1]->version);
}

int onnx_opset(Onnx__Opset *const *opsets, size_t n, int otherwise) {
    return (int)max_i64(stated_opset(opsets, n, otherwise), OPSET_OLDEST);
}

static void note(Survey *s, const char *what, const char *noun, const char *name) {
    Arena *a = s->im->scratch;
    void **slot = map_slot_name(a, &s->lacks_by_text, what);
    if (!*slot) {
        Lack *lack = *slot = NEW(a, Lack);
        lack->what = what;
        lack->first_place = *name ? arena_printf(a, "%s \"%.200s\"", noun, name)
                                  : arena_printf(a, "an unnamed %s", noun);
        PUSH(a, &s->lacks, lack);
    }
    ((Lack *)*slot)->count++;
}

static void survey_dtype(Survey *s, int64_t number, const char *noun, const char *name) {
    Arena *a = s->im->scratch;
    if (dtype_is_valid(number)) return;
    note(s, arena_printf(a, "element type %s", foreign_dtype_name(a, number)), noun, name);
}

/* Sequences and optionals stay inside the model. */
static void survey_values(Survey *s, Onnx__ValueInfo *const *values, size_t n, const char *noun,
                          bool is_main) {
    for (size_t i = 0; i < n; i++) {
        const Onnx__Type *type = values[i]->type;
        const char *name = values[i]->name;
        if (!type || map_get_name(&s->zipped, name)) continue;
        if (type->sequence && is_main) note(s, "sequence values", noun, name);
        if (type->map) note(s, "map values", noun, name);
        if (type->optional && is_main) note(s, "optional values", noun, name);
        if (type->opaque) note(s, "opaque values", noun, name);
        if (type->sparse) note(s, "sparse tensors", noun, name);
        if (type->tensor && type->tensor->data_type)
            survey_dtype(s, type->tensor->data_type, noun, name);
    }
}

/* Whether the op means in an older opset what it means in OPSET_OLDEST. */
static bool is_unchanged_since(const char *op, int64_t opset) {
    static const char *const last_changed[OPSET_OLDEST] = {
        [1] = "ArgMax ArgMin Constant Conv ConvTranspose DepthToSpace Flatten Gather "
              "GlobalAveragePool GlobalMaxPool Hardmax Identity If LRN LogSoftmax Loop "
              "LpNormalization MatMul MaxPool MaxRoiPool Not ReduceL1 ReduceL2 ReduceLogSum "
              "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
              "ReduceSumSquare Shape Size Slice Softmax Softplus Softsign SpaceToDepth Squeeze "
              "TopK Transpose Unsqueeze",
        [2] = "GlobalLpPool LpPool Pad Split",
        [4] = "Concat",
        [5] = "Reshape",
        [6] = "Abs Cast Ceil Clip Elu Exp Floor HardSigmoid InstanceNormalization LeakyRelu Log "
              "Max Mean Min Neg Reciprocal Relu Selu Sigmoid Sqrt Sum Tanh Tile",
    };
    for (int64_t version = 1; version <= opset; version++)
        if (last_changed[version] && has_word(last_changed[version], op)) return true;
    return false;
}

/* For ops that are left out by design, and for slips in a graph that was built by hand. */
static const char *why_unsupported(const Importer *im, const char *op) {
    if (strstr(op, "String") || strstr(op, "Regex")) return ", which works on strings";
    if (same_text(op, "ImageDecoder")) return ", whose result's shape depends on the data";
    const OpList *ops = im->module->ops;
    Nearest nearest = {.typed = op};
    for (int i = 0; i < ops->n; i++)
        if (isupper((unsigned char)*ops->at[i]->name)) nearest_offer(&nearest, ops->at[i]->name);
    bool is_slip = nearest.best && nearest.cost <= ONE_SLIP;
    return is_slip ? arena_printf(im->scratch, " (did you mean \"%s\"?)", nearest.best) : "";
}

/* Looking for the nearest name is slow, so it is done once for each op that will be listed. */
static const char *explain_missing_op(Survey *s, const char *op) {
    Arena *a = s->im->scratch;
    void **text = map_slot_name(a, &s->missing_ops, op);
    if (!*text)
        *text = arena_printf(a, "op %.200s%s", op,
                             s->lacks.n < MAX_LISTED ? why_unsupported(s->im, op) : "");
    return *text;
}

static void survey_graph(Survey *s, const Onnx__Graph *graph);

static void survey_op(Survey *s, const Onnx__Node *node) {
    Arena *a = s->im->scratch;
    const OpDef *op = onnx_find_op(s->im, node);
    const Onnx__Function *function = op ? NULL : onnx_find_function(s->im, node);
    const char *lack = NULL;
    if (function) {
        uintptr_t key = (uintptr_t)function;
        void **reached = map_slot(a, &s->reached, &key, sizeof key);
        if (!*reached) PUSH(a, &s->worklist, function);
        *reached = s;
    } else if (!is_default_domain(node->domain)) {
        int64_t version = op ? stated_version(s->im->model, node->domain) : 0;
        if (!op) lack = arena_printf(a, "op %.200s of domain %.200s", node->op_type, node->domain);
        if (version > newest_version(node->domain))
            lack = arena_printf(a, "version %" PRId64 " of domain %s", version, node->domain);
    } else if (!op) {
        lack = explain_missing_op(s, node->op_type);
    } else if (s->opset < op->since ||
               (s->opset < OPSET_OLDEST && !is_unchanged_since(op->name, s->opset))) {
        lack = arena_printf(a, "op %s of opset %" PRId64 ", which needs opset %" PRId64 " or later",
                            op->name, s->opset, max_i64(op->since, OPSET_OLDEST));
    }
    if (lack) note(s, lack, "node", node->name);
}

/* Its list of maps is taken as the tensor that it is made from, which only suits an output. */
static void survey_zip_map(Survey *s, const Onnx__Node *node) {
    const Onnx__Graph *graph = s->im->model->graph;
    for (size_t i = 0; node->n_outputs && i < graph->n_outputs; i++) {
        if (!same_text(graph->outputs[i]->name, node->outputs[0])) continue;
        *map_slot_name(s->im->scratch, &s->zipped, node->outputs[0]) = s;
        return;
    }
    note(s, "op ZipMap, other than for an output", "node", node->name);
}

static void survey_node(Survey *s, const Onnx__Node *node) {
    survey_op(s, node);
    if (onnx_find_op(s->im, node) == &op_ml_ZipMap) survey_zip_map(s, node);
    for (size_t i = 0; i < node->n_attributes; i++) {
        const Onnx__Attribute *attribute = node->attributes[i];
        if (attribute->tensor && !dtype_is_coded(attribute->tensor->data_type))
            survey_dtype(s, attribute->tensor->data_type, "node", node->name);
        if (same_text(attribute->name, "classlabels_strings"))
            note(s,
                 "class labels that are strings: fit the model on integer labels, such as those "
                 "of scikit-learn's LabelEncoder, and export it again",
                 "node", node->name);
        if (attribute->graph) survey_graph(s, attribute->graph);
        if (attribute->kind == ONNX__ATTRIBUTE__KIND__SPARSE_TENSOR)
            note(s, "sparse tensors", "node", node->name);
    }
}

static void survey_graph(Survey *s, const Onnx__Graph *graph) {
    for (size_t i = 0; i < graph->n_nodes; i++) survey_node(s, graph->nodes[i]);
    const bool is_main = graph == s->im->model->graph;
    survey_values(s, graph->inputs, graph->n_inputs, "input", is_main);
    survey_values(s, graph->outputs, graph->n_outputs, "output", is_main);
    for (size_t i = 0; i < graph->n_initializers; i++)
        if (!dtype_is_coded(graph->initializers[i]->data_type))
            survey_dtype(s, graph->initializers[i]->data_type, "initializer",
                         graph->initializers[i]->name);
    for (size_t i = 0; i < graph->n_sparse_initializers; i++)
        note(s, "sparse tensors", "initializer", "");
}

static Status check_opset(const Importer *im, int64_t opset) {
    if (opset >= 1 && opset <= OPSET_NEWEST) return STATUS_OK;
    return REFUSE(im->cx, FILE_LOC(im->module->path),
                  "uses opset %" PRId64 ", but only opsets %d to %d are supported; convert the "
                  "file with onnx.version_converter, or export it with one of those",
                  opset, OPSET_OLDEST, OPSET_NEWEST);
}

static Status refuse_lacks(const Survey *s) {
    Text list = {.arena = s->im->scratch};
    for (int i = 0; i < s->lacks.n && i < MAX_LISTED; i++) {
        const Lack *lack = s->lacks.at[i];
        text_printf(&list, "\n  %s (%s", lack->what, lack->first_place);
        if (lack->count > 1) text_printf(&list, " and %d more", lack->count - 1);
        text_put(&list, ")");
    }
    if (s->lacks.n > MAX_LISTED) text_printf(&list, "\n  and %d more", s->lacks.n - MAX_LISTED);
    return REFUSE(s->im->cx, FILE_LOC(s->im->module->path),
                  "the following are not supported:%s\n"
                  "If the model is yours, export it without them. If you downloaded it, look for "
                  "another variant from its publisher, such as the plain float32 one without "
                  "\"fused\" or \"optimized\" in its name. If they only prepare inputs or "
                  "decode outputs, cut them off with onnx.utils.extract_model.",
                  list.data);
}

static Status index_functions(Importer *im) {
    for (size_t i = 0; i < im->model->n_functions; i++) {
        Onnx__Function *f = im->model->functions[i];
        const char *key = function_key(im->scratch, f->domain, f->name, f->overload);
        void **slot = map_slot_name(im->scratch, &im->functions, key);
        if (*slot)
            return REFUSE(im->cx, FILE_LOC(im->module->path),
                          "defines the function \"%s\" of domain \"%s\" twice", f->name, f->domain);
        *slot = f;
    }
    return STATUS_OK;
}

Status onnx_check_support(Importer *im) {
    const Onnx__Model *model = im->model;
    if (!model->n_opsets)
        return REFUSE(im->cx, FILE_LOC(im->module->path),
                      "states no opset, so it is truncated or damaged; copy or export it again");
    const int64_t opset = stated_opset(model->opsets, model->n_opsets, OPSET_DEFAULT);
    Survey s = {.im = im, .opset = opset};
    TRY(check_opset(im, opset));
    note_other_reading(im, opset);
    TRY(index_functions(im));
    survey_graph(&s, model->graph);
    for (int f = 0; f < s.worklist.n; f++) {
        const Onnx__Function *function = s.worklist.at[f];
        s.opset = stated_opset(function->opsets, function->n_opsets, opset);
        TRY(check_opset(im, s.opset));
        for (size_t i = 0; i < function->n_nodes; i++) survey_node(&s, function->nodes[i]);
    }
    if (s.lacks.n) return refuse_lacks(&s);
    for (size_t i = 0; i < model->graph->n_outputs; i++)
        if (map_get_name(&s.zipped, model->graph->outputs[i]->name))
            ctx_notice(im->cx,
                       "the output \"%s\" is a tensor with a column for each class, in "
                       "the order of their labels in the model, and not ZipMap's list of maps",
                       model->graph->outputs[i]->name);
    im->module->opset = onnx_opset(model->opsets, model->n_opsets, OPSET_DEFAULT);
    return STATUS_OK;
}
