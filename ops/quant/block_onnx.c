#include "ops/quant/block_onnx.h"

#include "ops/quant/bytes.h"
#include "ops/quant/codes.h"

enum { LEAST_BLOCK = 16, STORED_FLOATS = FLOAT_TYPES & ~DTYPE_BIT(DTYPE_F64) };

/* ---- DequantizePacked */

static Status read_gguf_format(Ctx *cx, const Node *n, const QuantFormat **out) {
    const char *name = node_string(n, "format", ""), *own = after_prefix(name, "gguf:");
    *out = own ? quant_format_named(own) : NULL;
    if (*out) return STATUS_OK;
    Text known = {.arena = &cx->scratch};
    for (int i = 0; i < N_QUANT_FORMATS; i++)
        text_printf(&known, "%sgguf:%s", i ? ", " : "", quant_formats[i].name);
    return REFUSE_NODE(cx, n, "the format \"%s\" is not supported; those that are: %s", name,
                       text_string(&known));
}

static Status expand_dequantize_packed(Builder *b, const Node *n, Value **out) {
    Ctx *cx = b->cx;
    BlockFormat f = {0};
    DType to;
    Type rows;
    TRY(read_gguf_format(cx, n, &f.gguf));
    TRY(check_dtype(cx, n, 0, DTYPE_BIT(DTYPE_U8)));
    TRY(node_dtype(cx, n, "output_dtype", DTYPE_F32, &to));
    REQUIRE(cx, n, dtype_is_float(to), "output_dtype cannot be %s", dtype_name(to));
    TRY(make_type(cx, n, DTYPE_U8, node_ints(n, "shape"), &rows));
    REQUIRE(cx, n, rows.rank > 0 && rows.dims[rows.rank - 1] % f.gguf->elements == 0,
            "the shape is %s, but its last axis must hold whole blocks of %d elements",
            ints_text(&cx->scratch, DIMS_OF(&rows)), f.gguf->elements);
    f.depth = rows.dims[rows.rank - 1];
    rows.dims[rows.rank - 1] = f.depth / f.gguf->elements * f.gguf->bytes;
    TRY(check_dims(cx, n, 0, INTS(type_elements(&rows))));
    Value *parts[N_PARTS] = {build_reshape(b, n->in[0], DIMS_OF(&rows))};
    *out = build_cast(b, build_dequantised(b, &f, parts, node_string(n, "activations", NULL)), to);
    return STATUS_OK;
}

/* ---- Blocked DequantizeLinear */

/* Whether `v` looks as if it came from the model's file. Only speed and memory depend on it. */
static bool is_weight(const Value *v) {
    enum { MAX_STEPS = 16 };
    for (int i = 0; i < MAX_STEPS && v->def && v->def->n_in && v->def->in[0]; i++)
        v = v->def->in[0];
    return value_constant(v);
}

/* `parts` have the same rank or none, and their blocks lie along `axis`. */
static Value *build_along_axis(Builder *b, Value *const parts[N_PARTS], int axis, int64_t block) {
    const Type *shape = &parts[PART_CODES]->type;
    const BlockFormat f = {.codes = shape->dtype, .block = block, .depth = shape->dims[axis]};
    const int last = shape->rank - 1;
    Type blocks = *shape;
    blocks.dims[axis] = ceil_div(f.depth, block);
    Value *moved[N_PARTS] = {0};
    for (int i = 0; i < N_PARTS; i++) {
        Value *part = parts[i];
        if (!part) continue;
        if (part->type.dtype == DTYPE_F8E8M0) /* bf16 has the same exponents. */
            part = build_rounded(b, build_decoded(b, part), DTYPE_BF16);
        part = build_code_bytes(b, part);
        if (i != PART_CODES && part->type.rank) part = build_expand(b, part, DIMS_OF(&blocks));
        moved[i] = part->type.rank ? build_move_axis(b, part, axis, last) : part;
    }
    return build_move_axis(b, build_dequantised(b, &f, moved, NULL), last, axis);
}

