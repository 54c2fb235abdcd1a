/* NonMaxSuppression, and its core op: suppress(boxes, scores, overlap, least score) gives flat
 * indices into the scores, and their count. */
#include "kernels/select.h"
#include "ops/call.h"
#include "ops/tensor/select.h"

enum { BOXES, SCORES, MOST_KEPT, OVERLAP, LEAST_SCORE };

static Status check_boxes(Ctx *cx, const Node *n) {
    const Type *scores = &n->in[SCORES]->type;
    TRY(check_dtype(cx, n, BOXES, DTYPE_BIT(DTYPE_F32)));
    TRY(check_same_dtype(cx, n, BOXES, SCORES));
    TRY(check_rank(cx, n, SCORES, 3, 3));
    REQUIRE(cx, n, scores->dims[2] <= INT32_MAX, "has more than 2^31 boxes in an image");
    return check_dims(cx, n, BOXES, INTS(scores->dims[0], scores->dims[2], 4));
}

static Status check_thresholds(Ctx *cx, const Node *n, int first) {
    for (int i = first; i < first + 2; i++) {
        TRY(check_same_dtype(cx, n, BOXES, i));
        TRY(check_scalar(cx, n, i));
    }
    return STATUS_OK;
}

static Suppression suppression_of(const Node *n) {
    const int64_t *dims = n->in[SCORES]->type.dims;
    return (Suppression){.images = dims[0],
                         .classes = dims[1],
                         .boxes = dims[2],
                         .most_kept = min_i64(max_i64(node_int(n, "most_kept", 0), 0), dims[2]),
                         .centred = node_int(n, "centred", 0)};
}

static Status infer_suppress(Ctx *cx, const Node *n, Type *out) {
    TRY(check_boxes(cx, n));
    TRY(check_thresholds(cx, n, 2));
    REQUIRE(cx, n, n->n_out == 2, "gives a list and a count");
    const Suppression s = suppression_of(n);
    out[0] = list_type(s.most_kept ? s.images * s.classes * s.most_kept : 0);
    out[1] = (Type){.dtype = DTYPE_I64};
    return STATUS_OK;
}

static Status prepare_suppress(Call *c) {
    const Type *list = &c->out[0]->view.type;
    Operand *rows = call_temporary(c, list);
    if (list->dims[0])
        call_job(c, suppress_job(c->arena, suppression_of(c->node)),
                 OPERANDS(c->in[BOXES], c->in[SCORES], c->in[2], call_input(c, 3)), OPERANDS(rows));
    call_job(c, compact_job(c->arena, list->dims[0]), OPERANDS(list->dims[0] ? rows : NULL),
             OPERANDS(c->out[0], c->out[1]));
    return STATUS_OK;
}

static Status expand_suppression(Builder *b, const Node *n, Value **out) {
    int64_t most_kept = 0;
    TRY(check_boxes(b->cx, n));
    TRY(check_thresholds(b->cx, n, OVERLAP));
    TRY(require_int(b, n, "max_output_boxes_per_class", MOST_KEPT, &most_kept));
    Value *overlap = node_input(n, OVERLAP) ? n->in[OVERLAP] : build_scalar(b, DTYPE_F32, 0);
    Value *found[2];
    build_many(b, &op_suppress,
               VALUES(n->in[BOXES], n->in[SCORES], overlap, node_input(n, LEAST_SCORE)),
               ATTRS(INT_ATTR("most_kept", most_kept),
                     INT_ATTR("centred", node_int(n, "center_point_box", 0))),
               NULL, 2, found);
    Builder d = builder_deferring(b, n);
    Value *flat = build_leading(&d, found[0], found[1]);
    out[0] = build_unravelled(&d, flat, DIMS_OF(&n->in[SCORES]->type), 1);
    return STATUS_OK;
}

DEFINE_OP(suppress, .min_in = 3, .max_in = 4, .max_out = 2, .attrs = "most_kept:i! centred:i",
          .flags = OP_LOWERED, .infer = infer_suppress, .prepare = prepare_suppress);
DEFINE_OP(NonMaxSuppression, .since = 10, .min_in = 2, .max_in = 5, .attrs = "center_point_box:i",
          .limits = "The data decides a shape", .expand = expand_suppression);
