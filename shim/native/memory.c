/* Viewing the memory of a tensor or of a Pillow image through the buffer protocol. */

#include "kernels.h"

typedef struct {
    PyObject_HEAD
    PyObject *owner;
    void *address;
    int axes;
    Size item, bytes, shape[MAX_AXES], strides[MAX_AXES];
} Memory;

/* Reads a tuple of sizes that are not negative, and returns its length, or -1 with an exception. */
static int read_sizes(PyObject *tuple, Size *sizes) {
    Size count = PyTuple_Size(tuple);
    for (Size i = 0; i < count; i++) {
        if (i == MAX_AXES || (sizes[i] = PyLong_AsSsize_t(PyTuple_GetItem(tuple, i))) < 0) {
            PyErr_SetString(PyExc_ValueError, "a shape or its strides are wrong");
            return -1;
        }
    }
    return (int)count;
}

static PyObject *new_memory(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *owner, *shape, *strides;
    unsigned long long address;
    Size item;
    if (!PyArg_ParseTuple(args, "OKnOO", &owner, &address, &item, &shape, &strides)) return NULL;
    Memory *self = (Memory *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = Py_NewRef(owner);
    self->address = (void *)(uintptr_t)address;
    self->item = self->bytes = item;
    self->axes = read_sizes(shape, self->shape);
    int is_item = item == 1 || item == 2 || item == 4 || item == 8;
    if (self->axes < 0 || read_sizes(strides, self->strides) != self->axes || !is_item || !address) {
        PyErr_SetString(PyExc_ValueError, "this is not a strided run of memory");
        Py_DECREF(self);
        return NULL;
    }
    for (int axis = 0; axis < self->axes; axis++) {
        self->bytes *= self->shape[axis];
        self->strides[axis] *= item;
    }
    return (PyObject *)self;
}

static void free_memory(Memory *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    Py_XDECREF(self->owner);
    PyObject_Free(self);
    Py_DECREF(type);
}

static int get_buffer(Memory *self, Py_buffer *view, int flags) {
    static char *formats[] = {[1] = "B", [2] = "h", [4] = "i", [8] = "q"};
    *view = (Py_buffer){
        .buf = self->address,
        .len = self->bytes,
        .itemsize = self->item,
        .ndim = self->axes,
        .format = flags & PyBUF_FORMAT ? formats[self->item] : NULL,
        .shape = self->shape,
        .strides = self->strides,
    };
    if ((flags & PyBUF_STRIDES) != PyBUF_STRIDES && !PyBuffer_IsContiguous(view, 'C')) {
        PyErr_SetString(PyExc_BufferError, "the memory is not contiguous");
        return -1;
    }
    view->obj = Py_NewRef((PyObject *)self);
    return 0;
}

static PyType_Slot slots[] = {
    {Py_tp_new, new_memory},
    {Py_tp_dealloc, free_memory},
    {Py_bf_getbuffer, get_buffer},
    {0, NULL},
};
PyType_Spec memory_spec = {"shim.native._kernels.Memory", sizeof(Memory), 0, Py_TPFLAGS_DEFAULT, slots};

/* These are the first fields of an array in Arrow's C data interface, whose layout is frozen. */
typedef struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children;
} ArrowArray;

PyObject *arrow_address(PyObject *module, PyObject *capsule) {
    const ArrowArray *array = PyCapsule_GetPointer(capsule, "arrow_array");
    if (!array) return NULL;
    if (array->n_children == 1 && !array->offset) array = array->children[0];
    if (array->n_children || array->offset || array->n_buffers != 2)
        return finish(NULL, 0, PyExc_ValueError, "the Arrow array is not one run of values");
    return Py_BuildValue("KL", (unsigned long long)(uintptr_t)array->buffers[1], (long long)array->length);
}