static bool is_all_zero(Builder *b, Value *v) {
    const Tensor *t = build_peek(b, value_codes(v));
    for (int64_t i = 0; t && i < type_elements(&t->type); i++)
        if (tensor_int(t, i)) return false;
    return t;
}

/* The notice names no node, so that a model's weights share one. */
static Value *leave_widened(const Builder *b, const char *cause) {
    ctx_notice(b->cx, "quantised weights are widened to f32 where DequantizeLinear has %s", cause);
    return NULL;
}

Value *build_linear_weight(Builder *b, const Node *n) {
    Value *x = n->in[0], *parts[N_PARTS] = {x, n->in[1], node_input(n, 2)};
    const int rank = x->type.rank;
    int64_t block = node_int(n, "block_size", 0);
    bool fits = dtype_is_coded(x->type.dtype) || (block && (BYTE_TYPES & DTYPE_BIT(x->type.dtype)));
    if (!fits || rank < 2 || type_elements(&x->type) == 0 || !is_weight(x) ||
        !is_weight(n->in[1]) || n->in[1]->type.dtype == DTYPE_F64)
        return NULL;
    if (parts[PART_ZERO_POINTS] && dtype_is_small_float(x->type.dtype)) {
        if (!is_all_zero(b, parts[PART_ZERO_POINTS]))
            return leave_widened(b, "zero points beside a small float");
        parts[PART_ZERO_POINTS] = NULL;
    }
    const int64_t given = node_int(n, "axis", 1);
    const int stated = (int)(given < 0 ? given + rank : given);
    bool uniform = true;
    for (int i = PART_SCALES; i < N_PARTS; i++) uniform &= !parts[i] || is_single(parts[i]);
    for (int i = PART_SCALES; i < N_PARTS; i++)
        if (parts[i] && is_single(parts[i]))
            parts[i] = build_single(b, parts[i]);
        else if (parts[i] && !block)
            parts[i] = build_along(b, parts[i], stated, rank);
    /* With a scale for each row or column of a matrix, that is one block. */
    const int axis = uniform ? rank - 1 : block ? stated : rank - 1 - (stated == rank - 1);
    if (uniform || !block) block = x->type.dims[axis];
    if (block % LEAST_BLOCK && block < x->type.dims[axis])
        return leave_widened(b, "a block_size that is no multiple of 16");
    return build_along_axis(b, parts, axis, block);
}

/* ---- MatMulNBits and GatherBlockQuantized */

static bool is_block_size(int64_t block) {
    return block >= LEAST_BLOCK && block <= MAX_ELEMENTS && (block & (block - 1)) == 0;
}

static Status build_part(Builder *b, const Node *n, const char *what, Ints rows, int64_t length,
                         Value **part) {
    int64_t dims[MAX_RANK + 1];
    for (int i = 0; i < rows.n; i++) dims[i] = rows.at[i];
    dims[rows.n] = length;
    Type type;
    TRY(make_type(b->cx, n, (*part)->type.dtype, (Ints){dims, rows.n + 1}, &type));
    REQUIRE(b->cx, n, type_elements(&type) == type_elements(&(*part)->type),
            "the %s are %s, but must have as many elements as %s", what,
            type_text(&b->cx->scratch, &(*part)->type), type_text(&b->cx->scratch, &type));
    *part = build_reshape(b, *part, DIMS_OF(&type));
    return STATUS_OK;
}

