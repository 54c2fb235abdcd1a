#include "kernels/paged/page_loops.h"

#ifdef __AVX2__

#include "kernels/simd/math_avx2.h"

enum { MOST_VECTORS = 2 };

static inline void vec_store_f16(uint16_t *p, Vec x) {
    _mm_storeu_si128((__m128i *)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#include "kernels/paged/page_loops_body.h"

const PageLoops *page_loops_avx2(void) { return &loops; }

#else

const PageLoops *page_loops_avx2(void) { return NULL; }

#endif
