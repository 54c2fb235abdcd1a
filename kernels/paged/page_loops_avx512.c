#include "kernels/paged/page_loops.h"

#ifdef __AVX512F__

#include "kernels/simd/math_avx512.h"

enum { MOST_VECTORS = 4 };

static inline void vec_store_f16(uint16_t *p, Vec x) {
    _mm256_storeu_si256((__m256i *)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels/paged/page_loops_body.h"

const PageLoops *page_loops_avx512(void) { return &loops; }

#else

const PageLoops *page_loops_avx512(void) { return NULL; }

#endif
