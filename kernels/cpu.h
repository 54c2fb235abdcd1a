/* What the processor that we run on can do. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    ISA_PORTABLE,
    ISA_NEON,
    ISA_NEONDOT,    /* The dot products of bytes, and all of ISA_NEON. */
    ISA_AVX2,       /* With FMA and F16C. */
    ISA_AVX512,     /* AVX-512F, and all of ISA_AVX2. */
    ISA_AVX512BW,   /* AVX-512BW, DQ and VL, and all of ISA_AVX512. */
    ISA_AVX512VNNI, /* AVX-512 VNNI, and all of ISA_AVX512BW. */
    ISA_AMX,        /* Tiles of int8 and bf16, AVX-512 BF16, and all of ISA_AVX512VNNI. */
    ISA_END
} Isa;

typedef struct {
    Isa isa;                    /* The best that kernels may use. */
    int64_t l1_bytes, l2_bytes; /* Of one core's data caches. */
} Cpu;

/* Detected once. The environment variable MESHC_ISA, set to the name of an instruction set that
 * the processor has, makes that one the best; any other value has no effect. */
const Cpu *cpu(void);

/* Whether kernels may use `isa`: it is cpu()->isa, or a part of it. */
bool cpu_has(Isa isa);

/* The part of cpu()->isa that kernels on floats use. */
Isa cpu_float_isa(void);

/* As in MESHC_ISA and in the names of kernels' files: "portable", "avx2". */
const char *isa_name(Isa isa);
