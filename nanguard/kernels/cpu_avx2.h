/* The glance of cpu_blocks.c in AVX2. Only these functions are compiled for it, and they are
 * called only where the processor has it, so one build runs on any x86-64. */

#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))

static int has_avx2(void) {
    unsigned a, b, c, d;
    int has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

AVX2 static inline __m256i load_magnitudes(const char *data, __m256i mask) {
    return _mm256_and_si256(_mm256_loadu_si256((const __m256i *)data), mask);
}

AVX2 static inline __m256 add_square(__m256 sum, __m256 values) {
    return _mm256_fmadd_ps(values, values, sum);
}

AVX2 static inline double sum_of_lanes(const __m256 sums[STREAMS]) {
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

AVX2 static inline Glance avx2_float32(const char *data, const char *end, size_t gap) {
    __m256i tops = _mm256_setzero_si256(), mask = _mm256_set1_epi32(FLOAT32_MAGNITUDE);
    __m256 sums[STREAMS] = {0};
    for (; data < end; data += 64) {
        for (int i = 0; i < STREAMS; i++) {
            __m256i first = load_magnitudes(data + i * gap, mask);
            __m256i second = load_magnitudes(data + i * gap + 32, mask);
            tops = _mm256_max_epi32(tops, _mm256_max_epi32(first, second));
            sums[i] = add_square(sums[i], _mm256_castsi256_ps(first));
            sums[i] = add_square(sums[i], _mm256_castsi256_ps(second));
        }
    }
    return (Glance){float_of(largest_int32(tops)), sum_of_lanes(sums)};
}

AVX2 static inline Glance avx2_float16(const char *data, const char *end, size_t gap) {
    __m256i tops = _mm256_setzero_si256(), mask = _mm256_set1_epi16(0x7fff);
    __m256 low[STREAMS] = {0}, high[STREAMS] = {0};
    for (; data < end; data += 32) {
        for (int i = 0; i < STREAMS; i++) {
            const __m128i *halves = (const __m128i *)(data + i * gap);
            tops = _mm256_max_epu16(tops, load_magnitudes(data + i * gap, mask));
            low[i] = add_square(low[i], _mm256_cvtph_ps(_mm_loadu_si128(halves)));
            high[i] = add_square(high[i], _mm256_cvtph_ps(_mm_loadu_si128(halves + 1)));
        }
    }
    return (Glance){float_of_half(largest_uint16(tops)), sum_of_lanes(low) + sum_of_lanes(high)};
}

AVX2 static inline Glance avx2_bfloat16(const char *data, const char *end, size_t gap) {
    __m256i tops = _mm256_setzero_si256(), mask = _mm256_set1_epi16(0x7fff);
    __m256i upper = _mm256_set1_epi32(0x7fff0000);
    __m256 low[STREAMS] = {0}, high[STREAMS] = {0};
    for (; data < end; data += 32) {
        for (int i = 0; i < STREAMS; i++) {
            __m256i pairs = load_magnitudes(data + i * gap, mask);
            tops = _mm256_max_epu16(tops, pairs);
            low[i] = add_square(low[i], _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)));
            high[i] = add_square(high[i], _mm256_castsi256_ps(_mm256_and_si256(pairs, upper)));
        }
    }
    float absmax = float_of_bfloat16(largest_uint16(tops));
    return (Glance){absmax, sum_of_lanes(low) + sum_of_lanes(high)};
}

AVX2 static inline Glance avx2_float64(const char *data, const char *end, size_t gap) {
    __m256i mask = _mm256_set1_epi64x(INT64_MAX);
    __m256d tops[STREAMS] = {0}, sums[STREAMS] = {0};
    for (; data < end; data += 32) {
        for (int i = 0; i < STREAMS; i++) {
            __m256d values = _mm256_castsi256_pd(load_magnitudes(data + i * gap, mask));
            tops[i] = _mm256_max_pd(tops[i], values);
            sums[i] = _mm256_fmadd_pd(values, values, sums[i]);
        }
    }
    __m256d top = _mm256_max_pd(_mm256_max_pd(tops[0], tops[1]), _mm256_max_pd(tops[2], tops[3]));
    __m256d sum = _mm256_add_pd(_mm256_add_pd(sums[0], sums[1]), _mm256_add_pd(sums[2], sums[3]));
    double absmax = larger(larger(top[0], top[1]), larger(top[2], top[3]));
    return (Glance){absmax, sum[0] + sum[1] + sum[2] + sum[3]};
}

AVX2 static Glance avx2_glance(const char *data, size_t count, size_t gap, int format) {
    const char *end = data + count * item_size(format);
    if (format == FLOAT32) return avx2_float32(data, end, gap);
    if (format == FLOAT16) return avx2_float16(data, end, gap);
    if (format == BFLOAT16) return avx2_bfloat16(data, end, gap);
    return avx2_float64(data, end, gap);
}
