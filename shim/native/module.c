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

int is_image(const Py_buffer *image) {
    if (image->ndim != 3 || image->itemsize != 1) return 0;
    const Size height = image->shape[0], width = image->shape[1], depth = image->shape[2];
    if (height < 1 || height >= MAX_SIDE || width < 1 || width >= MAX_SIDE) return 0;
    if (depth != 1 && (depth != PIXEL || image->strides[2] != 1)) return 0;
    return width == 1 || image->strides[1] == depth;
}

int are_whole_images(const Py_buffer *images, int count) {
    for (const Py_buffer *image = images; image < images + count; image++) {
        if (!is_image(image) || !PyBuffer_IsContiguous(image, 'C')) return 0;
        if (image->shape[0] != images->shape[0] || image->shape[1] != images->shape[1]) return 0;
    }
    return 1;
}

static PyMethodDef methods[] = {
    {"affine", affine, METH_VARARGS, NULL},
    {"arrow_address", arrow_address, METH_O, NULL},
    {"copy_rows", copy_rows, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"gaussian_blur", gaussian_blur, METH_VARARGS, NULL},
    {"list_layout", list_layout, METH_O, NULL},
    {"normalize", normalize, METH_VARARGS, NULL},
    {"pack_list", pack_list, METH_VARARGS, NULL},
    {"pad", pad, METH_VARARGS, NULL},
    {"recolour", recolour, METH_VARARGS, NULL},
    {"repack", repack, METH_VARARGS, NULL},
    {"sum_pages", sum_pages, METH_VARARGS, NULL},
    {"resize", resize, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernels(void) {
#ifdef HAS_AVX2_FORMS
    has_avx2 = __builtin_cpu_supports("avx2") != 0;
#endif
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    PyObject *memory = PyType_FromSpec(&memory_spec);
    if (PyModule_AddObjectRef(module, "Memory", memory) ||
        PyModule_AddObjectRef(module, "has_avx2", has_avx2 ? Py_True : Py_False))
        Py_CLEAR(module);
    Py_XDECREF(memory);
    return module;
}
