/* Pillow's resize. The AVX2 form uses only integer arithmetic, so it gives the same bytes. */

#include "kernels.h"

#define PI 3.14159265358979323846

enum { LANCZOS = 1, BILINEAR, BICUBIC }; /* These are Pillow's numbers. */
enum {
    PRECISION = 22, /* Pillow's weights have this many bits after the point. */
    HALF = 1 << (PRECISION - 1),
};

/* Output i of one pass is the sum of `taps` inputs from starts[i] on, times weights[i * taps...]. */
typedef struct {
    Size count, taps, first, end; /* It reads the inputs from `first` to `end`. */
    int32_t *starts, *weights;
} Pass;

static double sinc(double x) { return x == 0.0 ? 1.0 : sin(x * PI) / (x * PI); }

static double weight_at(double x, int filter) {
    if (filter == LANCZOS) return -3.0 <= x && x < 3.0 ? sinc(x) * sinc(x / 3) : 0.0;
    x = fabs(x);
    if (filter == BILINEAR) return x < 1.0 ? 1.0 - x : 0.0;
    if (x < 1.0) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2.0 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0.0;
}

/* The outputs from `offset` on. Each rounding here is one that Pillow makes. */
static int plan(Pass *pass, Size before, Size after, Size offset, Size count, int filter) {
    double scale = (double)before / after, stretch = scale < 1.0 ? 1.0 : scale;
    double support = (filter == LANCZOS ? 3.0 : filter == BICUBIC ? 2.0 : 1.0) * stretch;
    double inverse = 1.0 / stretch;
    Size taps = (Size)ceil(2 * support) + 1;
    taps += taps % 2; /* The vector form takes two at a time. */
    taps = taps < before ? taps : before;
    *pass = (Pass){count, taps, before, 0, calloc(count * (taps + 1), sizeof(int32_t)), NULL};
    double *unscaled = malloc(taps * sizeof(double));
    if (!pass->starts || !unscaled) {
        free(unscaled);
        return 0;
    }
    pass->weights = pass->starts + count;
    for (Size i = 0; i < count; i++) {
        double center = (offset + i + 0.5) * scale, total = 0.0;
        Size low = (Size)(center - support + 0.5), high = (Size)(center + support + 0.5);
        low = low < 0 ? 0 : low;
        high = high > before ? before : high;
        Size start = low + taps > before ? before - taps : low;
        for (Size at = low; at < high; at++) {
            unscaled[at - low] = weight_at((at - center + 0.5) * inverse, filter);
            total += unscaled[at - low];
        }
        for (Size at = low; at < high; at++) {
            double weight = unscaled[at - low] / total;
            pass->weights[i * taps + at - start] =
                (int32_t)(weight * (1 << PRECISION) + (weight < 0 ? -0.5 : 0.5));
        }
        pass->starts[i] = (int32_t)start;
        pass->first = start < pass->first ? start : pass->first;
        pass->end = start + taps;
    }
    for (Size i = 0; i < count; i++) pass->starts[i] -= (int32_t)pass->first;
    free(unscaled);
    return 1;
}

static uint8_t weighted(const uint8_t *in, Size step, const int32_t *weights, Size taps) {
    int32_t sum = HALF;
    for (Size t = 0; t < taps; t++) sum += in[t * step] * weights[t];
    return sum < 0 ? 0 : sum >> PRECISION > 255 ? 255 : (uint8_t)(sum >> PRECISION);
}

#ifdef HAS_AVX2_FORMS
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
#ifdef HAS_AVX2_FORMS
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
#ifdef HAS_AVX2_FORMS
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

