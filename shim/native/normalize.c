/* Subtracting a mean from each channel of some images, and dividing by a deviation. */

#include "kernels.h"

typedef struct {
    Size planes, channels, plane_items, item;
    const double *means, *deviations;
    const char *in;
    char *out;
} Normalization;

INLINE void normalize_planes(Normalization job) {
    for (Size plane = 0; plane < job.planes; plane++) {
        const double mean = job.means[plane % job.channels];
        const double deviation = job.deviations[plane % job.channels];
        const Size start = plane * job.plane_items;
        if (job.item == sizeof(float)) {
            const float *in = (const float *)job.in + start;
            float *out = (float *)job.out + start;
            for (Size i = 0; i < job.plane_items; i++) out[i] = (in[i] - (float)mean) / (float)deviation;
        } else {
            const double *in = (const double *)job.in + start;
            double *out = (double *)job.out + start;
            for (Size i = 0; i < job.plane_items; i++) out[i] = (in[i] - mean) / deviation;
        }
    }
}
IN_BOTH_FORMS(normalize_planes, Normalization)

static int is_packed(const Py_buffer *buffer, Size item) {
    return buffer->itemsize == item && PyBuffer_IsContiguous(buffer, 'C') && !((uintptr_t)buffer->buf % item);
}

PyObject *normalize(PyObject *module, PyObject *args) {
    PyObject *objects[4];
    Py_buffer buffers[4];
    int use_avx2;
    if (!PyArg_ParseTuple(args, "OOOOp", objects, objects + 1, objects + 2, objects + 3, &use_avx2))
        return NULL;
    int count = get_buffers(objects, buffers, 4);
    if (count < 4) return finish(buffers, count, NULL, NULL);
    const Py_buffer *source = buffers, *means = buffers + 1, *deviations = buffers + 2, *out = buffers + 3;
    const Size item = source->itemsize;
    if (source->ndim < 3 || !source->len || (item != sizeof(float) && item != sizeof(double)) ||
        !is_packed(source, item) || !is_packed(out, item) || out->len != source->len)
        return finish(buffers, 4, PyExc_ValueError, "the images are not packed floats of one size");
    const Size *shape = source->shape + source->ndim - 3;
    const Size channels = means->len / (Size)sizeof(double);
    if (!is_packed(means, sizeof(double)) || !is_packed(deviations, sizeof(double)) ||
        deviations->len != means->len || (channels != 1 && channels != shape[0]))
        return finish(buffers, 4, PyExc_ValueError, "there is not one mean and deviation for each channel");
    const Size plane_items = shape[1] * shape[2];
    Normalization job = {source->len / item / plane_items, channels, plane_items, item,
                         means->buf, deviations->buf, source->buf, out->buf};
    run_normalize_planes(job, use_avx2);
    return finish(buffers, 4, NULL, NULL);
}
