/* Pillow's conversions between RGB and HSV, and the four steps of torchvision's ColorJitter.
 *
 * Each float and each double here is one that Pillow rounds to, so no type may be changed. No loop
 * has a branch, which lets the compiler turn it into vector code.
 */

#include "kernels.h"

/* The first four are numbered as ColorJitter numbers them. */
enum { BRIGHTNESS, CONTRAST, SATURATION, HUE, RGB_TO_HSV, HSV_TO_RGB };

typedef struct {
    int r, g, b;
} Colour;

INLINE Colour load(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, PIXEL);
    return (Colour){word & 255, word >> 8 & 255, word >> 16 & 255};
}

INLINE void store(uint8_t *at, uint32_t first, uint32_t second, uint32_t third) {
    uint32_t word = first | second << 8 | third << 16 | 255u << 24;
    memcpy(at, &word, PIXEL);
}

INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int smaller(int a, int b) { return a < b ? a : b; }

/* `turn` is added to the hue, which wraps around. */
INLINE void to_hsv(const uint8_t *in, int turn, uint8_t *out) {
    const Colour c = load(in);
    const int most = larger(c.r, larger(c.g, c.b));
    const int chroma = most - smaller(c.r, smaller(c.g, c.b));
    /* The largest channel picks a third of the circle, and the other two the place within it. */
    const int third = c.r == most ? 0 : c.g == most ? 2 : 4;
    const int before = c.r == most ? c.b : c.g == most ? c.r : c.g;
    const int after = c.r == most ? c.g : c.g == most ? c.b : c.r;
    const float divisor = (float)larger(chroma, 1);
    const float forwards = (float)(most - before) / divisor;
    const float backwards = (float)(most - after) / divisor;
    const float sixths = (float)((double)third + forwards - backwards);
    const double turns = sixths / 6.0 + 1.0;
    const float hue = (float)(turns - (int)turns);
    const float saturation = (float)chroma / (float)larger(most, 1);
    store(out, ((int)(hue * 255.0) + turn) & 255, (int)(saturation * 255.0), most);
}

INLINE int dimmed(int value, double share) { return (int)(value * (1.0 - share) + 0.5); }

INLINE void from_hsv(const uint8_t *in, uint8_t *out) {
    const Colour hsv = load(in);
    const double sixths = hsv.r * 6.0 / 255.0;
    const int sector = (int)sixths; /* The hue 255 is in sector 6, which is sector 0 again. */
    const float within = (float)(sixths - sector);
    const float saturation = (float)(hsv.g / 255.0);
    const int high = hsv.b;
    const int low = dimmed(high, saturation);
    const int falling = dimmed(high, saturation * within);
    const int rising = dimmed(high, saturation * (1.0 - within));
    /* Masks choose here, since a chain of conditions would become a jump. */
    const int in_0 = -((sector == 0) | (sector == 6));
    const int in_1 = -(sector == 1), in_2 = -(sector == 2), in_3 = -(sector == 3);
    const int in_4 = -(sector == 4), in_5 = -(sector == 5);
    const int r = (high & (in_5 | in_0)) | (falling & in_1) | (low & (in_2 | in_3)) | (rising & in_4);
    const int g = (high & (in_1 | in_2)) | (falling & in_3) | (low & (in_4 | in_5)) | (rising & in_0);
    const int b = (high & (in_3 | in_4)) | (falling & in_5) | (low & (in_0 | in_1)) | (rising & in_2);
    store(out, r, g, b);
}

/* These are the luma weights of ITU-R 601, with 16 bits after the point. */
INLINE int grey_of(Colour c) { return (c.r * 19595 + c.g * 38470 + c.b * 7471 + 0x8000) >> 16; }

INLINE int blended(int grey, int value, float factor) {
    return smaller(larger((int)(grey + factor * (value - grey)), 0), 255);
}

/* A factor of 0 gives the grey, and one of 1 gives the colour. */
INLINE void blend(int grey, Colour c, float factor, uint8_t *out) {
    store(out, blended(grey, c.r, factor), blended(grey, c.g, factor), blended(grey, c.b, factor));
}

INLINE int mean_grey(const uint8_t *pixels, Size bytes) {
    uint64_t sum = 0;
    for (Size at = 0; at < bytes; at += PIXEL) sum += (uint32_t)grey_of(load(pixels + at));
    return (int)((double)sum / (double)(bytes / PIXEL) + 0.5);
}

typedef struct {
    int step;
    double factor;
    Size bytes;
    uint8_t *pixels;
} Recolouring;

INLINE void recolour_pixels(Recolouring job) {
    uint8_t *const start = job.pixels, *const end = start + job.bytes;
    const float factor = (float)job.factor;
    if (job.step == BRIGHTNESS || job.step == CONTRAST) {
        const int grey = job.step == CONTRAST ? mean_grey(start, job.bytes) : 0;
        for (uint8_t *at = start; at < end; at += PIXEL) blend(grey, load(at), factor, at);
    }
    if (job.step == SATURATION)
        for (uint8_t *at = start; at < end; at += PIXEL) blend(grey_of(load(at)), load(at), factor, at);
    if (job.step == HUE || job.step == RGB_TO_HSV) {
        const int turn = job.step == HUE ? (int)(job.factor * 255) : 0;
        for (uint8_t *at = start; at < end; at += PIXEL) to_hsv(at, turn, at);
    }
    if (job.step == HUE || job.step == HSV_TO_RGB)
        for (uint8_t *at = start; at < end; at += PIXEL) from_hsv(at, at);
}
IN_BOTH_FORMS(recolour_pixels, Recolouring)

PyObject *recolour(PyObject *module, PyObject *args) {
    PyObject *object;
    Py_buffer image;
    Recolouring job;
    int use_avx2;
    if (!PyArg_ParseTuple(args, "Oidp", &object, &job.step, &job.factor, &use_avx2)) return NULL;
    if (!get_buffers(&object, &image, 1)) return NULL;
    if (!are_whole_images(&image, 1) || image.shape[2] != PIXEL)
        return finish(&image, 1, PyExc_ValueError, "the array is not rows of 4-byte pixels");
    if (job.step < BRIGHTNESS || job.step > HSV_TO_RGB || !(fabs(job.factor) < MAX_SIDE))
        return finish(&image, 1, PyExc_ValueError, "the step or its factor is not in range");
    job.bytes = image.len;
    job.pixels = image.buf;
    run_recolour_pixels(job, use_avx2);
    return finish(&image, 1, NULL, NULL);
}