/* A grey image goes across in bands of 16 rows. Each four of those become the bytes of a pixel. */
static int across_grey(const Pass *pass, const uint8_t *in, Size stride, Size rows, uint8_t *out, int use_avx2) {
    const Size width = pass->end - pass->first, band = 4 * PIXEL;
    uint8_t *packed = malloc(band * (width + pass->count));
    if (!packed) return 0;
    uint8_t *resized = packed + band * width;
    for (Size top = 0; top < rows; top += band) {
        for (Size y = 0; y < band; y++) {
            const uint8_t *from = in + (top + y < rows ? top + y : rows - 1) * stride;
            uint8_t *to = packed + y / PIXEL * width * PIXEL + y % PIXEL;
            for (Size x = 0; x < width; x++) to[x * PIXEL] = from[x];
        }
        across(pass, packed, width * PIXEL, band / PIXEL, resized, use_avx2);
        for (Size y = 0, count = pass->count; y < band && top + y < rows; y++) {
            const uint8_t *from = resized + y / PIXEL * count * PIXEL + y % PIXEL;
            uint8_t *to = out + (top + y) * count;
            for (Size x = 0; x < count; x++) to[x] = from[x * PIXEL];
        }
    }
    free(packed);
    return 1;
}

/* Makes both passes, and returns whether there was memory for them. */
static int resample(const Pass *ys, const Pass *xs, const Py_buffer *source, uint8_t *out,
                    int is_vertical_first, int use_avx2) {
    const Size depth = source->shape[2];
    const Size rows = is_vertical_first ? ys->count : ys->end - ys->first;
    const Size bytes = (is_vertical_first ? xs->end - xs->first : xs->count) * depth;
    Size stride = source->strides[0];
    const uint8_t *in = (uint8_t *)source->buf + ys->first * stride + xs->first * depth;
    uint8_t *between = malloc(rows * bytes);
    if (!between) return 0;
    if (is_vertical_first) {
        down(ys, in, stride, bytes, between, use_avx2);
        in = between;
        stride = bytes;
    }
    uint8_t *narrowed = is_vertical_first ? out : between;
    int has_memory = 1;
    if (depth == PIXEL) across(xs, in, stride, rows, narrowed, use_avx2);
    else has_memory = across_grey(xs, in, stride, rows, narrowed, use_avx2);
    if (has_memory && !is_vertical_first) down(ys, between, bytes, bytes, out, use_avx2);
    free(between);
    return has_memory;
}

PyObject *resize(PyObject *module, PyObject *args) {
    PyObject *objects[2];
    Py_buffer buffers[2];
    Size height, width, top, left;
    int filter, is_vertical_first, use_avx2, has_memory;
    if (!PyArg_ParseTuple(args, "OnnipnnOp", objects, &height, &width, &filter,
                          &is_vertical_first, &top, &left, objects + 1, &use_avx2))
        return NULL;
    if (filter < LANCZOS || filter > BICUBIC)
        return finish(NULL, 0, PyExc_ValueError, "the filter is not a known one");
    int count = get_buffers(objects, buffers, 2);
    if (count < 2) return finish(buffers, count, NULL, NULL);
    const Py_buffer *source = buffers, *out = buffers + 1;
    if (!is_image(source) || !are_whole_images(out, 1) || source->shape[2] != out->shape[2])
        return finish(buffers, 2, PyExc_ValueError, "the arrays are not images of one depth");
    if (height < 1 || height >= MAX_SIDE || top < 0 || top > height - out->shape[0] ||
        width < 1 || width >= MAX_SIDE || left < 0 || left > width - out->shape[1])
        return finish(buffers, 2, PyExc_ValueError, "the output is not inside the resized image");

    Pass ys = {0}, xs = {0};
    Py_BEGIN_ALLOW_THREADS
    has_memory = plan(&ys, source->shape[0], height, top, out->shape[0], filter) &&
                 plan(&xs, source->shape[1], width, left, out->shape[1], filter) &&
                 resample(&ys, &xs, source, out->buf, is_vertical_first, use_avx2 && has_avx2);
    Py_END_ALLOW_THREADS
    free(ys.starts);
    free(xs.starts);
    return finish(buffers, 2, PyExc_MemoryError, has_memory ? NULL : "no memory for a resize");
}
