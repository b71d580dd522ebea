/* The module nanguard.kernels._cpu, documented in _cpu.pyi. It finds each array's memory through
 * the buffer protocol, DLPack or a tensor's Python methods, so it is built against no framework. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "cpu_dlpack.h"
#include "cpu_scan.h"

enum { DTYPE, IS_CPU, IS_NEG, DATA_PTR, STORAGE_OFFSET, SHAPE, STRIDE, EXCHANGE, NAME_COUNT };
static const char *const spellings[NAME_COUNT] = {
    "dtype", "is_cpu", "is_neg", "data_ptr", "storage_offset", "shape", "stride",
    "__dlpack_c_exchange_api__"};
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

/* Each reader returns 1 if it did its part, and 0, perhaps with an error set, if it could not. */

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

static int read_by_dlpack(PyObject *tensor, DescribeTensor describe, Array *array) {
    DLTensor found;
    if (describe(tensor, &found) != 0 || found.device_type != DLPACK_CPU) return 0;
    int size = item_size(array->format);
    if (found.bits * found.lanes != 8 * size || found.ndim > MAX_DIMS) return 0;
    Dim dims[MAX_DIMS];
    for (int i = 0; i < found.ndim; i++) dims[i] = (Dim){found.shape[i], found.strides[i] * size};
    array->data = (const char *)((uintptr_t)found.data + found.byte_offset);
    return set_layout(array, dims, found.ndim) == 0;
}

/* For versions of torch without DLPack's exchange table. It takes a few times as long. */
static int read_by_methods(PyObject *tensor, Array *array) {
    int64_t address;
    if (!is_same(get(tensor, IS_CPU), Py_True) || !to_integer(call(tensor, DATA_PTR), &address))
        return 0;
    array->data = (const char *)(uintptr_t)address;
    PyObject *shape = get(tensor, SHAPE), *strides = shape ? call(tensor, STRIDE) : NULL;
    Py_ssize_t ndim = strides ? PySequence_Size(strides) : -1;
    Dim dims[MAX_DIMS];
    int known = 0 <= ndim && ndim <= MAX_DIMS;
    for (int i = 0; known && i < ndim; i++) {
        int64_t size = 0, stride = 0;
        known = to_integer(PySequence_GetItem(shape, i), &size) &&
                to_integer(PySequence_GetItem(strides, i), &stride);
        dims[i] = (Dim){size, stride * item_size(array->format)};
    }
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return known && set_layout(array, dims, (int)ndim) == 0;
}

static DescribeTensor dlpack_function_of(PyTypeObject *type) {
    PyObject *capsule = get((PyObject *)type, EXCHANGE);
    const DLPackExchange *table = capsule ? PyCapsule_GetPointer(capsule, DLPACK_CAPSULE) : NULL;
    Py_XDECREF(capsule); /* the table itself lives as long as the process */
    PyErr_Clear();
    return table && table->major_version == DLPACK_MAJOR_VERSION ? table->describe : NULL;
}

static int read_tensor(PyObject *tensor, DescribeTensor describe, Array *array) {
    if (!is_same(call(tensor, IS_NEG), Py_False)) return 0; /* negated, but not yet in memory */
    int known = describe ? read_by_dlpack(tensor, describe, array) : read_by_methods(tensor, array);
    int64_t offset;
    if (!known || !to_integer(call(tensor, STORAGE_OFFSET), &offset)) return 0;
    /* A storage can be absent, or freed as FSDP frees them. Its views then count from NULL. */
    uintptr_t storage = (uintptr_t)array->data - (uintptr_t)offset * item_size(array->format);
    return array->count == 0 || (array->data && storage);
}

/* Returns how many objects were read before one could not be. */
static Py_ssize_t read_arrays(PyObject *objects, PyObject *types, PyObject *formats, Array *arrays,
                              Hold *holds) {
    PyTypeObject *type = NULL;
    DescribeTensor describe = NULL;
    Py_ssize_t i = 0;
    for (; i < PyTuple_GET_SIZE(objects); i++) {
        PyObject *object = PyTuple_GET_ITEM(objects, i);
        int is_buffer = PyObject_CheckBuffer(object);
        if (Py_TYPE(object) != type) {
            type = Py_TYPE(object);
            if (PySequence_Contains(types, (PyObject *)type) != 1) break;
            describe = is_buffer ? NULL : dlpack_function_of(type);
        }
        if (!read_format(object, formats, &arrays[i], &holds[i])) break;
        if (!(is_buffer ? read_buffer(object, &arrays[i], &holds[i])
                        : read_tensor(object, describe, &arrays[i])))
            break;
    }
    return i;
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

    Py_ssize_t count = PyTuple_GET_SIZE(objects);
    Array *arrays = PyMem_Calloc(count, sizeof(Array));
    Hold *holds = PyMem_Calloc(count, sizeof(Hold));
    PyObject *result;
    if (!arrays || !holds) {
        result = PyErr_NoMemory();
    } else {
        Py_ssize_t read = read_arrays(objects, types, formats, arrays, holds);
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
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "nanguard.kernels._cpu",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__cpu(void) {
    for (int i = 0; i < NAME_COUNT; i++)
        if (!(names[i] = PyUnicode_InternFromString(spellings[i]))) return NULL;
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    /* Otherwise importing it would turn the GIL back on, for the whole of the user's program. */
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
