/* What the kernels share. _kernels.pyi says what each of them does.
 *
 * A kernel checks every size, stride and index first. One that may take long then runs without the
 * GIL.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define HAS_AVX2_FORMS
#define AVX2 __attribute__((target("avx2")))
#else
#define AVX2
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
    PIXEL = 4, /* Pillow gives a pixel of three channels this many bytes. */
    MAX_SIDE = 1 << 20,
    MAX_AXES = 8,
};

extern int has_avx2;

/* Gets the buffers of `objects`, and returns how many it got. The last one is writable. */
int get_buffers(PyObject **objects, Py_buffer *buffers, int count);
/* Releases the buffers, and returns None, or else NULL if there is a `problem` or an exception. */
PyObject *finish(Py_buffer *buffers, int count, PyObject *type, const char *problem);

/* Says whether a buffer is bytes by row, column and channel, with 1 or 4 channels side by side. */
int is_image(const Py_buffer *image);
/* Says whether each buffer is such an image with no gaps, and all have one height and width. */
int are_whole_images(const Py_buffer *images, int count);

/* Defines `run_NAME`, which calls a copy of the inline function NAME that the compiler has turned
 * into AVX2 code, or else a portable copy. Both come from one source, so they give the same bytes.
 */
#define IN_BOTH_FORMS(NAME, Job)                                \
    AVX2 static void NAME##_in_avx2(Job job) { NAME(job); }     \
    static void run_##NAME(Job job, int use_avx2) {             \
        Py_BEGIN_ALLOW_THREADS                                  \
        if (use_avx2 && has_avx2) NAME##_in_avx2(job);          \
        else NAME(job);                                         \
        Py_END_ALLOW_THREADS                                    \
    }

extern PyType_Spec memory_spec;

PyObject *affine(PyObject *module, PyObject *args);
PyObject *arrow_address(PyObject *module, PyObject *capsule);
PyObject *copy_rows(PyObject *module, PyObject *args);
PyObject *gather(PyObject *module, PyObject *args);
PyObject *gaussian_blur(PyObject *module, PyObject *args);
PyObject *list_layout(PyObject *module, PyObject *data);
PyObject *normalize(PyObject *module, PyObject *args);
PyObject *pack_list(PyObject *module, PyObject *args);
PyObject *pad(PyObject *module, PyObject *args);
PyObject *recolour(PyObject *module, PyObject *args);
PyObject *repack(PyObject *module, PyObject *args);
PyObject *sum_pages(PyObject *module, PyObject *args);
PyObject *resize(PyObject *module, PyObject *args);
