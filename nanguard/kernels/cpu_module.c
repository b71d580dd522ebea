/* The module nanguard.kernels._cpu, documented in _cpu.pyi. It finds each array's memory through
 * the buffer protocol or a tensor's Python methods, so it is built against no framework. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "cpu_scan.h"

/* Each reader returns 1 if it described the array, and 0, perhaps with an error set, if not. */

enum { DTYPE, IS_CPU, IS_NEG, IS_CONTIGUOUS, DATA_PTR, NUMEL, SHAPE, STRIDE, NAME_COUNT };
static const char *const spellings[NAME_COUNT] = {
    "dtype", "is_cpu", "is_neg", "is_contiguous", "data_ptr", "numel", "shape", "stride"};
static PyObject *names[NAME_COUNT];

/* What must stay alive while an array is read without the GIL. */
typedef struct {
    Py_buffer buffer;
    PyObject *format;
} Hold;

static PyObject *get(PyObject *object, int name) { return PyObject_GetAttr(object, names[name]); }

static PyObject *call(PyObject *object, int name) {
    return PyObject_CallMethodNoArgs(object, names[name]);
}

/* These two consume a reference, which is NULL after an error. */
static int is_same(PyObject *result, PyObject *expected) {
    int same = result == expected;
    Py_XDECREF(result);
    return same;
}

static int to_integer(PyObject *result, int64_t *value) {
    if (!result) return 0;
    *value = PyLong_AsLongLong(result);
    Py_DECREF(result);
    return *value != -1 || !PyErr_Occurred();
}

static int read_format(PyObject *object, PyObject *formats, Array *array, Hold *hold) {
    PyObject *dtype = get(object, DTYPE);
    if (!dtype) return 0;
    hold->format = PyObject_GetItem(formats, dtype);
    Py_DECREF(dtype);
    if (!hold->format) return 0;
    if (PyBytes_Check(hold->format)) {
        array->format = BY_TABLE;
        array->table = PyBytes_AS_STRING(hold->format);
        return PyBytes_GET_SIZE(hold->format) == 256 * sizeof(float);
    }
    long code = PyLong_Check(hold->format) ? PyLong_AsLong(hold->format) : 0;
    if ((code & ~SWAPPED) < FLOAT16 || (code & ~SWAPPED) > FLOAT64) return 0;
    array->format = (int)(code & ~SWAPPED);
    array->swapped = (code & SWAPPED) != 0;
    return 1;
}

static int read_buffer(PyObject *object, Array *array, Hold *hold) {
    /* Not PyBUF_FORMAT: NumPy has no format string for bfloat16, and would refuse. */
    Py_buffer *buffer = &hold->buffer;
    if (PyObject_GetBuffer(object, buffer, PyBUF_STRIDES) < 0) return 0;
    if (buffer->itemsize != item_size(array->format) || buffer->ndim > MAX_DIMS) return 0;
    Dim dims[MAX_DIMS];
    for (int i = 0; i < buffer->ndim; i++) dims[i] = (Dim){buffer->shape[i], buffer->strides[i]};
    array->data = buffer->buf;
    return set_layout(array, dims, buffer->ndim) == 0;
}

static int read_tensor_strides(PyObject *tensor, Array *array) {
    PyObject *shape = get(tensor, SHAPE), *strides = shape ? call(tensor, STRIDE) : NULL;
    Py_ssize_t ndim = strides ? PySequence_Size(strides) : -1;
    Dim dims[MAX_DIMS] = {{0}};
    int known = 0 <= ndim && ndim <= MAX_DIMS;
    for (int i = 0; known && i < ndim; i++) {
        known = to_integer(PySequence_GetItem(shape, i), &dims[i].size) &&
                to_integer(PySequence_GetItem(strides, i), &dims[i].stride);
        dims[i].stride *= item_size(array->format);
    }
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return known && set_layout(array, dims, (int)ndim) == 0;
}

static int read_tensor(PyObject *tensor, Array *array) {
    int64_t address;
    if (!is_same(get(tensor, IS_CPU), Py_True) || !is_same(call(tensor, IS_NEG), Py_False) ||
        !to_integer(call(tensor, DATA_PTR), &address))
        return 0;
    array->data = (const char *)(uintptr_t)address;
    array->repeats = 1;
    int known = is_same(call(tensor, IS_CONTIGUOUS), Py_True)
                    ? to_integer(call(tensor, NUMEL), &array->count)
                    : !PyErr_Occurred() && read_tensor_strides(tensor, array);
    return known && (address != 0 || array->count == 0); /* a storage can be freed or absent */
}

static int read_array(PyObject *object, PyObject *types, PyObject *formats, Array *array, Hold *hold) {
    if (PySequence_Contains(types, (PyObject *)Py_TYPE(object)) != 1) return 0;
    if (!read_format(object, formats, array, hold)) return 0;
    return PyObject_CheckBuffer(object) ? read_buffer(object, array, hold) : read_tensor(object, array);
}

/* An array that cannot be read is the caller's to convert, but Ctrl-C must not be swallowed. */
static PyObject *decline(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *scan_described(const Array *arrays, Py_ssize_t count, int max_threads) {
    Figures total, *each = PyMem_New(Figures, count);
    PyObject *result;
    if (!each || scan_arrays(arrays, (size_t)count, max_threads, each, &total) < 0)
        result = PyErr_NoMemory();
    else
        result = Py_BuildValue("y#(LLLdd)", (const char *)each, count * (Py_ssize_t)sizeof(Figures),
                               (long long)total.nan, (long long)total.posinf,
                               (long long)total.neginf, total.absmax, total.norm);
    PyMem_Free(each);
    return result;
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *sequence, *types, *formats;
    int max_threads;
    if (!PyArg_ParseTuple(args, "OOOi", &sequence, &types, &formats, &max_threads)) return NULL;
    PyObject *objects = PySequence_Tuple(sequence); /* another thread could change a list */
    if (!objects) return NULL;

    Py_ssize_t count = PyTuple_GET_SIZE(objects), read = 0;
    Array *arrays = PyMem_Calloc(count, sizeof(Array));
    Hold *holds = PyMem_Calloc(count, sizeof(Hold));
    PyObject *result;
    if (!arrays || !holds) {
        result = PyErr_NoMemory();
    } else {
        while (read < count &&
               read_array(PyTuple_GET_ITEM(objects, read), types, formats, &arrays[read], &holds[read]))
            read++;
        result = read == count ? scan_described(arrays, count, max_threads) : decline();
        for (Py_ssize_t i = 0; i < count && i <= read; i++) {
            free(arrays[i].dims);
            PyBuffer_Release(&holds[i].buffer);
            Py_XDECREF(holds[i].format);
        }
    }
    PyMem_Free(arrays);
    PyMem_Free(holds);
    Py_DECREF(objects);
    return result;
}

static PyObject *select_instructions(PyObject *Py_UNUSED(module), PyObject *allow_vector) {
    return PyUnicode_FromString(choose_instructions(allow_vector == Py_True));
}

static PyMethodDef methods[] = {
    {"scan", scan, METH_VARARGS, NULL},
    {"select_instructions", select_instructions, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "nanguard.kernels._cpu", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__cpu(void) {
    for (int i = 0; i < NAME_COUNT; i++)
        if (!(names[i] = PyUnicode_InternFromString(spellings[i]))) return NULL;
    return PyModule_Create(&definition);
}
