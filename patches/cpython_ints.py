"""Making a plain int that is not CPython's shared object for its value. Python 3.11 to 3.14."""

import ctypes
import marshal
import struct
import sys


def distinct(value: int) -> int | None:
    """Return a new int object for a `value` of 0 or more, or None if this Python cannot."""
    # marshal makes a new object from the long form, which has 15 bits to a digit.
    digits = [(value >> shift) & 0x7FFF for shift in range(0, value.bit_length(), 15)]
    data = struct.pack(f"<ci{len(digits)}H", b"l", len(digits), *digits)
    made: int = marshal.loads(data)
    if made is not marshal.loads(data):
        return made
    # From 3.14 on, every route that Python code has ends at the shared object.
    if sys.implementation.name != "cpython" or sys.version_info[:2] > (3, 14):
        return None
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_ssize_t)
    allocate = prototype(("_PyLong_New", ctypes.pythonapi))
    digit_count = 1 if value > 0 else 0
    new: int = allocate(digit_count)
    if value:
        digit = value.to_bytes(sys.int_info.sizeof_digit, sys.byteorder)
        ctypes.memmove(id(new) + int.__basicsize__, digit, len(digit))
    return new if new == value and new is not made else None
