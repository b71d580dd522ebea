/* Measures contiguous elements, which need not be aligned, a block at a time.
 *
 * A glance takes the largest magnitude and the plain sum of squares, at the speed of memory. That
 * is the whole answer unless the sum is NaN or Inf, or the values are so small that their squares
 * underflow. Only then is the block read again, from the cache, to count and to rescale.
 *
 * A glance reads four blocks that lie far apart. One sequential stream leaves a core waiting for
 * memory; four keep more of its prefetchers busy. */

#include "cpu_scan.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define STREAMS 4
#define LANES 16 /* independent sums, which compilers turn into vector registers */
#define FLOAT32_INF 0x7f800000
#define FLOAT32_MAGNITUDE 0x7fffffff

typedef struct {
    double absmax, squares;
} Glance;

/* Reads STREAMS blocks, `gap` bytes apart, of `count` elements each: a multiple of LANES. */
typedef Glance (*GlanceFunction)(const char *data, size_t count, size_t gap, int format);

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

static inline float float_of_bfloat16(uint16_t bits) {
    return float_of((int32_t)((uint32_t)bits << 16));
}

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

/* The block itself if it is float32; otherwise `spare`, filled with its values. */
static const char *as_float32(const char *data, size_t count, int format, float *spare) {
    if (format == FLOAT32) return data;
    for (size_t i = 0; i < count; i++) {
        uint16_t bits;
        memcpy(&bits, data + i * sizeof bits, sizeof bits);
        spare[i] = format == FLOAT16 ? float_of_half(bits) : float_of_bfloat16(bits);
    }
    return (const char *)spare;
}

static void glance_at_float32(Glance *glance, const char *data, size_t count) {
    int32_t top = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t magnitude = bits_at(data, i) & FLOAT32_MAGNITUDE;
        top = magnitude > top ? magnitude : top;
    }
    float lanes[LANES] = {0};
    for (size_t i = 0; i < count; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            float value = float_of(bits_at(data, i + lane));
            lanes[lane] += value * value;
        }
    }
    glance->absmax = larger(float_of(top), glance->absmax);
    for (int lane = 0; lane < LANES; lane++) glance->squares += lanes[lane];
}

static void glance_at_float64(Glance *glance, const char *data, size_t count) {
    double tops[LANES] = {0}, lanes[LANES] = {0};
    for (size_t i = 0; i < count; i += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            double value = double_at(data, i + lane);
            tops[lane] = larger(fabs(value), tops[lane]);
            lanes[lane] += value * value;
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        glance->absmax = larger(tops[lane], glance->absmax);
        glance->squares += lanes[lane];
    }
}

/* The maximum may drop a NaN, but the sum keeps it. */
static Glance portable_glance(const char *data, size_t count, size_t gap, int format) {
    Glance glance = {0, 0};
    float values[BLOCK];
    for (int stream = 0; stream < STREAMS; stream++, data += gap) {
        if (format == FLOAT64)
            glance_at_float64(&glance, data, count);
        else
            glance_at_float32(&glance, as_float32(data, count, format, values), count);
    }
    return glance;
}

static GlanceFunction glance_at = portable_glance;

#if defined(__x86_64__) && defined(__GNUC__)
#include "cpu_avx2.h"
#endif

const char *choose_instructions(int allow_vector) {
#ifdef AVX2
    if (allow_vector && has_avx2()) {
        glance_at = avx2_glance;
        return "AVX2";
    }
#endif
    (void)allow_vector;
    glance_at = portable_glance;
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

static void add_carefully(Sums *sums, const char *data, size_t count, int format) {
    float values[BLOCK];
    if (format == FLOAT64)
        add_float64_carefully(sums, data, count);
    else
        add_float32_carefully(sums, as_float32(data, count, format, values), count);
}

void add_contiguous(Sums *sums, const char *data, size_t count, int format) {
    size_t size = item_size(format), length = count / (STREAMS * LANES) * LANES;
    size_t gap = length * size;
    double smallest_safe = format == FLOAT64 ? 0x1p-450 : 0x1p-45;
    for (size_t done = 0; done < length; done += BLOCK) {
        const char *block = data + done * size;
        size_t taken = length - done < BLOCK ? length - done : BLOCK;
        Glance glance = glance_at(block, taken, gap, format);
        if (glance.squares < 0x1p900 && (glance.absmax >= smallest_safe || glance.absmax == 0)) {
            sums->absmax = larger(glance.absmax, sums->absmax);
            sums->squares += glance.squares;
        } else {
            for (int stream = 0; stream < STREAMS; stream++)
                add_carefully(sums, block + stream * gap, taken, format);
        }
    }
    if (count > STREAMS * length)
        add_carefully(sums, data + STREAMS * gap, count - STREAMS * length, format);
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
    norm = larger(norm, sums->absmax);
    return (Figures){sums->nan, sums->posinf, sums->neginf, sums->absmax, norm};
}
