/* For kernels that are written once and compiled for many constants. */
#pragma once

#define OUT_OF_LINE static __attribute__((noinline))

#if defined(__SANITIZE_ADDRESS__)
#define SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SANITIZED
#endif
#endif

/* Specialising would take minutes to compile where every vector operation is a loop or a check. */
#if defined(EMULATED_INTRINSICS) || defined(SANITIZED)
#define SPECIALISED OUT_OF_LINE
#define UNROLLED
#elif defined(__clang__)
#define SPECIALISED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define SPECIALISED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif
