/* All kernels share these definitions. library.py compiles them with the model's widths, each a multiple of 32.

Tensors hold `real` numbers, in the model's precision. All arithmetic but a bf16 matrix product is in fp32. */

#pragma once
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>

#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 8 };
#define ORDER (bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 4 };
#define ORDER (bits){0, 1, 2, 3, 4, 5, 6, 7}
#else
enum { LANES = 4, ROWS = 4 };
#define ORDER (bits){0, 1, 2, 3}
#endif
enum {
    TILE = 3,  /* ROWS rows of this many vectors fill the registers */
    KEYS = 64, /* attention takes this many keys at a time */
    SPAN = SIZE / LANES,
    GROUP = HEADS / KEY_HEADS,
    QUERIES = HEADS * SIZE,
    SHARED = KEY_HEADS * SIZE,
};

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t bits __attribute__((vector_size(4 * LANES)));
#define INLINE static inline __attribute__((always_inline))
#define FOR(i, count) for (int64_t i = 0; i < (count); i++)
#define BY(step, i, count) for (int64_t i = 0; i < (count); i += (step))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") FOR(i, count)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define PARALLEL _Pragma("omp parallel num_threads(threads)")
#define DIVIDED _Pragma("omp for schedule(static)")
#define ALIGNED _Alignas(64)
#define FLOATS(vectors) ((float *)(vectors))

#if BF16 /* This compiles only for a processor with bf16 instructions. */
typedef uint16_t real;
INLINE float widen(real x) { return (union { uint32_t word; float number; }){(uint32_t)x << 16}.number; }
INLINE vec load(const real *at) { return (vec)((bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)at)) << 16); }
INLINE void store(real *at, vec x) { _mm256_storeu_si256((void *)at, (__m256i)_mm512_cvtneps_pbh(x)); }
#else
typedef float real;
INLINE float widen(real x) { return x; }
INLINE vec load(const real *at) { return *(const vec *)at; }
INLINE void store(real *at, vec x) { *(vec *)at = x; }
#endif

/* Holds a vector in a register. gcc would load it again for each use, and the loads would then limit a product. */
INLINE vec in_register(vec x) {
    __asm__("" : "+v"(x));
    return x;
}

INLINE vec all(float x) { return x - (vec){0}; }
INLINE vec choose(bits where, vec yes, vec no) { return (vec)(((bits)yes & where) | ((bits)no & ~where)); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

INLINE float sum_of(vec x) {
    UNROLLED(step, __builtin_ctz(LANES)) x += __builtin_shuffle(x, ORDER ^ (1 << (int)step));
    return x[0];
}

INLINE float largest(vec x) {
    UNROLLED(step, __builtin_ctz(LANES)) x = larger(x, __builtin_shuffle(x, ORDER ^ (1 << (int)step)));
    return x[0];
}

/* Returns e^x for x <= 0, as 2^n times a Taylor series. It is 0 below -60, so that no slow denormal number arises. */
INLINE vec exponential(vec x) {
    vec shifted = x * 1.44269504f + 12582912.0f, n = shifted - 12582912.0f; /* adding 1.5 * 2^23 rounds */
    vec rest = x - n * 0.693359375f + n * 2.12194440e-4f, sum = all(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED(term, 7) sum = sum * rest + terms[term];
    return choose(x < -60, all(0), sum * (vec)(((bits)shifted + 127) << 23));
}

INLINE vec sigmoid(vec x) {
    vec small = exponential(choose(x > 0, -x, x));
    return choose(x > 0, all(1), small) / (1 + small);
}
