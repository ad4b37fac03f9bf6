/* Copying RGB pixels between three bytes each, as the cache has them, and Pillow's four. */

#include "kernels.h"

#ifdef HAS_AVX2_FORMS
/* Returns how many pixels it has copied. It moves 16 bytes for four, so it stops short of the end. */
AVX2 static Size repack_in_fours(const uint8_t *in, Size from, Size width, uint8_t *out, Size to) {
    const __m128i widen = _mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1);
    const __m128i narrow = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    const __m128i order = to == PIXEL ? widen : narrow;
    Size x = 0;
    for (; x + 6 <= width; x += 4) {
        const __m128i four = _mm_loadu_si128((const __m128i *)(in + x * from));
        _mm_storeu_si128((__m128i *)(out + x * to), _mm_shuffle_epi8(four, order));
    }
    return x;
}
#endif

static int has_packed_rows(const Py_buffer *image) {
    if (image->ndim != 3 || image->itemsize != 1 || image->strides[2] != 1) return 0;
    return image->shape[1] == 1 || image->strides[1] == image->shape[2];
}

PyObject *repack(PyObject *module, PyObject *args) {
    PyObject *objects[2];
    Py_buffer buffers[2];
    if (!PyArg_ParseTuple(args, "OO", objects, objects + 1)) return NULL;
    int count = get_buffers(objects, buffers, 2);
    if (count < 2) return finish(buffers, count, NULL, NULL);
    const Py_buffer *source = buffers, *out = buffers + 1;
    if (!has_packed_rows(source) || !has_packed_rows(out) || source->shape[0] != out->shape[0] ||
        source->shape[1] != out->shape[1] || source->shape[2] + out->shape[2] != 3 + PIXEL ||
        (source->shape[2] != 3 && source->shape[2] != PIXEL))
        return finish(buffers, 2, PyExc_ValueError, "the images do not have 3 and 4 bytes a pixel");
    const Size width = source->shape[1], from = source->shape[2], to = out->shape[2];
    Py_BEGIN_ALLOW_THREADS
    for (Size y = 0; y < source->shape[0]; y++) {
        const uint8_t *in = (uint8_t *)source->buf + y * source->strides[0];
        uint8_t *row = (uint8_t *)out->buf + y * out->strides[0];
        Size x = 0;
#ifdef HAS_AVX2_FORMS
        if (has_avx2) x = repack_in_fours(in, from, width, row, to);
#endif
        for (; x < width; x++) memcpy(row + x * to, in + x * from, 3);
    }
    Py_END_ALLOW_THREADS
    return finish(buffers, 2, NULL, NULL);
}
