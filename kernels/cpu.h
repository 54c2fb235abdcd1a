/* What the processor that we run on can do. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    ISA_PORTABLE,
    ISA_NEON,
    ISA_AVX2,   /* With FMA and F16C. */
    ISA_AVX512, /* AVX-512F, and all of ISA_AVX2. */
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

/* "portable", "neon", "avx2" or "avx512". */
const char *isa_name(Isa isa);
