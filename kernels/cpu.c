#include "kernels/cpu.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__aarch64__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#endif

static Cpu detected;

static const struct {
    const char *name;
    Isa extends;
} isas[ISA_END] = {
    [ISA_PORTABLE] = {"portable", ISA_PORTABLE},
    [ISA_NEON] = {"neon", ISA_PORTABLE},
    [ISA_NEONDOT] = {"neondot", ISA_NEON},
    [ISA_AVX2] = {"avx2", ISA_PORTABLE},
    [ISA_AVX512] = {"avx512", ISA_AVX2},
    [ISA_AVX512BW] = {"avx512bw", ISA_AVX512},
    [ISA_AVX512VNNI] = {"avx512vnni", ISA_AVX512BW},
    [ISA_AMX] = {"amx", ISA_AVX512VNNI},
};

const char *isa_name(Isa isa) { return isas[isa].name; }

static bool isa_includes(Isa whole, Isa part) {
    while (whole > part) whole = isas[whole].extends;
    return whole == part;
}

#if defined(__x86_64__)
enum { KNOWN_STATES = 0x1021, REQUEST_STATE = 0x1023, TILE_DATA = 18 }; /* For arch_prctl. */

/* Whether Linux can save the tiles. */
static bool has_amx(void) {
    enum { TILE_BF16_INT8 = 1 << 24 | 1 << 22 | 1 << 25 };
    unsigned a, b, c, d;
    uint64_t states = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & TILE_BF16_INT8) == TILE_BF16_INT8 &&
           __builtin_cpu_supports("avx512bf16") &&
           syscall(SYS_arch_prctl, KNOWN_STATES, &states) == 0 && (states >> TILE_DATA & 1);
}
#endif

static Isa best_isa(void) {
#if defined(__x86_64__)
    /* These also check that the system saves the registers. F16C is older than AVX2. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return ISA_PORTABLE;
    if (!__builtin_cpu_supports("avx512f")) return ISA_AVX2;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return ISA_AVX512;
    if (!__builtin_cpu_supports("avx512vnni")) return ISA_AVX512BW;
    return has_amx() ? ISA_AMX : ISA_AVX512VNNI;
#elif defined(__aarch64__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? ISA_NEONDOT : ISA_NEON;
#else
    return ISA_PORTABLE;
#endif
}

static void detect(void) {
    Isa best = best_isa();
    detected = (Cpu){.isa = best, .l1_bytes = 32 << 10, .l2_bytes = 512 << 10};
    const char *wanted = getenv("MESHC_ISA");
    for (Isa isa = 0; wanted && isa < ISA_END; isa++)
        if (strcmp(wanted, isa_name(isa)) == 0 && isa_includes(best, isa)) detected.isa = isa;
#ifdef _SC_LEVEL2_CACHE_SIZE
    /* Virtual machines and many ARM systems report nothing. */
    long l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE), l2 = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (l1 >= 16 << 10) detected.l1_bytes = l1;
    if (l2 >= 128 << 10) detected.l2_bytes = l2;
#endif
}

const Cpu *cpu(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
    return &detected;
}

static bool may_use_tiles;

static void ask_for_tiles(void) {
#if defined(__x86_64__)
    may_use_tiles = syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA) == 0;
#endif
}

/* Linux refuses the tiles if any thread has a signal stack too small to save them, and once it has
 * agreed it refuses such stacks. The process may be another program's, so we ask only when a kernel
 * wants them. */
bool cpu_has(Isa isa) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!isa_includes(cpu()->isa, isa)) return false;
    if (isa == ISA_AMX) pthread_once(&once, ask_for_tiles);
    return isa != ISA_AMX || may_use_tiles;
}

Isa cpu_float_isa(void) {
    return cpu_has(ISA_AVX512) ? ISA_AVX512 : cpu_has(ISA_NEON) ? ISA_NEON : cpu()->isa;
}
