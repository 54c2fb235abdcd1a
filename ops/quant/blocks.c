#include "ops/quant/blocks.h"

#include "kernels/sequence.h"
#include "ops/quant/codes.h"

enum {
    CODE_TYPES = CODED_INT_TYPES | SMALL_FLOAT_TYPES | DTYPE_BIT(DTYPE_U8) | DTYPE_BIT(DTYPE_I8)
};
enum { SCALE_TYPES = FLOAT_TYPES & ~DTYPE_BIT(DTYPE_F64) };

BlockFormat block_format(const Node *n) {
    const char *name = node_string(n, "format", "");
    BlockFormat f = {.gguf = quant_format_named(name),
                     .packed = node_int(n, "packed", 0),
                     .zero = (int)node_int(n, "zero", 0),
                     .block = node_int(n, "block", 0),
                     .depth = node_int(n, "depth", 0)};
    if (f.gguf) f.block = f.gguf->elements;
    for (int t = 0; t < DTYPE_END; t++)
        if ((CODE_TYPES & DTYPE_BIT(t)) && same_text(dtype_name((DType)t), name))
            f.codes = (DType)t;
    return f;
}

Attrs block_attrs(Arena *a, const BlockFormat *f, const char *activations) {
    VEC(Attr) attrs = {0};
    PUSH(a, &attrs, STRING_ATTR("format", f->gguf ? f->gguf->name : dtype_name(f->codes)));
    PUSH(a, &attrs, INT_ATTR("depth", f->depth));
    if (!f->gguf) PUSH(a, &attrs, INT_ATTR("block", f->block));
    if (f->packed) PUSH(a, &attrs, INT_ATTR("packed", 1));
    if (f->zero) PUSH(a, &attrs, INT_ATTR("zero", f->zero));
    if (activations) PUSH(a, &attrs, STRING_ATTR("activations", activations));
    return (Attrs){attrs.at, attrs.n};
}

Value *build_dequantised(Builder *b, const BlockFormat *f, Value *const parts[N_PARTS],
                         const char *activations) {
    Values given = {parts, N_PARTS};
    while (!parts[given.n - 1]) given.n--;
    return build(b, &op_dequantise, given, block_attrs(&b->cx->scratch, f, activations));
}

/* How many of a part's codes, scales or zero points one of its elements holds. */
static int items_per_element(const BlockFormat *f, DType part) {
    return f->packed && part == DTYPE_U8 ? 8 / dtype_bits(f->codes) : 1;
}

/* The length of a part's last axis, for so many elements of a row. */
static int64_t part_length(const BlockFormat *f, int part, DType dtype, int64_t elements) {
    if (f->gguf) return elements / f->block * f->gguf->bytes;
    int64_t items = part == PART_CODES ? elements : ceil_div(elements, f->block);
    return ceil_div(items, items_per_element(f, dtype));
}

static Status check_format(Ctx *cx, const Node *n, int first, BlockFormat *f) {
    int choice = 0;
    int64_t checked = 0;
    TRY(node_choice(cx, n, "activations", CHOICES("f32", "int8"), &choice));
    TRY(node_bounded(cx, n, "depth", 0, 0, MAX_ELEMENTS, &checked));
    TRY(node_bounded(cx, n, "zero", 0, 0, 128, &checked));
    *f = block_format(n);
    const bool scaled = node_input(n, first + PART_SCALES);
    const bool shifted = node_input(n, first + PART_ZERO_POINTS);
    bool fits = f->gguf ? f->depth % f->block == 0 && !scaled && !shifted
                        : f->codes && scaled && f->block > 0 && f->block <= MAX_ELEMENTS &&
                              (f->block % 16 == 0 || f->block >= f->depth) &&
                              !(dtype_is_small_float(f->codes) && (shifted || f->zero));
    REQUIRE(cx, n, fits, "its attributes and inputs make no block format");
    return STATUS_OK;
}

