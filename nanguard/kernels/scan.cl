/* The device scan, in the common ground of OpenCL C 1.2 and CUDA C++. device.py plans its tasks
 * and reads its results; GROUP, a power of two, is given when it is compiled.
 *
 * One work group does one task, a range of one array. Elements are loaded as integers and
 * classified by their bits, and floats are used only on values known to be in a safe range. So the
 * figures do not depend on fast-math, on flushed subnormals, or on half or double support. */

#ifdef __OPENCL_VERSION__
typedef long i64;
typedef ulong u64;
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define SHARED __local
#define THREAD ((int)get_local_id(0))
#define TASK ((i64)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define FLOAT_OF(bits) as_float(bits)
#define BITS_OF(value) as_uint(value)
/* A table cannot hold OpenCL buffers, so a launch takes 32 as arguments and a task names a slot. */
#define EIGHT(f, p) f(p##0), f(p##1), f(p##2), f(p##3), f(p##4), f(p##5), f(p##6), f(p##7)
#define ALL_SLOTS(f) EIGHT(f, a), EIGHT(f, b), EIGHT(f, c), EIGHT(f, d)
#define PARAMETER(name) __global const char *name
#define ARGUMENT(name) name
#define BUFFER_PARAMETERS , ALL_SLOTS(PARAMETER)
#define LOCATE(data, task) \
    __global const char *slots[] = {ALL_SLOTS(ARGUMENT)}; \
    __global const char *data = slots[task.slot] + task.offset
#else
typedef long long i64;
typedef unsigned long long u64;
#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP)
#define INLINE static __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define THREAD ((int)threadIdx.x)
#define TASK ((i64)blockIdx.x)
#define BARRIER() __syncthreads()
#define FLOAT_OF(bits) __uint_as_float(bits)
#define BITS_OF(value) __float_as_uint(value)
#define BUFFER_PARAMETERS
#define LOCATE(data, task) const char *data = (const char *)task.offset
#endif

typedef unsigned int u32;
typedef unsigned short u16;

#define FLOAT16 1 /* as in formats.py */
#define BFLOAT16 2
#define FLOAT32 3
#define FLOAT64 4

/* Some CPU drivers do not inline the built-in functions, and so cannot vectorise them. */
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#define RUN 256 /* elements that a thread sums in float32 at a time */
#define LANES 8 /* independent sums: loads in flight on a GPU, a vector on a CPU */
#define NO_EXPONENT (-100000)

/* `dims` is where in the table the array's (size, stride) pairs lie, innermost first. A contiguous
 * array has none. `offset` is in bytes, and strides are in elements. */
typedef struct {
    i64 slot, offset, format, dims, ndim, begin, end;
} Task;

/* The largest finite magnitude is `top * 2^top_exponent`, and likewise the sum of squares. */
typedef struct {
    i64 nan, posinf, neginf, top, top_exponent, squares, squares_exponent;
} Result;

/* Sums are integers, which do not drift over millions of additions as a float32 would. */
typedef struct {
    u64 top_bits, squares;
    int exponent;
    u32 nan, posinf, neginf;
} Sums;

INLINE int mantissa_bits(int format) {
    return format == FLOAT16 ? 10 : format == BFLOAT16 ? 7 : format == FLOAT32 ? 23 : 52;
}
INLINE int bias(int format) { return format == FLOAT16 ? 15 : format == FLOAT64 ? 1023 : 127; }
INLINE u64 sign_bit(int format) {
    return (u64)1 << (format == FLOAT64 ? 63 : format == FLOAT32 ? 31 : 15);
}
INLINE u64 inf_bits(int format) { return sign_bit(format) - ((u64)1 << mantissa_bits(format)); }

/* A finite magnitude is `integer_part * 2^exponent_part`. */
INLINE u64 integer_part(u64 magnitude, int format) {
    u64 implicit_one = (u64)1 << mantissa_bits(format);
    return magnitude < implicit_one ? magnitude : (magnitude & (implicit_one - 1)) | implicit_one;
}
INLINE int exponent_part(u64 magnitude, int format) {
    int field = (int)(magnitude >> mantissa_bits(format));
    return (field ? field : 1) - bias(format) - mantissa_bits(format);
}

INLINE u64 load(GLOBAL const char *data, i64 index, int format) {
    if (format == FLOAT64) return ((GLOBAL const u64 *)data)[index];
    if (format == FLOAT32) return ((GLOBAL const u32 *)data)[index];
    return ((GLOBAL const u16 *)data)[index];
}

INLINE i64 strided_index(i64 index, GLOBAL const i64 *dims, int ndim) {
    if (ndim == 0) return index;
    i64 place = 0;
    for (int i = 0; i < ndim - 1; i++) {
        place += index % dims[2 * i] * dims[2 * i + 1];
        index /= dims[2 * i];
    }
    return place + index * dims[2 * ndim - 1];
}

INLINE u64 shift_down(u64 value, int places) { return places < 64 ? value >> places : 0; }

INLINE void add_squares(Sums *sums, u64 squares, int exponent) {
    int common = MAX(exponent, sums->exponent);
    sums->squares =
        shift_down(sums->squares, common - sums->exponent) + shift_down(squares, common - exponent);
    sums->exponent = common;
}

/* Adds `squares * 2^exponent` as a 40-bit integer, which leaves room for 2^24 runs in a task. */
INLINE void add_run(Sums *sums, u64 top_bits, float squares, int exponent) {
    if (top_bits == 0) return;
    sums->top_bits = MAX(sums->top_bits, top_bits);
    u64 bits = BITS_OF(squares);
    exponent += exponent_part(bits, FLOAT32);
    add_squares(sums, integer_part(bits, FLOAT32) << 16, exponent - 16);
}

