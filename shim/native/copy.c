/* Copying rows of any layout into a batch, as stacking does. */

#include "kernels.h"

enum {
    /* A tile of this height and size stays in the cache while it is transposed. */
    TILE_LINES = 8,
    TILE_ITEMS = 1024,
    LONG_COPY_BYTES = 1 << 16, /* A row of this size is worth letting go of the GIL. */
};

typedef struct {
    Size length, from, to; /* The strides are in bytes. */
} Axis;

typedef struct {
    int count;
    Size item;
    Axis axes[MAX_AXES + 2];
} Layout;

/* Orders the axes as the output's memory has them, and merges those that are as good as one. */
static Layout layout_of(const Py_buffer *row, const Size *out_strides) {
    Axis sorted[MAX_AXES];
    int count = 0;
    for (int i = 0; i < row->ndim; i++) {
        if (row->shape[i] == 1) continue;
        int at = count++;
        for (; at && sorted[at - 1].to < out_strides[i]; at--) sorted[at] = sorted[at - 1];
        sorted[at] = (Axis){row->shape[i], row->strides[i], out_strides[i]};
    }
    /* Two axes of one item come first, so that there are always two innermost axes. */
    Layout layout = {2, row->itemsize, {{1, 0, 0}, {1, 0, 0}}};
    for (const Axis *axis = sorted; axis < sorted + count; axis++) {
        Axis *outer = &layout.axes[layout.count - 1];
        if (outer->from == axis->from * axis->length && outer->to == axis->to * axis->length)
            *outer = (Axis){outer->length * axis->length, axis->from, axis->to};
        else
            layout.axes[layout.count++] = *axis;
    }
    /* The axis along which the source is densest goes next to the innermost, to be tiled with it. */
    Axis *second = &layout.axes[layout.count - 2];
    for (Axis *axis = layout.axes + 2; axis < second && second[1].from != layout.item; axis++) {
        if (axis->from < second->from) {
            const Axis denser = *axis;
            *axis = *second;
            *second = denser;
        }
    }
    return layout;
}

#ifdef HAS_AVX2_FORMS
/* Transposes a square whose lines are 16 bytes, in each half of a vector. It is 4 or 2 items high. */
AVX2 static void transpose_blocks(Axis outer, Axis inner, Size item, const char *in, char *out) {
    const Size side = 16 / item;
    for (Size x = 0; x < inner.length; x += 2 * side) {
        for (Size y = 0; y < outer.length; y += side) {
            /* The last block of each axis overlaps the one before it. */
            const Size left = x + 2 * side > inner.length ? inner.length - 2 * side : x;
            const Size top = y + side > outer.length ? outer.length - side : y;
            const char *from = in + top * item + left * inner.from;
            char *to = out + top * outer.to + left * item;
#define LOAD(i) _mm256_loadu2_m128i((const __m128i *)(from + (side + i) * inner.from), (const __m128i *)(from + i * inner.from))
#define STORE(i, line) _mm256_storeu_si256((__m256i *)(to + i * outer.to), line)
            __m256i a = LOAD(0), b = LOAD(1);
            if (item == 4) {
                const __m256i c = LOAD(2), d = LOAD(3);
                const __m256i high_ab = _mm256_unpackhi_epi32(a, b), high_cd = _mm256_unpackhi_epi32(c, d);
                STORE(2, _mm256_unpacklo_epi64(high_ab, high_cd));
                STORE(3, _mm256_unpackhi_epi64(high_ab, high_cd));
                a = _mm256_unpacklo_epi32(a, b);
                b = _mm256_unpacklo_epi32(c, d);
            }
            STORE(0, _mm256_unpacklo_epi64(a, b));
            STORE(1, _mm256_unpackhi_epi64(a, b));
        }
    }
}
#endif

/* Inlined with a constant `item`, each memcpy is a single move. */
INLINE void copy_items(Axis outer, Axis inner, Size item, const char *in, char *out) {
    for (Size y = 0; y < outer.length; y++) {
        const char *restrict from = in + y * outer.from;
        char *restrict to = out + y * outer.to;
        if (inner.to == item && inner.from == 3 * item) /* The compiler makes vector code of this. */
            for (Size x = 0; x < inner.length; x++) memcpy(to + x * item, from + x * 3 * item, item);
        else
            for (Size x = 0; x < inner.length; x++) memcpy(to + x * inner.to, from + x * inner.from, item);
    }
}

