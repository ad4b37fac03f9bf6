/* The two loops of the image path. kernels.py says what they do.
 *
 * Each checks every size, stride and index first, and then runs without the GIL. The AVX2 forms use
 * only integer arithmetic and loads, so they give the same bytes as the portable ones.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#endif

#ifdef __GNUC__
#define PREFETCH __builtin_prefetch
#define INLINE static inline __attribute__((always_inline))
#else
#define PREFETCH (void)
#define INLINE static inline
#endif

typedef Py_ssize_t Size;
enum {
    FILL = 256,        /* The entry of a table for padding. */
    PIXEL = 4,         /* Bytes, for a resize: RGB and one unused. */
    PRECISION = 22,    /* Pillow's weights have this many bits after the point. */
    HALF = 1 << (PRECISION - 1),
    MAX_SIDE = 1 << 20,
};
static int has_avx2;

static PyObject *finish(Py_buffer *buffers, int count, PyObject *type, const char *problem) {
    while (count--) PyBuffer_Release(&buffers[count]);
    if (problem) PyErr_SetString(type, problem);
    return PyErr_Occurred() ? NULL : Py_BuildValue("");
}

/* Returns how many it got. The last is written to. */
static int get_buffers(PyObject **objects, Py_buffer *buffers, int count) {
    for (int i = 0; i < count; i++)
        if (PyObject_GetBuffer(objects[i], &buffers[i], i + 1 < count ? PyBUF_STRIDES : PyBUF_STRIDED))
            return i;
    return count;
}

/* ---- gather ---- */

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

static PyObject *gather(PyObject *module, PyObject *args) {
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

/* ---- resize ---- */

/* Output i of one pass is the sum of `taps` inputs from starts[i] on, times weights[i * taps...]. */
typedef struct {
    Size count, taps, first, end; /* It reads the inputs from `first` to `end`. */
    int32_t *starts, *weights;
} Pass;

static double filter(double x, int is_bicubic) {
    x = fabs(x);
    if (!is_bicubic) return x < 1.0 ? 1.0 - x : 0.0;
    if (x < 1.0) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2.0 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0.0;
}

/* The outputs from `offset` on. Each rounding here is one that Pillow makes. */
static int plan(Pass *pass, Size before, Size after, Size offset, Size count, int is_bicubic) {
    double scale = (double)before / after, stretch = scale < 1.0 ? 1.0 : scale;
    double support = (is_bicubic ? 2.0 : 1.0) * stretch, inverse = 1.0 / stretch;
    Size taps = (Size)ceil(2 * support) + 1;
    taps += taps % 2; /* The vector form takes two at a time. */
    taps = taps < before ? taps : before;
    *pass = (Pass){count, taps, before, 0, calloc(count * (taps + 1), sizeof(int32_t)), NULL};
    if (!pass->starts) return 0;
    pass->weights = pass->starts + count;
    for (Size i = 0; i < count; i++) {
        double center = (offset + i + 0.5) * scale, total = 0.0;
        Size low = (Size)(center - support + 0.5), high = (Size)(center + support + 0.5);
        low = low < 0 ? 0 : low;
        high = high > before ? before : high;
        Size start = low + taps > before ? before - taps : low;
        for (Size at = low; at < high; at++) total += filter((at - center + 0.5) * inverse, is_bicubic);
        for (Size at = low; at < high; at++) {
            double weight = filter((at - center + 0.5) * inverse, is_bicubic) / total;
            pass->weights[i * taps + at - start] =
                (int32_t)(weight * (1 << PRECISION) + (weight < 0 ? -0.5 : 0.5));
        }
        pass->starts[i] = (int32_t)start;
        pass->first = start < pass->first ? start : pass->first;
        pass->end = start + taps;
    }
    for (Size i = 0; i < count; i++) pass->starts[i] -= (int32_t)pass->first;
    return 1;
}

static uint8_t weighted(const uint8_t *in, Size step, const int32_t *weights, Size taps) {
    int32_t sum = HALF;
    for (Size t = 0; t < taps; t++) sum += in[t * step] * weights[t];
    return sum < 0 ? 0 : sum >> PRECISION > 255 ? 255 : (uint8_t)(sum >> PRECISION);
}

#ifdef AVX2
AVX2 static inline __m256i add_taps(__m256i sum, const uint8_t *in, __m256i weights) {
    __m256i bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)in));
    return _mm256_add_epi32(sum, _mm256_mullo_epi32(bytes, weights));
}