/* Right for magnitudes that `glance` accepts, and for those too small to matter beside them. */
INLINE float to_float(u64 magnitude, int format) {
    u32 bits = (u32)magnitude;
    if (format == FLOAT32) return FLOAT_OF(bits);
    if (format == BFLOAT16) return FLOAT_OF(bits << 16);
    if (format == FLOAT16)
        return bits < 0x400 ? (float)(int)bits * (1.0f / (1 << 24))
                            : FLOAT_OF((bits << 13) + (112 << 23));
    u64 smallest = (u64)(1023 - 127) << 52;
    return FLOAT_OF(magnitude < smallest ? 0u : (u32)((magnitude - smallest) >> 29));
}

INLINE int is_safe_to_square(u64 magnitude, int format) {
    int exponent = (int)(magnitude >> mantissa_bits(format)) - bias(format);
    return magnitude == 0 || (magnitude < inf_bits(format) && -45 < exponent && exponent < 45);
}

/* One pass over a run of a contiguous array. It fails if the run has NaN, Inf or extreme values. */
INLINE int glance(Sums *sums, GLOBAL const char *data, i64 first, int count, int format) {
    float lanes[LANES] = {0};
    u32 tops[LANES] = {0};
    u64 top = 0;
    float squares = 0;
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            u64 magnitude = load(data, first + (i + lane) * GROUP, format) & (sign_bit(format) - 1);
            if (format == FLOAT64)
                top = MAX(top, magnitude);
            else
                tops[lane] = MAX(tops[lane], (u32)magnitude);
            lanes[lane] += to_float(magnitude, format) * to_float(magnitude, format);
        }
    }
    for (; i < count; i++) {
        u64 magnitude = load(data, first + i * GROUP, format) & (sign_bit(format) - 1);
        top = MAX(top, magnitude);
        squares += to_float(magnitude, format) * to_float(magnitude, format);
    }
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
        top = MAX(top, (u64)tops[lane]);
        squares += lanes[lane];
    }
    if (!is_safe_to_square(top, format)) return 0;
    add_run(sums, top, squares, 0);
    return 1;
}

/* Two passes over any run: to count and find the top, then to sum relative to the top. */
INLINE void look_carefully(Sums *sums, GLOBAL const char *data, i64 first, int count, int format,
                           GLOBAL const i64 *dims, int ndim) {
    u64 sign = sign_bit(format), inf = inf_bits(format), top = 0;
    for (int i = 0; i < count; i++) {
        u64 bits = load(data, strided_index(first + i * GROUP, dims, ndim), format);
        u64 magnitude = bits & (sign - 1);
        sums->nan += magnitude > inf;
        sums->posinf += bits == inf;
        sums->neginf += bits == (sign | inf);
        if (magnitude < inf) top = MAX(top, magnitude);
    }
    int top_exponent = exponent_part(top, format);
    float squares = 0;
    for (int i = 0; i < count; i++) {
        u64 bits = load(data, strided_index(first + i * GROUP, dims, ndim), format);
        u64 magnitude = bits & (sign - 1);
        int below_top = top_exponent - exponent_part(magnitude, format);
        if (magnitude < inf && below_top < 60) {
            float scale = FLOAT_OF((u32)(127 - below_top) << 23);
            float value = (float)integer_part(magnitude, format) * scale;
            squares += value * value;
        }
    }
    add_run(sums, top, squares, 2 * top_exponent);
}

/* Neighbouring threads read neighbouring elements. */
INLINE void scan_range(Sums *sums, GLOBAL const char *data, Task task, GLOBAL const i64 *table,
                       int format) {
    for (i64 first = task.begin + THREAD; first < task.end; first += RUN * GROUP) {
        int count = (int)MIN(RUN, (task.end - first + GROUP - 1) / GROUP);
        if (task.ndim || !glance(sums, data, first, count, format))
            look_carefully(sums, data, first, count, format, table + task.dims, (int)task.ndim);
    }
}

INLINE Sums merged(Sums sums, Sums other) {
    sums.nan += other.nan;
    sums.posinf += other.posinf;
    sums.neginf += other.neginf;
    sums.top_bits = MAX(sums.top_bits, other.top_bits);
    add_squares(&sums, other.squares, other.exponent);
    return sums;
}

KERNEL nanguard_scan(GLOBAL const i64 *table, GLOBAL Result *results,
                     i64 first_task BUFFER_PARAMETERS) {
    SHARED Sums group[GROUP];
    Task task = ((GLOBAL const Task *)table)[first_task + TASK];
    LOCATE(data, task);

    /* Each call has a constant format, and so becomes a loop without branches on it. */
    Sums sums = {0, 0, NO_EXPONENT, 0, 0, 0};
    if (task.format == FLOAT16) scan_range(&sums, data, task, table, FLOAT16);
    if (task.format == BFLOAT16) scan_range(&sums, data, task, table, BFLOAT16);
    if (task.format == FLOAT32) scan_range(&sums, data, task, table, FLOAT32);
    if (task.format == FLOAT64) scan_range(&sums, data, task, table, FLOAT64);

    group[THREAD] = sums;
    for (int width = GROUP / 2; width > 0; width /= 2) {
        BARRIER();
        if (THREAD < width) group[THREAD] = merged(group[THREAD], group[THREAD + width]);
    }
    if (THREAD == 0) {
        sums = group[0];
        Result result = {(i64)sums.nan, (i64)sums.posinf, (i64)sums.neginf,
                         (i64)integer_part(sums.top_bits, (int)task.format),
                         exponent_part(sums.top_bits, (int)task.format),
                         (i64)sums.squares, sums.exponent};
        results[first_task + TASK] = result;
    }
}
