/* Shares arrays out among threads.
 *
 * Threads live for one call, so there is no pool for a fork to break. An array's pieces depend on
 * its size alone and are summed in order, so its norm has the same bits with any number of threads.
 * Python's thread primitives are used for being portable; they do not need the GIL. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "cpu_scan.h"

/* Loading a library built with fast-math, such as DyNet, makes a whole process read subnormal
 * numbers as zero. A scan leaves that mode for as long as it lasts. */
#ifdef __SSE2__
#include <xmmintrin.h>
static unsigned int swap_float_mode(unsigned int mode) {
    unsigned int previous = _mm_getcsr();
    _mm_setcsr(mode);
    return previous;
}
#define IEEE_MODE _MM_MASK_MASK
#else
static unsigned int swap_float_mode(unsigned int mode) { return mode; }
#define IEEE_MODE 0
#endif

#define MAX_THREADS 16
#define MAX_PIECES 64               /* of one array, so that memory does not grow with its size */
#define SMALLEST_PIECE (64 * BLOCK) /* elements */
#define BYTES_PER_THREAD (8 << 20)  /* with less, starting a thread costs more than it saves */
#define BYTES_TO_RELEASE_GIL (256 << 10)

typedef struct {
    const Array *array;
    int64_t begin, end;
    Sums sums;
} Piece;

typedef struct {
    Piece *pieces;
    size_t count, next;
    PyThread_type_lock lock; /* guards `next`; NULL with one thread */
} Job;

typedef struct {
    Job *job;
    PyThread_type_lock running;
} Helper;

static int64_t piece_size(const Array *array) {
    int64_t size = (array->count / MAX_PIECES / BLOCK + 1) * BLOCK;
    return size > SMALLEST_PIECE ? size : SMALLEST_PIECE;
}

/* Returns the number of pieces; with NULL it only counts them. */
static size_t cut_into_pieces(const Array *arrays, size_t count, Piece *pieces) {
    size_t made = 0;
    for (const Array *array = arrays; array < arrays + count; array++) {
        int64_t size = piece_size(array);
        for (int64_t begin = 0; begin < array->count; begin += size, made++) {
            int64_t end = array->count - begin > size ? begin + size : array->count;
            if (pieces) pieces[made] = (Piece){array, begin, end, {0}};
        }
    }
    return made;
}

static Piece *take_piece(Job *job) {
    if (job->lock) PyThread_acquire_lock(job->lock, WAIT_LOCK);
    Piece *piece = job->next < job->count ? &job->pieces[job->next++] : NULL;
    if (job->lock) PyThread_release_lock(job->lock);
    return piece;
}

static void work(Job *job) {
    for (Piece *piece; (piece = take_piece(job));) {
        Sums sums = {0}; /* not in the piece, whose cache line another thread may be writing */
        add_range(&sums, piece->array, piece->begin, piece->end);
        piece->sums = sums;
    }
}

static void run_helper(void *argument) {
    Helper *helper = argument;
    swap_float_mode(IEEE_MODE);
    work(helper->job);
    PyThread_release_lock(helper->running);
}

static int start_helper(Helper *helper, Job *job) {
    *helper = (Helper){job, PyThread_allocate_lock()};
    if (!helper->running) return 0;
    PyThread_acquire_lock(helper->running, WAIT_LOCK);
    if (PyThread_start_new_thread(run_helper, helper) != (unsigned long)-1) return 1;
    PyThread_release_lock(helper->running);
    PyThread_free_lock(helper->running);
    return 0;
}

/* The caller's thread works too, and does it all if no other can be started. */
static void work_without_gil(Job *job, int threads) {
    Helper helpers[MAX_THREADS];
    int started = 0;
    job->lock = threads > 1 ? PyThread_allocate_lock() : NULL;
    while (job->lock && started + 1 < threads && start_helper(&helpers[started], job)) started++;

    PyThreadState *state = PyEval_SaveThread();
    work(job);
    for (int i = 0; i < started; i++) {
        PyThread_acquire_lock(helpers[i].running, WAIT_LOCK);
        PyThread_release_lock(helpers[i].running);
        PyThread_free_lock(helpers[i].running);
    }
    PyEval_RestoreThread(state);
    if (job->lock) PyThread_free_lock(job->lock);
}

int scan_arrays(const Array *arrays, size_t count, int max_threads, Figures *each, Figures *total) {
    Job job = {NULL, cut_into_pieces(arrays, count, NULL), 0, NULL};
    job.pieces = PyMem_New(Piece, job.count);
    if (!job.pieces) return -1;
    cut_into_pieces(arrays, count, job.pieces);

    unsigned int callers_mode = swap_float_mode(IEEE_MODE);
    double bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += (double)arrays[i].count * item_size(arrays[i].format);
    if (bytes < BYTES_TO_RELEASE_GIL)
        work(&job);
    else
        work_without_gil(&job, (int)fmin(bytes / BYTES_PER_THREAD, fmin(max_threads, MAX_THREADS)));

    Sums all = {0};
    const Piece *piece = job.pieces;
    for (size_t i = 0; i < count; i++) {
        Sums sums = {0};
        for (; piece < job.pieces + job.count && piece->array == &arrays[i]; piece++)
            add_sums(&sums, &piece->sums, arrays[i].repeats);
        each[i] = figures_of(&sums);
        add_sums(&all, &sums, 1);
    }
    *total = figures_of(&all);
    swap_float_mode(callers_mode);
    PyMem_Free(job.pieces);
    return 0;
}