/* `held` is how many codes a row has room for. */
static Status build_packed_weight(Builder *b, const Node *n, const NBits *from, int64_t held,
                                  Value **out) {
    Ctx *cx = b->cx;
    const int64_t per_byte = 8 / from->bits, blocks = ceil_div(from->depth, from->block);
    Value *parts[N_PARTS] = {from->codes, from->scales, from->zero_points};
    const DType zeros = from->zero_points ? from->zero_points->type.dtype : DTYPE_U8;
    REQUIRE(cx, n,
            from->codes->type.dtype == DTYPE_U8 &&
                (STORED_FLOATS & DTYPE_BIT(from->scales->type.dtype)) &&
                ((STORED_FLOATS | DTYPE_BIT(DTYPE_U8)) & DTYPE_BIT(zeros)),
            "the weights must be u8, their scales f32, f16 or bf16, and their zero points either");
    TRY(build_part(b, n, "weights", from->rows, held / per_byte, &parts[PART_CODES]));
    TRY(build_part(b, n, "scales", from->rows, blocks, &parts[PART_SCALES]));
    if (from->zero_points)
        TRY(build_part(b, n, "zero points", from->rows,
                       zeros == DTYPE_U8 ? ceil_div(blocks, per_byte) : blocks,
                       &parts[PART_ZERO_POINTS]));
    parts[PART_CODES] =
        build_slice(b, parts[PART_CODES], from->rows.n, 0, ceil_div(from->depth, per_byte));
    const BlockFormat f = {.codes = from->bits == 8   ? DTYPE_U8
                                    : from->bits == 4 ? DTYPE_U4
                                                      : DTYPE_U2,
                           .packed = true,
                           .zero = from->zero_points ? 0 : 1 << (from->bits - 1),
                           .block = from->block,
                           .depth = from->depth};
    *out = build_dequantised(b, &f, parts, from->int8 ? "int8" : NULL);
    return STATUS_OK;
}

static Status check_packing(Ctx *cx, const Node *n, int64_t bits, int64_t block) {
    REQUIRE(cx, n, bits == 2 || bits == 4 || bits == 8,
            "bits is %" PRId64 ", but must be 2, 4 or 8", bits);
    REQUIRE(cx, n, is_block_size(block),
            "block_size is %" PRId64 ", but must be a power of two from %d on", block, LEAST_BLOCK);
    return STATUS_OK;
}

Status build_nbits_weight(Builder *b, const Node *n, const NBits *from, Value **out) {
    const bool one_block = from->block == from->depth && from->depth > 0;
    TRY(check_packing(b->cx, n, from->bits, one_block ? LEAST_BLOCK : from->block));
    const int64_t held = round_up(round_up(from->depth, from->block), 8 / from->bits);
    return build_packed_weight(b, n, from, held, out);
}

static Status expand_matmul_nbits(Builder *b, const Node *n, Value **out) {
    enum { G_IDX = 4, BIAS = 5, LEVEL_INT8 = 4 };
    Ctx *cx = b->cx;
    int64_t columns, level;
    NBits weight = {.codes = n->in[1],
                    .scales = n->in[2],
                    .zero_points = node_input(n, 3),
                    .rows = {&columns, 1},
                    .bits = node_int(n, "bits", 4),
                    .block = node_int(n, "block_size", 0)};
    TRY(check_omitted(cx, n, G_IDX, "g_idx"));
    REQUIRE(cx, n, !node_int(n, "weight_prepacked", 0),
            "its weights are prepacked for a GPU; export the model for the CPU");
    TRY(check_floats(cx, n, INTS(0, 2, BIAS)));
    TRY(node_bounded(cx, n, "N", -1, 0, MAX_ELEMENTS, &columns));
    TRY(node_bounded(cx, n, "K", -1, 0, MAX_ELEMENTS, &weight.depth));
    TRY(node_bounded(cx, n, "accuracy_level", 0, 0, LEVEL_INT8, &level));
    TRY(check_dims(cx, n, BIAS, INTS(columns)));
    weight.int8 = level == LEVEL_INT8;
    Value *rows = NULL;
    TRY(build_nbits_weight(b, n, &weight, &rows));
    Value *y =
        build2(b, &op_MatMul, build_working_input(b, n, 0), build_transpose(b, rows, INTS(1, 0)));
    y = build_either(b, &op_Add, y, build_working_input(b, n, BIAS));
    *out = build_cast(b, y, n->in[0]->type.dtype);
    return STATUS_OK;
}