Status check_parts(Ctx *cx, const Node *n, int first, Type *weight) {
    static const DTypeSet allowed[N_PARTS] = {DTYPE_BIT(DTYPE_U8), SCALE_TYPES,
                                              SCALE_TYPES | DTYPE_BIT(DTYPE_U8)};
    BlockFormat f;
    TRY(check_format(cx, n, first, &f));
    TRY(check_rank(cx, n, first, 1, MAX_RANK));
    Type shape = n->in[first]->type;
    for (int part = 0; part < N_PARTS; part++) {
        const Value *v = node_input(n, first + part);
        TRY(check_dtype(cx, n, first + part, allowed[part]));
        if (!v || v->type.rank == 0) continue;
        shape.dims[shape.rank - 1] = part_length(&f, part, v->type.dtype, f.depth);
        TRY(check_dims(cx, n, first + part, DIMS_OF(&shape)));
    }
    shape.dims[shape.rank - 1] = f.depth;
    return make_type(cx, n, DTYPE_F32, DIMS_OF(&shape), weight);
}

/* ---- Splitting */

void factor_parts(const Node *n, Factors *f, int first, int axis, int factor) {
    for (int i = first; i < first + N_PARTS; i++)
        if (node_input(n, i) && n->in[i]->type.rank) factor_input(f, i, axis, factor);
}

int factor_depth(const Node *n, Factors *f, int first, FactorKind kind, int64_t *unit) {
    const BlockFormat format = block_format(n);
    const bool in_blocks = !format.gguf && format.block < format.depth;
    *unit = !in_blocks ? DEPTH_UNIT : format.block % DEPTH_UNIT ? 2 * format.block : format.block;
    if (format.depth == 0 || format.depth % *unit) return -1;
    const int factor = factor_new(f, format.depth / *unit, kind);
    for (int part = 0; part < N_PARTS; part++) {
        const Value *v = node_input(n, first + part);
        if (!v || v->type.rank == 0) continue;
        bool in_units =
            format.gguf
                ? *unit % format.block == 0
                : part == PART_CODES ||
                      *unit % (format.block * items_per_element(&format, v->type.dtype)) == 0;
        if (!in_units) continue;
        int64_t length = part_length(&format, part, v->type.dtype, *unit);
        factor_input(f, first + part, v->type.rank - 1, factor);
        factor_input(f, first + part, v->type.rank - 1, factor_new(f, length, FACTOR_WHOLE));
    }
    return factor;
}

Range covering_bytes(const QuantFormat *format, Range elements) {
    if (range_length(elements) == 0) return (Range){0};
    return (Range){elements.begin / format->elements * format->bytes,
                   ceil_div(elements.end, format->elements) * format->bytes};
}

/* ---- Packing */

/* A part's tile as [matrices, rows, length]. All but its last two axes count as matrices. */
static const Operand *as_matrices(Call *c, const Operand *part, bool as_one) {
    if (!part || part->view.type.rank == 0) return part;
    const Type *t = &part->view.type;
    const int last = t->rank - 1, split = as_one ? 0 : last - 1;
    const Type shape = {.dtype = t->dtype,
                        .rank = 3,
                        .dims = {dims_product(t->dims, 0, split),
                                 dims_product(t->dims, split, last), t->dims[last]}};
    View view;
    if (!view_reshape(&part->view, &shape, &view)) {
        part = call_dense(c, part);
        view = view_dense(&shape);
    }
    Operand *matrices = call_view(c, part, &view);
    matrices->origin[2] = part->origin[last];
    return matrices;
}

/* Whether the tile of a part has the items from `wanted.begin` to `wanted.end`. */
static bool holds(const Operand *part, int per_element, Range wanted) {
    if (!part || part->view.type.rank == 0) return true;
    const Range held = {part->origin[2] * per_element,
                        (part->origin[2] + part->view.type.dims[2]) * per_element};
    return range_contains(held, wanted);
}

static bool pack_gguf(Call *c, const BlockFormat *f, const Operand **parts, Range depth,
                      QuantWeights *weights, Job *job) {
    const Range bytes = covering_bytes(f->gguf, depth);
    const Operand *blocks = parts[PART_CODES];
    if (!holds(blocks, 1, bytes) || depth.begin % DEPTH_UNIT || depth.end % DEPTH_UNIT)
        return false;
    if (blocks->view.strides[2] != 1) blocks = call_dense(c, blocks);
    View view = blocks->view;
    if (range_length(bytes)) view.offset += bytes.begin - blocks->origin[2];
    parts[PART_CODES] = call_view(c, blocks, &view);
    const QuantBlocks from = {.format = f->gguf,
                              .matrices = view.type.dims[0],
                              .n = view.type.dims[1],
                              .k = range_length(depth),
                              .skip = depth.begin % f->block,
                              .matrix_stride = view.strides[0],
                              .row_stride = view.strides[1]};
    *job = quant_pack_blocks_job(c->arena, &from, weights);
    return true;
}

