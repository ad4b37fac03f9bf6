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
};

extern int has_avx2;

/* Gets the buffers of `objects`, and returns how many it got. The last one is writable. */
int get_buffers(PyObject **objects, Py_buffer *buffers, int count);
/* Releases the buffers, and returns None, or else NULL if there is a `problem` or an exception. */
PyObject *finish(Py_buffer *buffers, int count, PyObject *type, const char *problem);

PyObject *gather(PyObject *module, PyObject *args);
PyObject *resize(PyObject *module, PyObject *args);
