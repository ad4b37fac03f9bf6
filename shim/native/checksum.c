/* The weighted sums of pages that caching/checksum.py describes, both in one pass. */

#include "kernels.h"

#define PAGE_WORDS 512
#define PAGE_BYTES (8 * PAGE_WORDS)

static uint64_t word_at(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

PyObject *sum_pages(PyObject *module, PyObject *args) {
    Py_buffer buffers[3];
    if (!PyArg_ParseTuple(args, "y*y*w*", buffers, buffers + 1, buffers + 2)) return NULL;
    const Size pages = buffers[0].len / PAGE_BYTES;
    if (buffers[1].len != PAGE_BYTES || buffers[2].len != 2 * 8 * pages)
        return finish(buffers, 3, PyExc_ValueError, "the weights or the sums have the wrong size");
    const uint8_t *weights = buffers[1].buf;
    uint8_t *out = buffers[2].buf;
    Py_BEGIN_ALLOW_THREADS
    for (Size page = 0; page < pages; page++) {
        const uint8_t *in = (uint8_t *)buffers[0].buf + page * PAGE_BYTES;
        uint64_t aligned = word_at(weights + PAGE_BYTES - 8) * word_at(in + PAGE_BYTES - 8);
        uint64_t shifted = 0;
        for (Size at = 0; at < PAGE_BYTES - 8; at += 8) {
            const uint64_t weight = word_at(weights + at);
            aligned += weight * word_at(in + at);
            shifted += weight * word_at(in + at + 4);
        }
        memcpy(out + 8 * page, &aligned, 8);
        memcpy(out + 8 * (pages + page), &shifted, 8);
    }
    Py_END_ALLOW_THREADS
    return finish(buffers, 3, NULL, NULL);
}
