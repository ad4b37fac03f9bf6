/* Pillow's affine transform of an RGB image, with the bilinear or the bicubic filter.
 *
 * A vector holds the channels of one pixel as doubles. The order of each sum is Pillow's, since it
 * decides the rounding. There is no portable form, as that would be no faster than Pillow's own.
 */

#include "kernels.h"

#define MAX_COEFFICIENT 1e9 /* Below this, no coordinate overflows. */

typedef struct {
    double a[6];
    int is_bicubic;
    Size height, width, out_height, out_width;
    const uint8_t *in;
    uint8_t *out;
} Affine;

#ifdef HAS_AVX2_FORMS
typedef __m256d Channels;

AVX2 INLINE Channels load(const uint8_t *at) {
    int32_t word;
    memcpy(&word, at, PIXEL);
    return _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(word)));
}

/* It rounds towards zero, and clips to a byte. */
AVX2 INLINE void store(uint8_t *at, Channels value) {
    const __m128i ints = _mm256_cvttpd_epi32(value), shorts = _mm_packs_epi32(ints, ints);
    const int32_t word = _mm_cvtsi128_si32(_mm_packus_epi16(shorts, shorts));
    memcpy(at, &word, PIXEL);
}

AVX2 INLINE Channels linear(Channels a, Channels b, double t) { return a + (b - a) * t; }

AVX2 INLINE Channels cubic(Channels a, Channels b, Channels c, Channels d, double t) {
    const Channels slope = c - a;
    const Channels square = 2.0 * (a - b) + c - d;
    const Channels cube = b - a - c + d;
    return b + t * (slope + t * (square + t * cube));
}

INLINE Size clamped(Size at, Size length) { return at < 0 ? 0 : at < length ? at : length - 1; }

/* Returns the colour at a point inside the source. `taps` is 2 for bilinear, and 4 for bicubic. */
AVX2 INLINE Channels sample(Affine job, double x, double y, int taps) {
    const double left = floor(x - 0.5), top = floor(y - 0.5);
    const double across = x - 0.5 - left, down = y - 0.5 - top;
    Size columns[4];
    Channels rows[4];
    for (int tap = 0; tap < taps; tap++)
        columns[tap] = clamped((Size)left + tap + 1 - taps / 2, job.width) * PIXEL;
    for (int tap = 0; tap < taps; tap++) {
        const uint8_t *row = job.in + clamped((Size)top + tap + 1 - taps / 2, job.height) * job.width * PIXEL;
        const Channels a = load(row + columns[0]), b = load(row + columns[1]);
        if (taps == 2) rows[tap] = linear(a, b, across);
        else rows[tap] = cubic(a, b, load(row + columns[2]), load(row + columns[3]), across);
    }
    if (taps == 2) return linear(rows[0], rows[1], down);
    return cubic(rows[0], rows[1], rows[2], rows[3], down);
}

AVX2 static void transform(Affine job) {
    uint8_t *out = job.out;
    for (Size row = 0; row < job.out_height; row++) {
        for (Size column = 0; column < job.out_width; column++, out += PIXEL) {
            const double x = job.a[0] * (column + 0.5) + job.a[1] * (row + 0.5) + job.a[2];
            const double y = job.a[3] * (column + 0.5) + job.a[4] * (row + 0.5) + job.a[5];
            if (x < 0 || x >= job.width || y < 0 || y >= job.height) continue;
            if (job.is_bicubic) store(out, sample(job, x, y, 4));
            else store(out, sample(job, x, y, 2));
        }
    }
}
#else
static void transform(Affine job) {}
#endif

PyObject *affine(PyObject *module, PyObject *args) {
    PyObject *objects[2];
    Py_buffer buffers[2];
    Affine job;
    double *a = job.a;
    if (!PyArg_ParseTuple(args, "O(dddddd)pO", objects, a, a + 1, a + 2, a + 3, a + 4, a + 5,
                          &job.is_bicubic, objects + 1))
        return NULL;
    if (!has_avx2) return finish(NULL, 0, PyExc_ValueError, "this CPU does not have AVX2");
    for (int i = 0; i < 6; i++)
        if (!(fabs(a[i]) < MAX_COEFFICIENT))
            return finish(NULL, 0, PyExc_ValueError, "a coefficient is not in range");
    int count = get_buffers(objects, buffers, 2);
    if (count < 2) return finish(buffers, count, NULL, NULL);
    const Py_buffer *source = buffers, *out = buffers + 1;
    if (!are_whole_images(source, 1) || !are_whole_images(out, 1) || source->shape[2] != PIXEL ||
        out->shape[2] != PIXEL)
        return finish(buffers, 2, PyExc_ValueError, "an array is not rows of 4-byte pixels");
    job.height = source->shape[0];
    job.width = source->shape[1];
    job.out_height = out->shape[0];
    job.out_width = out->shape[1];
    job.in = source->buf;
    job.out = out->buf;
    Py_BEGIN_ALLOW_THREADS
    transform(job);
    Py_END_ALLOW_THREADS
    return finish(buffers, 2, NULL, NULL);
}
