/* Walks an array of any layout. Long contiguous runs are measured where they lie; all
 * else is gathered, a block at a time, on the stack. */

#include "cpu_scan.h"

#include <stdlib.h>
#include <string.h>

#define SHORTEST_RUN 128 /* elements; shorter runs are quicker gathered */

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* The figures do not depend on the elements' order, so dimensions are flipped, sorted by stride
 * and merged. A transposed or channels-last array becomes one contiguous run. */
int set_layout(Array *array, const Dim *dims, int ndim) {
    Dim sorted[MAX_DIMS];
    int kept = 0;
    array->count = array->repeats = 1;
    for (int i = 0; i < ndim; i++) {
        if (dims[i].size == 0) {
            array->count = 0;
            return 0;
        }
    }
    for (int i = 0; i < ndim; i++) {
        Dim dim = dims[i];
        if (dim.size == 1 || dim.stride == 0) {
            array->repeats *= dim.size;
            continue;
        }
        if (dim.stride < 0) {
            array->data += (dim.size - 1) * dim.stride;
            dim.stride = -dim.stride;
        }
        array->count *= dim.size;
        int place = kept++;
        for (; place > 0 && sorted[place - 1].stride > dim.stride; place--)
            sorted[place] = sorted[place - 1];
        sorted[place] = dim;
    }
    int merged = 0;
    for (int i = 0; i < kept; i++) {
        if (merged && sorted[i].stride == sorted[merged - 1].size * sorted[merged - 1].stride)
            sorted[merged - 1].size *= sorted[i].size;
        else
            sorted[merged++] = sorted[i];
    }
    if (merged == 0 || (merged == 1 && sorted[0].stride == item_size(array->format))) return 0;
    array->ndim = merged;
    array->dims = malloc(merged * sizeof(Dim));
    if (!array->dims) return -1;
    memcpy(array->dims, sorted, merged * sizeof(Dim));
    return 0;
}

/* Inlined with a constant size, which makes each copy one instruction. */
static inline void copy_items(char *to, const char *from, int64_t stride, int64_t count, int size,
                              int swapped) {
    for (int64_t i = 0; i < count; i++, to += size, from += stride) {
        if (swapped)
            for (int byte = 0; byte < size; byte++) to[byte] = from[size - 1 - byte];
        else
            memcpy(to, from, size);
    }
}

static void gather(char *to, const char *from, int64_t stride, int64_t count, const Array *array) {
    if (array->format == BY_TABLE)
        for (int64_t i = 0; i < count; i++)
            memcpy(to + 4 * i, array->table + 4 * (unsigned char)from[i * stride], 4);
    else if (array->format == FLOAT64)
        copy_items(to, from, stride, count, 8, array->swapped);
    else if (array->format == FLOAT32)
        copy_items(to, from, stride, count, 4, array->swapped);
    else
        copy_items(to, from, stride, count, 2, array->swapped);
}

/* Adds the elements from `begin` up to `end`, counted along the array's sorted dimensions. */
void add_range(Sums *sums, const Array *array, int64_t begin, int64_t end) {
    Dim whole = {array->count, item_size(array->format)};
    const Dim *dims = array->dims ? array->dims : &whole;
    int ndim = array->dims ? array->ndim : 1;
    int in_place = array->format != BY_TABLE && !array->swapped && dims[0].stride == whole.stride &&
                   (ndim == 1 || dims[0].size >= SHORTEST_RUN);
    int format = array->format == BY_TABLE ? FLOAT32 : array->format;

    int64_t index[MAX_DIMS], offset = 0, rest = begin;
    for (int i = 0; i < ndim; i++) {
        index[i] = rest % dims[i].size;
        rest /= dims[i].size;
        offset += index[i] * dims[i].stride;
    }

    char block[BLOCK * sizeof(double)];
    int64_t gathered = 0;
    while (begin < end) {
        int64_t run = smaller(dims[0].size - index[0], end - begin);
        if (!in_place) run = smaller(run, BLOCK - gathered);
        begin += run;
        if (in_place) {
            add_contiguous(sums, array->data + offset, (size_t)run, format);
        } else {
            gather(block + gathered * item_size(format), array->data + offset, dims[0].stride, run,
                   array);
            gathered += run;
            if (gathered == BLOCK || begin == end) {
                add_contiguous(sums, block, (size_t)gathered, format);
                gathered = 0;
            }
        }
        index[0] += run;
        offset += run * dims[0].stride;
        for (int i = 0; i + 1 < ndim && index[i] == dims[i].size; i++) {
            offset += dims[i + 1].stride - dims[i].size * dims[i].stride;
            index[i] = 0;
            index[i + 1]++;
        }
    }
}