INLINE void copy_tile(Axis outer, Axis inner, Size item, const char *in, char *out) {
    if (item == 1) copy_items(outer, inner, 1, in, out);
    else if (item == 2) copy_items(outer, inner, 2, in, out);
    else if (item == 4) copy_items(outer, inner, 4, in, out);
    else copy_items(outer, inner, 8, in, out);
}

AVX2 static void copy_tile_in_avx2(Axis outer, Axis inner, Size item, const char *in, char *out) {
#ifdef HAS_AVX2_FORMS
    const int is_transpose = item >= 4 && outer.from == item && inner.to == item;
    if (is_transpose && outer.length * item >= 16 && inner.length * item >= 32) {
        transpose_blocks(outer, inner, item, in, out);
        return;
    }
#endif
    copy_tile(outer, inner, item, in, out);
}

static Axis part_of(Axis axis, Size start, Size most) {
    return (Axis){axis.length - start < most ? axis.length - start : most, axis.from, axis.to};
}

static void copy_tiles(Axis outer, Axis inner, Size item, const char *in, char *out) {
    /* With few lines, such as three channels, a tile is made wider instead. */
    const Size height = outer.length < 2 * TILE_LINES ? outer.length : TILE_LINES;
    const Size width = TILE_ITEMS / height / 8 * 8;
    for (Size left = 0; left < inner.length; left += width) {
        for (Size top = 0; top < outer.length; top += height) {
            const Axis rows = part_of(outer, top, height), columns = part_of(inner, left, width);
            const char *from = in + top * outer.from + left * inner.from;
            char *to = out + top * outer.to + left * inner.to;
            if (has_avx2) copy_tile_in_avx2(rows, columns, item, from, to);
            else copy_tile(rows, columns, item, from, to);
        }
    }
}

static void copy(const Axis *axes, int count, Size item, const char *in, char *out) {
    if (count > 2) {
        for (Size i = 0; i < axes->length; i++)
            copy(axes + 1, count - 1, item, in + i * axes->from, out + i * axes->to);
    } else if (axes[1].from == item && axes[1].to == item) {
        for (Size i = 0; i < axes->length; i++)
            memcpy(out + i * axes->to, in + i * axes->from, axes[1].length * item);
    } else {
        copy_tiles(axes[0], axes[1], item, in, out);
    }
}

/* Returns the address after the last byte of a buffer whose strides are not negative. */
static uintptr_t end_of(const Py_buffer *buffer) {
    uintptr_t end = (uintptr_t)buffer->buf + buffer->itemsize;
    for (int i = 0; i < buffer->ndim; i++) end += (buffer->shape[i] - 1) * buffer->strides[i];
    return end;
}

/* torch makes no tensor of an array whose strides are negative, or are not whole items. */
static int fits(const Py_buffer *row, const Py_buffer *out) {
    if (row->ndim != out->ndim - 1 || row->itemsize != out->itemsize || !row->len) return 0;
    for (int i = 0; i < row->ndim; i++) {
        if (row->shape[i] != out->shape[i + 1] || out->strides[i + 1] < 0) return 0;
        if (row->strides[i] < 0 || row->strides[i] % row->itemsize) return 0;
    }
    return end_of(row) <= (uintptr_t)out->buf || end_of(out) <= (uintptr_t)row->buf;
}

PyObject *copy_rows(PyObject *module, PyObject *args) {
    PyObject *rows, *batch;
    Py_buffer buffers[2];
    Py_buffer *out = buffers, *row = buffers + 1;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &rows, &batch)) return NULL;
    if (!get_buffers(&batch, out, 1)) return NULL;
    const Size item = out->itemsize;
    if (out->ndim < 1 || out->ndim > MAX_AXES || out->shape[0] != PyTuple_Size(rows) ||
        (item != 1 && item != 2 && item != 4 && item != 8))
        return finish(buffers, 1, PyExc_ValueError, "the batch does not fit the rows");
    for (Size index = 0; index < out->shape[0]; index++) {
        if (PyObject_GetBuffer(PyTuple_GetItem(rows, index), row, PyBUF_STRIDES))
            return finish(buffers, 1, NULL, NULL);
        if (!fits(row, out))
            return finish(buffers, 2, PyExc_ValueError, "a row does not fit the batch");
        const Layout layout = layout_of(row, out->strides + 1);
        PyThreadState *thread = row->len < LONG_COPY_BYTES ? NULL : PyEval_SaveThread();
        copy(layout.axes, layout.count, item, row->buf, (char *)out->buf + index * out->strides[0]);
        if (thread) PyEval_RestoreThread(thread);
        PyBuffer_Release(row);
    }
    return finish(buffers, 1, NULL, NULL);
}
