/* The CPU scan. cpu_blocks.c measures contiguous numbers, cpu_walk.c finds them in an array,
 * cpu_threads.c shares the arrays out, and cpu_module.c takes them from Python. */

#ifndef NANGUARD_CPU_SCAN_H
#define NANGUARD_CPU_SCAN_H

#include <stddef.h>
#include <stdint.h>

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "fast-math lets the compiler assume that there is no NaN"
#endif

/* The same numbers as in formats.py. BY_TABLE is a one-byte type. */
enum { BY_TABLE = 0, FLOAT16 = 1, BFLOAT16 = 2, FLOAT32 = 3, FLOAT64 = 4, SWAPPED = 8 };

/* Elements in a block: few enough that a second look finds them in the cache, and that the
 * rounding of their float32 sums stays far below the promised 1e-4. */
#define BLOCK 4096
#define MAX_DIMS 64

/* Sums of squares. Those of float64 can leave float64's range, so very small and very large
 * blocks are scaled by 2^600 and 2^-600 and summed apart (Blue's method). */
typedef struct {
    int64_t nan, posinf, neginf;
    double absmax, squares, tiny_squares, huge_squares;
} Sums;

/* Unpacked by figures.py. */
typedef struct {
    int64_t nan, posinf, neginf;
    double absmax, norm;
} Figures;

typedef struct {
    int64_t size, stride; /* the stride is in bytes */
} Dim;

typedef struct {
    const char *data;
    const char *table; /* 256 floats, for BY_TABLE */
    int format, swapped;
    int64_t count;   /* elements to read */
    int64_t repeats; /* how often broadcasting shows each of them */
    int ndim;
    Dim *dims; /* innermost first; NULL if the elements are contiguous */
} Array;

static inline int item_size(int format) {
    return format == BY_TABLE ? 1 : format == FLOAT64 ? 8 : format == FLOAT32 ? 4 : 2;
}

/* cpu_blocks.c */
const char *choose_instructions(int allow_vector);
void add_contiguous(Sums *sums, const char *data, size_t count, int format);
void add_sums(Sums *sums, const Sums *part, int64_t times);
Figures figures_of(const Sums *sums);

/* cpu_walk.c. `set_layout` returns -1 if memory ran out; the caller frees `array->dims`. */
int set_layout(Array *array, const Dim *dims, int ndim);
void add_range(Sums *sums, const Array *array, int64_t begin, int64_t end);

/* cpu_threads.c. Call it holding the GIL. Returns -1 if memory ran out. */
int scan_arrays(const Array *arrays, size_t count, int max_threads, Figures *each, Figures *total);

#endif