/* A table whose codes have a type of their own. */
static Status build_coded_table(Builder *b, const Node *n, int axis, int64_t block, Value **out) {
    Value *parts[N_PARTS] = {n->in[0], n->in[2], node_input(n, 3)};
    const bool floats = dtype_is_small_float(n->in[0]->type.dtype);
    Type blocks = n->in[0]->type;
    if (floats) TRY(check_omitted(b->cx, n, 3, "zero_points"));
    if (floats && block == 0)
        block = max_i64(blocks.dims[axis], 1);
    else
        TRY(check_packing(b->cx, n, dtype_bits(blocks.dtype), block));
    blocks.dims[axis] = ceil_div(blocks.dims[axis], block);
    TRY(check_dims(b->cx, n, 3, DIMS_OF(&blocks)));
    TRY(check_rank(b->cx, n, 2, blocks.rank, blocks.rank));
    for (int i = 0; floats && i < blocks.rank; i++)
        if (i != axis && n->in[2]->type.dims[i] == 1) blocks.dims[i] = 1;
    TRY(check_dims(b->cx, n, 2, DIMS_OF(&blocks)));
    *out = build_along_axis(b, parts, axis, block);
    return STATUS_OK;
}

static Status build_table(Builder *b, const Node *n, Value **out) {
    const Type *data = &n->in[0]->type;
    const int64_t block = node_int(n, "block_size", 128), bits = node_int(n, "bits", 4);
    int axis;
    TRY(check_dtype(b->cx, n, 0, CODED_INT_TYPES | SMALL_FLOAT_TYPES | DTYPE_BIT(DTYPE_U8)));
    TRY(check_dtype(b->cx, n, 2, STORED_FLOATS));
    TRY(check_same_dtype(b->cx, n, 0, 3));
    TRY(normalise_axis(b->cx, n, node_int(n, "quantize_axis", 1), data->rank, &axis));
    if (data->dtype != DTYPE_U8) return build_coded_table(b, n, axis, block, out);
    TRY(check_packing(b->cx, n, bits, block));
    REQUIRE(b->cx, n, axis == data->rank - 1, "u8 data must be quantised along their last axis");
    const NBits table = {.codes = n->in[0],
                         .scales = n->in[2],
                         .zero_points = node_input(n, 3),
                         .rows = {data->dims, axis},
                         .depth = data->dims[axis] * (8 / bits),
                         .bits = bits,
                         .block = block};
    return build_packed_weight(b, n, &table, table.depth, out);
}

/* An index outside the table gives zeros. */
static Status expand_gather_block_quantized(Builder *b, const Node *n, Value **out) {
    Value *table = NULL, *indices = n->in[1];
    int axis;
    TRY(check_dtype(b->cx, n, 1, INDEX_TYPES));
    TRY(build_table(b, n, &table));
    TRY(normalise_axis(b->cx, n, node_int(n, "gather_axis", 0), table->type.rank, &axis));
    const double length = (double)table->type.dims[axis];
    Value *inside = build_clamp(b, indices, -length, length - 1);
    Value *valid = build2(b, &op_Equal, inside, indices);
    Value *rows = build_gather(b, table, inside, axis);
    for (int i = axis + 1; i < table->type.rank; i++)
        valid = build_unsqueeze(b, valid, valid->type.rank);
    *out = build_cast(b, build_where(b, valid, rows, build_like(b, rows, 0)), n->in[2]->type.dtype);
    return STATUS_OK;
}

DEFINE_OP(DequantizePacked, .since = 29, .min_in = 1, .max_in = 1,
          .attrs = "activations:s format:s! output_dtype:i shape:I!",
          .limits = "Only the [formats that products read](quantisation.md#formats)",
          .expand = expand_dequantize_packed);
DEFINE_CONTRIB_OP(MatMulNBits, .min_in = 3, .max_in = 6,
                  .attrs = "K:i! N:i! accuracy_level:i bits:i block_size:i! weight_prepacked:i",
                  .limits = "No `g_idx`, and no prepacked or empty weights",
                  .expand = expand_matmul_nbits);
DEFINE_CONTRIB_OP(GatherBlockQuantized, .min_in = 3, .max_in = 4,
                  .attrs = "bits:i block_size:i gather_axis:i quantize_axis:i",
                  .limits = "u8 data only with blocks along the last axis",
                  .expand = expand_gather_block_quantized);
