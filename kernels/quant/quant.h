/* Block-quantised weights as jobs: packing them at load, and the products and lookups that read
 * them packed. They stay about as small as in their file. */
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/quant/format.h"

/* Packed matrices of `n` rows of `k` elements. The packing jobs fill this in. */
typedef struct {
    QuantCoding coding;
    int64_t matrices, n, k;
    /* A row is cut into spans, each with its own factor and offset. A span has this many steps of
     * 32 elements, but the first lacks `skipped` of them. */
    int64_t span_steps, skipped;
} QuantWeights;

int64_t quant_packed_bytes(const QuantWeights *w);

/* A tile of GGUF's blocks. The blocks of a row are adjacent. */
typedef struct {
    const QuantFormat *format;
    int64_t matrices, n, k; /* k is a multiple of 32. */
    int64_t skip;           /* The elements of a row's first block before the tile: likewise. */
    int64_t matrix_stride, row_stride; /* In bytes. */
} QuantBlocks;

/* Operands: the block that holds the tile's first element, and the packed bytes. */
Job quant_pack_blocks_job(Arena *a, const QuantBlocks *from, QuantWeights *packed);

/* Item (matrix, row, i) is number first + matrix * strides[0] + row * strides[1] + i * strides[2].
 * Integers of fewer than 8 bits share bytes, from the low bits up, and count one by one. */
typedef struct {
    DType dtype; /* f32, f16 or bf16; u8 or i8 for integers of the codes' bits. */
    int64_t first, strides[3];
} QuantArray;

/* A tile of ONNX's weights, (code - zero point) * scale, whose parts are tensors of their own. Each
 * `block` elements of a row share an item of `scales` and one of `zero_points`. */
typedef struct {
    int64_t matrices, n, k; /* Any k. */
    /* As in QuantBlocks. Both are multiples of 16, or else one block holds a row of the tile. */
    int64_t block, skip;
    int bits; /* 2, 4 or 8. */
    QuantArray codes, scales;
    /* Of the codes' type, or floats if that is u8. With DTYPE_UNKNOWN, `zero` stands for all. */
    QuantArray zero_points;
    int zero;
    /* For the small floats: what each of the 1 << bits codes stands for. It must outlast the jobs.
     * Codes are then u8, there are no zero points, and products read their other operand as f32. */
    const float *values;
} QuantParts;

/* Operands: the codes, the scales, the zero points or NULL, and the packed bytes. */
Job quant_pack_parts_job(Arena *a, const QuantParts *from, QuantWeights *packed);

/* The operands of a product's jobs. The bias, the residual and the choices may be NULL. The work
 * space is 64-byte aligned. All that hold real numbers are f32. */
enum {
    QUANT_A,
    QUANT_WEIGHTS,
    QUANT_BIAS,
    QUANT_RESIDUAL,
    QUANT_CHOICES,
    QUANT_WORK,
    QUANT_C,
    QUANT_OPERANDS
};

/* c[m][n] = activation(a[m][k] * transposed weights + bias + residual). */
typedef struct {
    QuantWeights weights;
    int64_t m;
    int64_t a_row, residual_row, c_row; /* The elements of a row are adjacent. */
    /* Lets A be rounded to 8 bits: to int8 with a scale for each 32 elements, or, with many rows on
     * a processor with AMX, to bf16, as the weights then are. */
    bool int8;
    /* If not 0, row i of the result is row i / choices of A times the matrix that item i of a dense
     * i64 operand names. Only the chosen matrices are read. The bias is [matrices][n]. */
    int64_t choices;
    Activation activation;
    bool gates; /* The residual is not added: it multiplies what the activation gives. */
} QuantProduct;

/* They run in turn, on the same operands. Only the last writes C; the others write the work space,
 * which may be NULL if it has no bytes. */
typedef struct {
    Job at[3];
    int n;
    int64_t work_bytes;
} QuantJobs;

QuantJobs quant_product_jobs(Arena *a, const Target *target, const QuantProduct *product);

/* Rows of one matrix, which is a tile of a table. */
typedef struct {
    QuantWeights weights;
    int64_t n_indices;
    DType index_type; /* i32 or i64. Negative indices count from the table's end. */
    /* The table has `rows` rows, and the tile starts at `first_row`. The others' rows give zeros.
     */
    int64_t rows, first_row;
    bool forgiving; /* An index outside the table gives zeros too, and is no error. */
} QuantLookup;

/* Operands: the packed bytes, the dense indices, and a dense f32 result [n_indices][k]. */
Job quant_lookup_job(Arena *a, const QuantLookup *lookup);