/* Sets `array` to a part's items from `wanted.begin` on. The kernels count integers one by one, so
 * those that each have a byte lie several apart. */
static bool describe_part(Call *c, const BlockFormat *f, const Operand **part, Range wanted,
                          QuantArray *array) {
    if (!*part) return true;
    const DType dtype = (*part)->view.type.dtype;
    const int per_element = items_per_element(f, dtype);
    const int spacing = dtype == DTYPE_U8 ? 8 / dtype_bits(f->codes) : 1;
    const bool is_signed = f->codes == DTYPE_I8 || f->codes == DTYPE_I4 || f->codes == DTYPE_I2;
    *array = (QuantArray){.dtype = dtype == DTYPE_U8 && is_signed ? DTYPE_I8 : dtype};
    if ((*part)->view.type.rank == 0) return true;
    if (!holds(*part, per_element, wanted)) return false;
    if (per_element > 1 && (*part)->view.strides[2] != 1) *part = call_dense(c, *part);
    for (int axis = 0; axis < 3; axis++)
        array->strides[axis] = (*part)->view.strides[axis] * spacing;
    if (per_element > 1) array->strides[2] = 1;
    array->first = (wanted.begin - (*part)->origin[2] * per_element) * array->strides[2];
    return true;
}

static bool pack_onnx(Call *c, const BlockFormat *f, const Operand **parts, Range depth,
                      QuantWeights *weights, Job *job) {
    const bool one_block = f->block >= f->depth;
    const Range blocks = {depth.begin / f->block, ceil_div(depth.end, f->block)};
    QuantParts from = {
        .matrices = parts[PART_CODES]->view.type.dims[0],
        .n = parts[PART_CODES]->view.type.dims[1],
        .k = range_length(depth),
        .block = one_block ? round_up(max_i64(range_length(depth), 1), DEPTH_UNIT) : f->block,
        .bits = dtype_bits(f->codes),
        .zero = f->zero,
        .values = dtype_is_small_float(f->codes) ? code_values(c->arena, f->codes) : NULL};
    if ((!one_block && depth.begin % f->block) ||
        !describe_part(c, f, &parts[PART_CODES], depth, &from.codes) ||
        !describe_part(c, f, &parts[PART_SCALES], blocks, &from.scales) ||
        !describe_part(c, f, &parts[PART_ZERO_POINTS], blocks, &from.zero_points))
        return false;
    *job = quant_pack_parts_job(c->arena, &from, weights);
    return true;
}

static Status pack(Call *c, int first, Range depth, bool as_one, QuantWeights *weights,
                   const Operand **out) {
    const BlockFormat f = block_format(c->node);
    const Operand *parts[N_PARTS];
    for (int i = 0; i < N_PARTS; i++) parts[i] = as_matrices(c, call_input(c, first + i), as_one);
    if (range_length(depth) == 0) depth = (Range){0};
    Job job;
    bool fits = (f.gguf ? pack_gguf : pack_onnx)(c, &f, parts, depth, weights, &job);
    for (int i = 1; i < N_PARTS; i++)
        for (int axis = 0; axis < 2 && parts[i] && parts[i]->view.type.rank; axis++)
            fits &= parts[i]->view.type.dims[axis] == parts[PART_CODES]->view.type.dims[axis];
    REQUIRE(c->cx, c->node, fits, "the tiles of its operands do not fit each other");
    const char *recipe =
        arena_printf(c->arena, "blocks %s %d %d %" PRId64 " %" PRId64 " %" PRId64 " %" PRId64,
                     node_string(c->node, "format", ""), f.packed, f.zero, f.block, f.depth,
                     depth.begin, depth.end);
    const Type bytes = {.dtype = DTYPE_U8, .rank = 1, .dims = {quant_packed_bytes(weights)}};
    *out = call_derive_from(c, recipe, job, (Operands){parts, f.gguf ? 1 : N_PARTS}, &bytes);
    return STATUS_OK;
}

Status call_packed_blocks(Call *c, int first, Range depth, QuantWeights *weights,
                          const Operand **out) {
    return pack(c, first, depth, false, weights, out);
}

/* ---- dequantise and quantise */

