/* Spreading rows that lie end to end over a batch that has been filled with its padding. */

#include "kernels.h"

PyObject *pad(PyObject *module, PyObject *args) {
    PyObject *objects[2], *lengths;
    Py_buffer buffers[2];
    int is_left;
    if (!PyArg_ParseTuple(args, "OO!pO", objects, &PyList_Type, &lengths, &is_left, objects + 1)) return NULL;
    int count = get_buffers(objects, buffers, 2);
    if (count < 2) return finish(buffers, count, NULL, NULL);
    const Py_buffer *joined = buffers, *out = buffers + 1;
    if (joined->ndim < 1 || out->ndim != joined->ndim + 1 || !joined->len ||
        !PyBuffer_IsContiguous(joined, 'C') || out->shape[0] != PyList_Size(lengths))
        return finish(buffers, 2, PyExc_ValueError, "the batch does not fit the rows");
    /* A step is one place in a row, such as a token or a frame. It has no gaps in either buffer. */
    Size step_bytes = joined->itemsize;
    int fits = out->itemsize == joined->itemsize;
    for (int axis = joined->ndim - 1; axis > 0; step_bytes *= joined->shape[axis--]) {
        fits &= out->shape[axis + 1] == joined->shape[axis];
        fits &= out->strides[axis + 1] == step_bytes || joined->shape[axis] == 1;
    }
    const char *from = joined->buf;
    Size steps_left = joined->shape[0];
    for (Size row = 0; fits && row < out->shape[0]; row++) {
        const Size length = PyLong_AsSsize_t(PyList_GetItem(lengths, row));
        if (!(fits = 0 <= length && length <= out->shape[1] && length <= steps_left)) break;
        const Size first = is_left ? out->shape[1] - length : 0;
        char *to = (char *)out->buf + row * out->strides[0] + first * out->strides[1];
        if (out->strides[1] == step_bytes)
            memcpy(to, from, length * step_bytes);
        else
            for (Size step = 0; step < length; step++)
                memcpy(to + step * out->strides[1], from + step * step_bytes, step_bytes);
        from += length * step_bytes;
        steps_left -= length;
    }
    return finish(buffers, 2, PyExc_ValueError, fits && !steps_left ? NULL : "a row does not fit the batch");
}