/* Each half of the result has a's, b's, c's and d's four sums from that half, as bytes. */
AVX2 static inline __m256i to_bytes(__m256i a, __m256i b, __m256i c, __m256i d) {
#define ROUNDED(x) _mm256_srai_epi32(_mm256_add_epi32(x, _mm256_set1_epi32(HALF)), PRECISION)
    return _mm256_packus_epi16(_mm256_packs_epi32(ROUNDED(a), ROUNDED(b)),
                               _mm256_packs_epi32(ROUNDED(c), ROUNDED(d)));
}

/* 32 bytes of an output row. */
AVX2 static void down_32(const uint8_t *in, Size stride, const int32_t *weights, Size taps, uint8_t *out) {
    __m256i a = _mm256_setzero_si256(), b = a, c = a, d = a;
    for (Size t = 0; t < taps; t++, in += stride) {
        if (!weights[t]) continue;
        __m256i weight = _mm256_set1_epi32(weights[t]);
        a = add_taps(a, in, weight), b = add_taps(b, in + 8, weight);
        c = add_taps(c, in + 16, weight), d = add_taps(d, in + 24, weight);
    }
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((__m256i *)out, _mm256_permutevar8x32_epi32(to_bytes(a, b, c, d), order));
}

/* Four whole output rows. A vector holds two neighbouring pixels, which are added up at the end. */
AVX2 static void across_4(const Pass *pass, const uint8_t *in, Size stride, uint8_t *out, Size out_stride) {
    const __m256i spread = _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1), zero = _mm256_setzero_si256();
    const Size count = pass->count, taps = pass->taps;
    const int32_t *starts = pass->starts, *weights = pass->weights;
    for (Size i = 0; i < count; i++) {
        const uint8_t *at = in + (Size)starts[i] * PIXEL;
        __m256i a = zero, b = zero, c = zero, d = zero;
        for (Size t = 0; t < taps; t += 2, at += 2 * PIXEL, weights += 2) {
            __m256i pair = _mm256_castsi128_si256(_mm_loadl_epi64((const __m128i *)weights));
            pair = _mm256_permutevar8x32_epi32(pair, spread);
            a = add_taps(a, at, pair), b = add_taps(b, at + stride, pair);
            c = add_taps(c, at + 2 * stride, pair), d = add_taps(d, at + 3 * stride, pair);
        }
#define HALVES(x, y) \
    _mm256_add_epi32(_mm256_permute2x128_si256(x, y, 0x20), _mm256_permute2x128_si256(x, y, 0x31))
        int32_t pixels[8];
        _mm256_storeu_si256((__m256i *)pixels, to_bytes(HALVES(a, c), HALVES(b, d), zero, zero));
        for (int row = 0; row < 4; row++)
            memcpy(out + row * out_stride + i * PIXEL, &pixels[row / 2 * 4 + row % 2], PIXEL);
    }
}
#endif

/* In both passes, `in` is at the pass's first input, and the output is contiguous. */
static void down(const Pass *pass, const uint8_t *in, Size stride, Size bytes, uint8_t *out, int use_avx2) {
    for (Size i = 0; i < pass->count; i++, out += bytes) {
        const uint8_t *top = in + pass->starts[i] * stride;
        const int32_t *weights = pass->weights + i * pass->taps;
        Size x = 0;
#ifdef AVX2
        for (; use_avx2 && bytes >= 32 && x < bytes; x += 32) {
            Size at = x + 32 > bytes ? bytes - 32 : x; /* The last piece overlaps the one before. */
            down_32(top + at, stride, weights, pass->taps, out + at);
        }
#endif
        for (; x < bytes; x++) out[x] = weighted(top + x, stride, weights, pass->taps);
    }
}

