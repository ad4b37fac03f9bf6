/* Copying chosen rows and columns of images through a lookup table. */

#include "kernels.h"

enum { FILL = 256 }; /* This is the entry of a table for padding. */

static int is_map(const Py_buffer *map, Size images, Size length, int least, Size bound) {
    if (map->ndim != 2 || map->itemsize != 4 || !PyBuffer_IsContiguous(map, 'C') ||
        (uintptr_t)map->buf % 4 || (map->shape[0] != 1 && map->shape[0] != images) ||
        map->shape[1] != length)
        return 0;
    int32_t low = 0, high = -1;
    for (const int32_t *at = map->buf, *end = at + map->len / 4; at < end; at++)
        low = *at < low ? *at : low, high = *at > high ? *at : high;
    return low >= least && high < bound;
}

/* Columns that are evenly spaced in the source, by `step` bytes. */
typedef struct {
    Size length, offset, step;
    int is_padding;
} Span;

static Size find_spans(const int32_t *columns, Size width, Size stride, Span *spans) {
    Size count = 0;
    for (Size x = 0, end; x < width; x = end) {
        int is_padding = columns[x] < 0, step = x + 1 < width ? columns[x + 1] - columns[x] : 0;
        for (end = x + 1; end < width && (columns[end] < 0) == is_padding; end++)
            if (columns[end] - columns[end - 1] != step) break;
        spans[count++] = (Span){end - x, columns[x] * stride, step * stride, is_padding};
    }
    return count;
}

/* One channel of an image, and of the output. Strides are in bytes. */
typedef struct {
    const uint8_t *in, *next;
    const int32_t *rows;
    const char *table;
    char *out;
    Size height, in_stride, out_stride;
} Plane;

/* Inlined with constants, each memcpy is a single move. AVX2's gather is slower than these. */
INLINE void look_up(Plane p, Span span, Size step, Size item, Size out_step) {
    char fill[4 * 8], four[4 * 8];
    for (int i = 0; i < 4; i++) memcpy(fill + i * item, p.table + FILL * item, item);
    for (Size y = 0; y < p.height; y++) {
        char *out = p.out + y * p.out_stride;
        Size left = span.length, at = p.rows[y] * p.in_stride + span.offset;
        if (span.is_padding || p.rows[y] < 0) {
            for (; left >= 4 && out_step == item; left -= 4, out += 4 * item) memcpy(out, fill, 4 * item);
            for (; left; left--, out += out_step) memcpy(out, fill, item);
            continue;
        }
        PREFETCH(p.next + at); /* Shuffled images are far apart in memory. */
        for (; left >= 4 && out_step == item; left -= 4, at += 4 * step, out += 4 * item) {
            for (int i = 0; i < 4; i++) memcpy(four + i * item, p.table + p.in[at + i * step] * item, item);
            memcpy(out, four, 4 * item);
        }
        for (; left; left--, at += step, out += out_step) memcpy(out, p.table + p.in[at] * item, item);
    }
}

static void look_up_span(Plane p, Span span, Size item, Size out_step) {
    if (item == 1) look_up(p, span, span.step, 1, out_step);
    else if (item == 2) look_up(p, span, span.step, 2, out_step);
    else if (item == 8) look_up(p, span, span.step, 8, out_step);
    else if (out_step != 4) look_up(p, span, span.step, 4, out_step);
    else if (span.step == 1) look_up(p, span, 1, 4, 4);
    else if (span.step == -1) look_up(p, span, -1, 4, 4);
    else look_up(p, span, span.step, 4, 4);
}

PyObject *gather(PyObject *module, PyObject *args) {
    PyObject *objects[6];
    Py_buffer buffers[6];
    if (!PyArg_ParseTuple(args, "OOOOOO", objects, objects + 1, objects + 2, objects + 3,
                          objects + 4, objects + 5))
        return NULL;
    int count = get_buffers(objects, buffers, 6);
    if (count < 6) return finish(buffers, count, NULL, NULL);
    const Py_buffer *source = buffers, *which = buffers + 1, *rows = buffers + 2,
                    *columns = buffers + 3, *table = buffers + 4, *out = buffers + 5;
    if (source->ndim != 4 || source->itemsize != 1 || out->ndim != 4 || table->ndim != 2)
        return finish(buffers, 6, PyExc_ValueError, "an array has the wrong axes or dtype");
    Size images = out->shape[0], channels = out->shape[1], height = out->shape[2],
         width = out->shape[3], item = out->itemsize;
    if (source->shape[3] != channels || table->shape[0] != channels ||
        table->shape[1] != FILL + 1 || table->itemsize != item ||
        !PyBuffer_IsContiguous(table, 'C') || (item != 1 && item != 2 && item != 4 && item != 8))
        return finish(buffers, 6, PyExc_ValueError, "the source, table and output do not match");
    if (!is_map(which, 1, images, 0, source->shape[0]) ||
        !is_map(rows, images, height, -1, source->shape[1]) ||
        !is_map(columns, images, width, -1, source->shape[2]))
        return finish(buffers, 6, PyExc_ValueError, "a map does not fit the source or the output");
    Span *spans = calloc(width + 1, sizeof(Span));
    if (!spans) return finish(buffers, 6, PyExc_MemoryError, "no memory for a gather");

    const Size *in = source->strides, *to = out->strides;
    const int32_t *numbers = which->buf;
    Py_BEGIN_ALLOW_THREADS
    for (Size n = 0; n < images; n++) {
        const int32_t *ys = (int32_t *)rows->buf + (rows->shape[0] > 1 ? n * height : 0);
        const int32_t *xs = (int32_t *)columns->buf + (columns->shape[0] > 1 ? n * width : 0);
        const Span *end = spans + find_spans(xs, width, in[2], spans);
        for (Size c = 0; c < channels; c++) {
            const uint8_t *first = (uint8_t *)source->buf + c * in[3];
            Plane plane = {first + numbers[n] * in[0], first + numbers[n + (n + 1 < images)] * in[0],
                           ys, (char *)table->buf + c * (FILL + 1) * item,
                           (char *)out->buf + n * to[0] + c * to[1], height, in[1], to[2]};
            for (const Span *span = spans; span < end; plane.out += span++->length * to[3])
                look_up_span(plane, *span, item, to[3]);
        }
    }
    Py_END_ALLOW_THREADS
    free(spans);
    return finish(buffers, 6, NULL, NULL);
}