static Status infer_dequantise(Ctx *cx, const Node *n, Type *out) {
    return check_parts(cx, n, 0, out);
}

/* A row of GGUF's blocks is cut between them, in the operand that holds them. */
static void factor_blocks(const Node *n, Factors *f, bool blocks_are_result) {
    const QuantFormat *format = quant_format_named(node_string(n, "format", ""));
    const Type *floats = blocks_are_result ? &n->in[0]->type : &n->out[0]->type;
    const int last = floats->rank - 1;
    const int factor = factor_new(f, floats->dims[last] / format->elements, FACTOR_FREE);
    factor_input(f, 0, last, factor);
    factor_result(f, 0, last, factor);
    (blocks_are_result ? factor_input
                       : factor_result)(f, 0, last, factor_new(f, format->elements, FACTOR_WHOLE));
    (blocks_are_result ? factor_result : factor_input)(f, 0, last,
                                                       factor_new(f, format->bytes, FACTOR_WHOLE));
}

static void factors_dequantise(const Node *n, Factors *f) {
    const Type *out = &n->out[0]->type;
    for (int axis = 0; axis < out->rank - 1; axis++) {
        int factor = factor_new(f, out->dims[axis], FACTOR_FREE);
        factor_result(f, 0, axis, factor);
        factor_parts(n, f, 0, axis, factor);
    }
    if (block_format(n).gguf) factor_blocks(n, f, false);
}

/* ONNX's formats are packed, and all their rows are looked up. */
static Status prepare_dequantise(Call *c) {
    const BlockFormat f = block_format(c->node);
    const int64_t elements = type_elements(&c->out[0]->view.type);
    if (f.gguf) {
        call_job(c, dequantise_job(c->arena, f.gguf, elements / f.block),
                 OPERANDS(call_dense(c, c->in[0])), OPERANDS(c->out[0]));
        return STATUS_OK;
    }
    const int64_t rows = elements / f.depth;
    QuantLookup all = {.n_indices = rows, .index_type = DTYPE_I64, .rows = rows};
    const Operand *packed = NULL;
    TRY(pack(c, 0, (Range){0, f.depth}, true, &all.weights, &packed));
    const Operand *indices =
        call_temporary(c, &(Type){.dtype = DTYPE_I64, .rank = 1, .dims = {rows}});
    call_job(c, iota_job(c->arena, lines_of(&indices->view.type, 0), NULL, 0), NO_OPERANDS,
             OPERANDS(indices));
    call_job(c, quant_lookup_job(c->arena, &all), OPERANDS(packed, indices), OPERANDS(c->out[0]));
    return STATUS_OK;
}

static Status infer_quantise(Ctx *cx, const Node *n, Type *out) {
    const QuantFormat *format = quant_format_named(node_string(n, "format", ""));
    TRY(check_dtype(cx, n, 0, SCALE_TYPES));
    TRY(check_rank(cx, n, 0, 1, MAX_RANK));
    *out = n->in[0]->type;
    int64_t *length = &out->dims[out->rank - 1];
    REQUIRE(cx, n, format && format->encode && *length % format->elements == 0,
            "cannot store %s in that format", type_text(&cx->scratch, out));
    *length = *length / format->elements * format->bytes;
    out->dtype = DTYPE_U8;
    return STATUS_OK;
}

static void factors_quantise(const Node *n, Factors *f) {
    for (int axis = 0; axis < n->out[0]->type.rank - 1; axis++) factor_pair(n, f, axis, 0, axis);
    factor_blocks(n, f, true);
}

static Status prepare_quantise(Call *c) {
    const QuantFormat *format = quant_format_named(node_string(c->node, "format", ""));
    call_job(c, quantise_job(c->arena, format, &c->in[0]->view), OPERANDS(c->in[0]),
             OPERANDS(c->out[0]));
    return STATUS_OK;
}

DEFINE_OP(dequantise, .min_in = 1, .max_in = N_PARTS, .attrs = BLOCK_ATTRS, .flags = OP_LOWERED,
          .infer = infer_dequantise, .factors = factors_dequantise, .prepare = prepare_dequantise,
          .strided = ALL_STRIDED);
DEFINE_OP(quantise, .min_in = 1, .max_in = 1, .attrs = "format:s!", .flags = OP_LOWERED,
          .infer = infer_quantise, .factors = factors_quantise, .prepare = prepare_quantise,
          .strided = ALL_STRIDED);
