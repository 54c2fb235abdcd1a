/* The table of block formats: GGUF's, in which a block of bytes holds its elements and scales.
 *
 * Every element is a small unsigned number, its code. A block has a factor, and perhaps an offset.
 * In the K formats each group of the block's elements multiplies those by small integers. */
#pragma once

#include "kernels/job.h"
#include "mesh/view.h"

/* How a factor or an offset is stored. QUANT_POWER is a byte e that stands for 2^(e - 128). */
typedef enum { QUANT_NONE, QUANT_U8, QUANT_POWER, QUANT_F16, QUANT_BF16, QUANT_F32 } QuantNumber;

static inline int quant_number_bytes(QuantNumber type) {
    return type == QUANT_F32 ? 4 : type >= QUANT_F16 ? 2 : type != QUANT_NONE;
}

/* The integers by which a group multiplies its block's factor and offset. */
typedef enum {
    QUANT_UNIFORM, /* None. */
    QUANT_BYTES,   /* A signed byte for each. */
    QUANT_NIBBLES  /* One byte: four bits for the factor, below four for the offset. */
} QuantMultipliers;

/* What codes stand for. With the group's `scale` and `offset`, an element is
 *   values[code] * scale         if there are values,
 *   table[code] * scale          if there is a table,
 *   (code - centre) * scale      if there is no offset,
 *   (code - offset) * scale      if the offset is a zero point, and else
 *   code * scale + offset. */
typedef struct {
    int bits;  /* Of a code. */
    int group; /* 16 or 32 elements, which share a scale. */
    int centre;
    QuantNumber factor, offset;
    QuantMultipliers multipliers;
    bool zero_point;
    const int8_t *table; /* For codes of 4 bits. */
    const float *values;
} QuantCoding;

enum { QUANT_MAX_ELEMENTS = 256, N_QUANT_FORMATS = 13 };

/* A block, taken apart. */
typedef struct {
    uint8_t codes[QUANT_MAX_ELEMENTS];
    uint16_t factor, offset; /* Their bits. */
    uint8_t multipliers[2]
                       [16]; /* By group: of the factor, and of the offset. Nibbles lie in [0]. */
} QuantBlock;

typedef struct {
    const char *name; /* In lower case: "q4_k". */
    int gguf_type;
    int elements, bytes; /* Of a block. */
    QuantCoding coding;
    void (*decode)(const uint8_t *restrict from, QuantBlock *restrict to);
    void (*encode)(const float *restrict from, uint8_t *restrict to); /* NULL for most formats. */
} QuantFormat;

extern const QuantFormat quant_formats[N_QUANT_FORMATS];

/* NULL if there is none. */
const QuantFormat *quant_format_named(const char *name);
const QuantFormat *quant_format_of_gguf(int64_t type);

/* Operands: dense blocks, and their elements in f32. */
Job dequantise_job(Arena *a, const QuantFormat *format, int64_t n_blocks);

/* For a format with `encode`. Operands: `from`, in f32, f16 or bf16, whose last axis is a whole
 * number of blocks; and those blocks, dense. */
Job quantise_job(Arena *a, const QuantFormat *format, const View *from);
