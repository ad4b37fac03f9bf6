/* Packing nested lists of Python numbers into a tensor's memory.
 *
 * Only exact lists, tuples, ints, floats and bools are read, so no Python code runs meanwhile.
 */

#include <float.h>

#include "kernels.h"

enum { INT64, INT32, UINT8, BOOL, FLOAT32, FLOAT64, TYPES };
static const Size ITEM_BYTES[TYPES] = {8, 4, 1, 1, 4, 8};
static const long long LARGEST_EXACT = 1LL << 53; /* A double holds every int up to this one. */

static int is_sequence(PyObject *data) { return PyList_CheckExact(data) || PyTuple_CheckExact(data); }

static Size length_of(PyObject *data) {
    return PyList_CheckExact(data) ? PyList_Size(data) : PyTuple_Size(data);
}

static PyObject *item_of(PyObject *data, Size index) {
    return PyList_CheckExact(data) ? PyList_GetItem(data, index) : PyTuple_GetItem(data, index);
}

PyObject *list_layout(PyObject *module, PyObject *data) {
    Size shape[MAX_AXES], count = 1;
    int axes = 0;
    for (; is_sequence(data); data = item_of(data, 0)) {
        if (axes == MAX_AXES || !length_of(data)) return Py_BuildValue("");
        shape[axes++] = length_of(data);
        if (count > PY_SSIZE_T_MAX / 8 / length_of(data)) return Py_BuildValue("");
        count *= length_of(data);
    }
    PyObject *sizes = PyTuple_New(axes);
    for (int axis = 0; sizes && axis < axes; axis++) {
        PyObject *size = PyLong_FromSsize_t(shape[axis]);
        if (size) PyTuple_SetItem(sizes, axis, size);
        else Py_CLEAR(sizes);
    }
    return Py_BuildValue("NnO", sizes, count, Py_TYPE(data));
}

static int read_int(PyObject *item, long long *number) {
    int overflow;
    if (!PyLong_CheckExact(item) && !PyBool_Check(item)) return 0;
    *number = PyLong_AsLongLongAndOverflow(item, &overflow);
    return !overflow;
}

static int read_float(PyObject *item, double *number) {
    long long whole;
    if (PyFloat_CheckExact(item)) {
        *number = PyFloat_AsDouble(item);
        return 1;
    }
    if (!read_int(item, &whole) || whole > LARGEST_EXACT || whole < -LARGEST_EXACT) return 0;
    *number = (double)whole;
    return 1;
}

/* Returns 0 for a value that the type does not plainly hold. torch must decide about that one. */
INLINE int pack_number(PyObject *item, int type, char *out) {
    long long whole;
    double real;
    if (type == BOOL) {
        *out = item == Py_True;
        return PyBool_Check(item);
    }
    if (type == FLOAT64) return read_float(item, (double *)out);
    if (type == FLOAT32) {
        if (!read_float(item, &real) || (fabs(real) > FLT_MAX && isfinite(real))) return 0;
        *(float *)out = (float)real;
        return 1;
    }
    if (!read_int(item, &whole)) return 0;
    if (type == INT64) {
        *(int64_t *)out = whole;
        return 1;
    }
    if (type == INT32) {
        *(int32_t *)out = (int32_t)whole;
        return INT32_MIN <= whole && whole <= INT32_MAX;
    }
    *(uint8_t *)out = (uint8_t)whole;
    return 0 <= whole && whole <= UINT8_MAX;
}

/* Returns the address after what it has written, or NULL if the data does not fit the shape. */
static char *pack(PyObject *data, const Size *shape, int axes, int type, char *out) {
    if (!axes) return pack_number(data, type, out) ? out + ITEM_BYTES[type] : NULL;
    if (!is_sequence(data) || length_of(data) != shape[0]) return NULL;
    for (Size index = 0; out && index < shape[0]; index++) {
        PyObject *item = item_of(data, index);
        if (axes > 1) out = pack(item, shape + 1, axes - 1, type, out);
        else out = pack_number(item, type, out) ? out + ITEM_BYTES[type] : NULL;
    }
    return out;
}

PyObject *pack_list(PyObject *module, PyObject *args) {
    PyObject *data, *sizes;
    unsigned long long address;
    int type;
    if (!PyArg_ParseTuple(args, "OO!iK", &data, &PyTuple_Type, &sizes, &type, &address)) return NULL;
    const Size axes = PyTuple_Size(sizes);
    if (type < 0 || type >= TYPES || axes > MAX_AXES || !address || address % ITEM_BYTES[type])
        return finish(NULL, 0, PyExc_ValueError, "the shape, type or address is wrong");
    Size shape[MAX_AXES];
    for (Size axis = 0; axis < axes; axis++) shape[axis] = PyLong_AsSsize_t(PyTuple_GetItem(sizes, axis));
    if (PyErr_Occurred()) return NULL;
    const int fits = pack(data, shape, (int)axes, type, (char *)(uintptr_t)address) != NULL;
    return finish(NULL, 0, PyExc_ValueError, fits ? NULL : "the data is not plain numbers of one shape");
}
