/* The module `_kernels`, and the handling of buffers that its functions share. */

#include "kernels.h"

int has_avx2;

PyObject *finish(Py_buffer *buffers, int count, PyObject *type, const char *problem) {
    while (count--) PyBuffer_Release(&buffers[count]);
    if (problem) PyErr_SetString(type, problem);
    return PyErr_Occurred() ? NULL : Py_BuildValue("");
}

int get_buffers(PyObject **objects, Py_buffer *buffers, int count) {
    for (int i = 0; i < count; i++) {
        int flags = i + 1 < count ? PyBUF_STRIDES : PyBUF_STRIDED;
        if (PyObject_GetBuffer(objects[i], &buffers[i], flags)) return i;
    }
    return count;
}

static PyMethodDef methods[] = {
    {"gather", gather, METH_VARARGS, NULL},
    {"resize", resize, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernels(void) {
#ifdef HAS_AVX2_FORMS
    has_avx2 = __builtin_cpu_supports("avx2") != 0;
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddObjectRef(module, "has_avx2", has_avx2 ? Py_True : Py_False))
        Py_CLEAR(module);
    return module;
}