static void across(const Pass *pass, const uint8_t *in, Size stride, Size rows, uint8_t *out, int use_avx2) {
    Size bytes = pass->count * PIXEL, y = 0;
#ifdef AVX2
    for (; use_avx2 && rows >= 4 && pass->taps % 2 == 0 && y < rows; y += 4) {
        Size at = y + 4 > rows ? rows - 4 : y;
        across_4(pass, in + at * stride, stride, out + at * bytes, bytes);
    }
#endif
    for (; y < rows; y++)
        for (Size x = 0; x < bytes; x++)
            out[y * bytes + x] = weighted(in + y * stride + pass->starts[x / PIXEL] * PIXEL + x % PIXEL,
                                          PIXEL, pass->weights + x / PIXEL * pass->taps, pass->taps);
}

static int is_image(const Py_buffer *image) {
    return image->ndim == 3 && image->itemsize == 1 && image->shape[2] == PIXEL &&
           image->strides[2] == 1 && (image->strides[1] == PIXEL || image->shape[1] == 1) &&
           0 < image->shape[0] && image->shape[0] < MAX_SIDE &&
           0 < image->shape[1] && image->shape[1] < MAX_SIDE;
}

static PyObject *resize(PyObject *module, PyObject *args) {
    PyObject *objects[2];
    Py_buffer buffers[2];
    Size height, width, top, left;
    int is_bicubic, is_vertical_first, use_avx2;
    if (!PyArg_ParseTuple(args, "OnnppnnOp", objects, &height, &width, &is_bicubic,
                          &is_vertical_first, &top, &left, objects + 1, &use_avx2))
        return NULL;
    int count = get_buffers(objects, buffers, 2);
    if (count < 2) return finish(buffers, count, NULL, NULL);
    const Py_buffer *source = buffers, *out = buffers + 1;
    if (!is_image(source) || !is_image(out) || !PyBuffer_IsContiguous(out, 'C'))
        return finish(buffers, 2, PyExc_ValueError, "an array is not rows of 4-byte pixels");
    if (height < 1 || height >= MAX_SIDE || top < 0 || top > height - out->shape[0] ||
        width < 1 || width >= MAX_SIDE || left < 0 || left > width - out->shape[1])
        return finish(buffers, 2, PyExc_ValueError, "the output is not inside the resized image");

    Pass ys = {0}, xs = {0};
    uint8_t *between = NULL;
    use_avx2 &= has_avx2;
    Py_BEGIN_ALLOW_THREADS
    if (plan(&ys, source->shape[0], height, top, out->shape[0], is_bicubic) &&
        plan(&xs, source->shape[1], width, left, out->shape[1], is_bicubic)) {
        Size stride = source->strides[0], rows = is_vertical_first ? ys.count : ys.end - ys.first;
        Size bytes = (is_vertical_first ? xs.end - xs.first : xs.count) * PIXEL;
        const uint8_t *in = (uint8_t *)source->buf + ys.first * stride + xs.first * PIXEL;
        if ((between = malloc(rows * bytes)) && is_vertical_first) {
            down(&ys, in, stride, bytes, between, use_avx2);
            across(&xs, between, bytes, rows, out->buf, use_avx2);
        } else if (between) {
            across(&xs, in, stride, rows, between, use_avx2);
            down(&ys, between, bytes, bytes, out->buf, use_avx2);
        }
    }
    Py_END_ALLOW_THREADS
    const char *problem = between ? NULL : "no memory for a resize";
    free(between), free(ys.starts), free(xs.starts);
    return finish(buffers, 2, PyExc_MemoryError, problem);
}

static PyMethodDef methods[] = {
    {"gather", gather, METH_VARARGS, NULL}, {"resize", resize, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, methods};

PyMODINIT_FUNC PyInit__kernels(void) {
#ifdef AVX2
    has_avx2 = __builtin_cpu_supports("avx2") != 0;
#endif
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddObjectRef(module, "has_avx2", has_avx2 ? Py_True : Py_False))
        Py_CLEAR(module);
    return module;
}
