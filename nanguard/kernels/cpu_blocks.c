/* Measures one block of contiguous elements, which need not be aligned.
 *
 * A glance takes the largest magnitude and the plain sum of squares, at the speed of memory. That
 * is the whole answer unless the sum is NaN or Inf, or the values are so small that their squares
 * underflow. Only then is the block read again, from the cache, to count and to rescale. */

#include "cpu_scan.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define LANES 16 /* independent sums, which compilers turn into vector registers */
#define FLOAT32_INF 0x7f800000
#define FLOAT32_MAGNITUDE 0x7fffffff

typedef struct {
    double absmax, squares;
} Glance;

typedef Glance (*GlanceFunction)(const char *data, size_t count);

static inline float float_of(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline int32_t bits_at(const char *data, size_t index) {
    int32_t bits;
    memcpy(&bits, data + index * sizeof bits, sizeof bits);
    return bits;
}

static inline double double_at(const char *data, size_t index) {
    double value;
    memcpy(&value, data + index * sizeof value, sizeof value);
    return value;
}

static inline double larger(double a, double b) { return a > b ? a : b; }

/* Without a branch, so that loops over it are vectorised. */
static inline float float_of_half(uint16_t half) {
    int32_t magnitude = half & 0x7fff, subnormal_bits;
    float subnormal = (float)magnitude * 0x1p-24f;
    memcpy(&subnormal_bits, &subnormal, sizeof subnormal);
    int32_t bits = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
    int32_t is_subnormal = -(magnitude < 0x400);
    bits = (subnormal_bits & is_subnormal) | (bits & ~is_subnormal);
    return float_of(bits | (int32_t)((uint32_t)(half & 0x8000) << 16));
}

static void widen(float *values, const char *data, size_t count, int format) {
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, data + i * sizeof half, sizeof half);
        values[i] = format == FLOAT16 ? float_of_half(half) : float_of((int32_t)((uint32_t)half << 16));
    }
}

/* Portable glances */

static Glance glance_float32(const char *data, size_t count) {
    int32_t top = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t magnitude = bits_at(data, i) & FLOAT32_MAGNITUDE;
        top = magnitude > top ? magnitude : top;
    }
    float lanes[LANES] = {0};
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        float values[LANES];
        memcpy(values, data + i * sizeof(float), sizeof values);
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += values[lane] * values[lane];
    }
    Glance glance = {float_of(top), 0};
    for (int lane = 0; lane < LANES; lane++) glance.squares += lanes[lane];
    for (; i < count; i++) {
        double value = float_of(bits_at(data, i));
        glance.squares += value * value;
    }
    return glance;
}

static Glance glance_float16(const char *data, size_t count) {
    float values[BLOCK];
    if (!count) return (Glance){0, 0};
    widen(values, data, count, FLOAT16);
    return glance_float32((const char *)values, count);
}

static Glance glance_bfloat16(const char *data, size_t count) {
    float values[BLOCK];
    if (!count) return (Glance){0, 0};
    widen(values, data, count, BFLOAT16);
    return glance_float32((const char *)values, count);
}

static Glance glance_float64(const char *data, size_t count) {
    Glance glance = {0, 0};
    for (size_t i = 0; i < count; i++) {
        double value = double_at(data, i);
        glance.absmax = larger(fabs(value), glance.absmax);
        glance.squares += value * value;
    }
    return glance;
}

static const GlanceFunction portable_glances[] = {
    NULL, glance_float16, glance_bfloat16, glance_float32, glance_float64};
static const GlanceFunction *glances = portable_glances;

#if defined(__x86_64__) && defined(__GNUC__)
#include "cpu_avx2.h"
#endif

const char *choose_instructions(int allow_vector) {
#ifdef AVX2
    if (allow_vector && has_avx2()) {
        glances = avx2_glances;
        return "AVX2";
    }
#endif
    (void)allow_vector;
    glances = portable_glances;
    return "portable";
}

/* The second look */

static void add_float32_carefully(Sums *sums, const char *data, size_t count) {
    int32_t nan = 0, posinf = 0, neginf = 0, top = 0;
    float finite[BLOCK + LANES];
    for (size_t i = 0; i < count; i++) {
        int32_t bits = bits_at(data, i), magnitude = bits & FLOAT32_MAGNITUDE;
        nan += magnitude > FLOAT32_INF;
        posinf += bits == FLOAT32_INF;
        neginf += bits == (INT32_MIN | FLOAT32_INF);
        magnitude &= -(magnitude < FLOAT32_INF);
        top = magnitude > top ? magnitude : top;
        finite[i] = float_of(magnitude);
    }
    memset(finite + count, 0, LANES * sizeof(float));
    double lanes[LANES] = {0}; /* float64 holds the square of any float32 */
    for (size_t i = 0; i < count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += (double)finite[i + lane] * finite[i + lane];
    Sums block = {nan, posinf, neginf, float_of(top), 0, 0, 0};
    for (int lane = 0; lane < LANES; lane++) block.squares += lanes[lane];
    add_sums(sums, &block, 1);
}

static void add_float64_carefully(Sums *sums, const char *data, size_t count) {
    Sums block = {0};
    for (size_t i = 0; i < count; i++) {
        double value = double_at(data, i);
        block.nan += value != value;
        block.posinf += value > DBL_MAX;
        block.neginf += value < -DBL_MAX;
        if (fabs(value) <= DBL_MAX) block.absmax = larger(fabs(value), block.absmax);
    }
    double scale = block.absmax > 0x1p450 ? 0x1p-600 : block.absmax < 0x1p-450 ? 0x1p600 : 1;
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        double value = double_at(data, i);
        if (fabs(value) <= DBL_MAX) squares += (value * scale) * (value * scale);
    }
    *(scale < 1 ? &block.huge_squares : scale > 1 ? &block.tiny_squares : &block.squares) = squares;
    add_sums(sums, &block, 1);
}

void add_block(Sums *sums, const char *data, size_t count, int format) {
    Glance glance = glances[format](data, count);
    double smallest_safe = format == FLOAT64 ? 0x1p-450 : 0x1p-45;
    if (glance.squares < 0x1p900 && (glance.absmax >= smallest_safe || glance.absmax == 0)) {
        sums->absmax = larger(glance.absmax, sums->absmax);
        sums->squares += glance.squares;
    } else if (format == FLOAT64) {
        add_float64_carefully(sums, data, count);
    } else if (format == FLOAT32) {
        add_float32_carefully(sums, data, count);
    } else {
        float values[BLOCK];
        widen(values, data, count, format);
        add_float32_carefully(sums, (const char *)values, count);
    }
}

void add_sums(Sums *sums, const Sums *part, int64_t times) {
    sums->nan += part->nan * times;
    sums->posinf += part->posinf * times;
    sums->neginf += part->neginf * times;
    sums->absmax = larger(part->absmax, sums->absmax);
    sums->squares += part->squares * (double)times;
    sums->tiny_squares += part->tiny_squares * (double)times;
    sums->huge_squares += part->huge_squares * (double)times;
}

Figures figures_of(const Sums *sums) {
    double norm = sqrt(sums->squares);
    if (sums->tiny_squares != 0) norm = hypot(norm, sqrt(sums->tiny_squares) * 0x1p-600);
    if (sums->huge_squares != 0) norm = hypot(norm, sqrt(sums->huge_squares) * 0x1p600);
    /* Rounding in float32 must not put a norm below its largest element. */
    return (Figures){sums->nan, sums->posinf, sums->neginf, sums->absmax, larger(norm, sums->absmax)};
}
