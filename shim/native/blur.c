/* Pillow's Gaussian blur: three box blurs along the rows, and then three down the columns.
 *
 * A box has `reach` whole pixels on each side of its centre, and then a part of one more. Past the
 * image's edge, it sees the edge's pixel. Each pass is rounded to bytes.
 */

#include "kernels.h"

enum {
    PASSES = 3,
    PRECISION = 24,  /* The weights have this many bits after the point. */
    MAX_RADIUS = 32, /* The work grows with the radius, unlike Pillow's. */
    MAX_TAPS = 2 * MAX_RADIUS + 3,
};

typedef struct {
    int reach;
    uint32_t weight, edge_weight;
} Box;

/* This is the extended box filter of Gwosdek et al. (2011), rounded wherever Pillow rounds. */
static Box box_for(float radius) {
    const float variance = radius * radius / PASSES;
    const float length = (float)sqrt(12.0 * variance + 1.0);
    const float whole = (float)floor((length - 1.0) / 2.0);
    const float excess = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
    const float half_width = whole + excess / (6 * (variance - (whole + 1) * (whole + 1)));
    const int reach = (int)half_width;
    const uint32_t weight = (uint32_t)((float)(1 << PRECISION) / (half_width * 2 + 1));
    return (Box){reach, weight, ((1 << PRECISION) - (reach * 2 + 1) * weight) / 2};
}

/* Writes the weighted sum of some lines of bytes. The first and the last are the box's edges. */
INLINE void sum_lines(Box box, const uint8_t **lines, Size bytes, uint16_t *restrict sums,
                      uint8_t *restrict out) {
    const int last = 2 * box.reach + 2;
    const uint8_t *restrict before = lines[0], *restrict first = lines[1], *restrict after = lines[last];
    for (Size x = 0; x < bytes; x++) sums[x] = first[x];
    for (int tap = 2; tap < last; tap += 2) {
        const uint8_t *restrict one = lines[tap], *restrict two = lines[tap + 1];
        for (Size x = 0; x < bytes; x++) sums[x] += one[x] + two[x];
    }
    for (Size x = 0; x < bytes; x++) {
        const uint32_t total = sums[x] * box.weight + (before[x] + after[x]) * box.edge_weight;
        out[x] = (uint8_t)((total + (1u << (PRECISION - 1))) >> PRECISION);
    }
}

typedef struct {
    Box box;
    Size height, width, depth;
    const uint8_t *in;
    uint8_t *out;
    /* These have room for an image, for a row with the box's margins, and for a row of sums. */
    uint8_t *spare, *padded;
    uint16_t *sums;
} Blur;

INLINE void blur_row(Blur job, const uint8_t *in, uint8_t *out) {
    const Size bytes = job.width * job.depth, margin = (job.box.reach + 1) * job.depth;
    const uint8_t *lines[MAX_TAPS];
    for (int tap = 0; tap < 2 * job.box.reach + 3; tap++) lines[tap] = job.padded + tap * job.depth;
    for (int pass = 0; pass < PASSES; pass++, in = out) {
        memcpy(job.padded + margin, in, bytes);
        for (Size x = 0; x < margin; x++) {
            const Size channel = x & (job.depth - 1);
            job.padded[x] = in[channel];
            job.padded[margin + bytes + x] = in[bytes - job.depth + channel];
        }
        sum_lines(job.box, lines, bytes, job.sums, out);
    }
}

INLINE void blur_columns(Blur job, const uint8_t *in, uint8_t *out) {
    const Size bytes = job.width * job.depth;
    const uint8_t *lines[MAX_TAPS];
    for (Size y = 0; y < job.height; y++) {
        for (int tap = 0; tap < 2 * job.box.reach + 3; tap++) {
            const Size row = y - job.box.reach - 1 + tap;
            lines[tap] = in + (row < 0 ? 0 : row < job.height ? row : job.height - 1) * bytes;
        }
        sum_lines(job.box, lines, bytes, job.sums, out + y * bytes);
    }
}

INLINE void blur_image(Blur job) {
    const Size bytes = job.width * job.depth;
    for (Size y = 0; y < job.height; y++) blur_row(job, job.in + y * bytes, job.spare + y * bytes);
    blur_columns(job, job.spare, job.out);
    blur_columns(job, job.out, job.spare);
    blur_columns(job, job.spare, job.out);
}
IN_BOTH_FORMS(blur_image, Blur)

PyObject *gaussian_blur(PyObject *module, PyObject *args) {
    PyObject *objects[2];
    Py_buffer buffers[2];
    double radius;
    int use_avx2;
    if (!PyArg_ParseTuple(args, "OdOp", objects, &radius, objects + 1, &use_avx2)) return NULL;
    int count = get_buffers(objects, buffers, 2);
    if (count < 2) return finish(buffers, count, NULL, NULL);
    const Py_buffer *source = buffers, *out = buffers + 1;
    if (!are_whole_images(buffers, 2) || source->len != out->len)
        return finish(buffers, 2, PyExc_ValueError, "the images are not of one shape");
    if (!(0 < radius && radius < MAX_RADIUS))
        return finish(buffers, 2, PyExc_ValueError, "the radius is not in range");

    Blur job = {box_for((float)radius), source->shape[0], source->shape[1], source->shape[2],
                source->buf, out->buf};
    job.spare = malloc(source->len);
    job.padded = malloc((job.width + MAX_TAPS) * job.depth);
    job.sums = malloc(job.width * job.depth * sizeof(uint16_t));
    const int has_memory = job.spare && job.padded && job.sums;
    if (has_memory) run_blur_image(job, use_avx2);
    free(job.spare);
    free(job.padded);
    free(job.sums);
    return finish(buffers, 2, PyExc_MemoryError, has_memory ? NULL : "no memory for a blur");
}
