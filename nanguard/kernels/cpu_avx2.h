/* The glances of cpu_blocks.c in AVX2. Only these functions are compiled for it, and they are
 * called only where the processor has it, so one build runs on any x86-64. Each reads 128 bytes a
 * turn and leaves the remainder to its portable twin. */

#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define TURN 128

static int has_avx2(void) {
    unsigned a, b, c, d;
    int has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

AVX2 static inline __m256i load_vector(const char *data, int index) {
    return _mm256_loadu_si256((const __m256i *)data + index);
}

AVX2 static inline __m256 add_square(__m256 sum, __m256 values) {
    return _mm256_fmadd_ps(values, values, sum);
}

AVX2 static inline double sum_of_lanes(const __m256 sums[4]) {
    __m256 eight = _mm256_add_ps(_mm256_add_ps(sums[0], sums[1]), _mm256_add_ps(sums[2], sums[3]));
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

AVX2 static inline int32_t largest_int32(__m256i tops) {
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(tops), _mm256_extracti128_si256(tops, 1));
    __m128i two = _mm_max_epi32(four, _mm_srli_si128(four, 8));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_srli_si128(two, 4)));
}

AVX2 static inline uint16_t largest_uint16(__m256i tops) {
    return (uint16_t)(largest_int32(_mm256_max_epu16(tops, _mm256_slli_epi32(tops, 16))) >> 16);
}

AVX2 static inline Glance with_remainder(Glance glance, const char *data, const char *end, int format) {
    if (data == end) return glance;
    _mm256_zeroupper(); /* the portable code is SSE, which is slow after AVX without this */
    Glance rest = portable_glances[format](data, (size_t)(end - data) / item_size(format));
    return (Glance){larger(glance.absmax, rest.absmax), glance.squares + rest.squares};
}

AVX2 static Glance avx2_float32(const char *data, size_t count) {
    const char *end = data + count * 4;
    __m256i tops = _mm256_setzero_si256(), magnitude = _mm256_set1_epi32(FLOAT32_MAGNITUDE);
    __m256 sums[4] = {0};
    for (; end - data >= TURN; data += TURN) {
        for (int i = 0; i < 4; i++) {
            __m256i bits = _mm256_and_si256(load_vector(data, i), magnitude);
            tops = _mm256_max_epi32(tops, bits);
            sums[i] = add_square(sums[i], _mm256_castsi256_ps(bits));
        }
    }
    Glance glance = {float_of(largest_int32(tops)), sum_of_lanes(sums)};
    return with_remainder(glance, data, end, FLOAT32);
}

AVX2 static Glance avx2_float16(const char *data, size_t count) {
    const char *end = data + count * 2;
    __m256i tops = _mm256_setzero_si256(), magnitude = _mm256_set1_epi16(0x7fff);
    __m256 sums[8] = {0};
    for (; end - data >= TURN; data += TURN) {
        for (int i = 0; i < 4; i++)
            tops = _mm256_max_epu16(tops, _mm256_and_si256(load_vector(data, i), magnitude));
        for (int i = 0; i < 8; i++)
            sums[i] = add_square(sums[i], _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)data + i)));
    }
    Glance glance = {float_of_half(largest_uint16(tops)), sum_of_lanes(sums) + sum_of_lanes(sums + 4)};
    return with_remainder(glance, data, end, FLOAT16);
}

AVX2 static Glance avx2_bfloat16(const char *data, size_t count) {
    const char *end = data + count * 2;
    __m256i tops = _mm256_setzero_si256(), magnitude = _mm256_set1_epi16(0x7fff);
    __m256i upper = _mm256_set1_epi32(0x7fff0000);
    __m256 sums[8] = {0};
    for (; end - data >= TURN; data += TURN) {
        for (int i = 0; i < 4; i++) {
            __m256i pairs = load_vector(data, i);
            tops = _mm256_max_epu16(tops, _mm256_and_si256(pairs, magnitude));
            sums[i] = add_square(sums[i], _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)));
            sums[i + 4] = add_square(sums[i + 4], _mm256_castsi256_ps(_mm256_and_si256(pairs, upper)));
        }
    }
    Glance glance = {float_of(largest_uint16(tops) << 16), sum_of_lanes(sums) + sum_of_lanes(sums + 4)};
    return with_remainder(glance, data, end, BFLOAT16);
}

/* AVX2 has no 64-bit integer maximum. The float one may drop a NaN, but the sum keeps it. */
AVX2 static Glance avx2_float64(const char *data, size_t count) {
    const char *end = data + count * 8;
    __m256i magnitude = _mm256_set1_epi64x(INT64_MAX);
    __m256d tops[4] = {0}, sums[4] = {0};
    for (; end - data >= TURN; data += TURN) {
        for (int i = 0; i < 4; i++) {
            __m256d values = _mm256_castsi256_pd(_mm256_and_si256(load_vector(data, i), magnitude));
            tops[i] = _mm256_max_pd(tops[i], values);
            sums[i] = _mm256_fmadd_pd(values, values, sums[i]);
        }
    }
    __m256d top = _mm256_max_pd(_mm256_max_pd(tops[0], tops[1]), _mm256_max_pd(tops[2], tops[3]));
    __m256d sum = _mm256_add_pd(_mm256_add_pd(sums[0], sums[1]), _mm256_add_pd(sums[2], sums[3]));
    Glance glance = {larger(larger(top[0], top[1]), larger(top[2], top[3])),
                     sum[0] + sum[1] + sum[2] + sum[3]};
    return with_remainder(glance, data, end, FLOAT64);
}

static const GlanceFunction avx2_glances[] = {
    NULL, avx2_float16, avx2_bfloat16, avx2_float32, avx2_float64};
