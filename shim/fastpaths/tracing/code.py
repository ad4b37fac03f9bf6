"""Which Python code may run on stand-ins, judged by where it comes from and by its bytecode."""

import dis
import functools
import inspect
import itertools
import types

from shim.fastpaths.tracing.trace import Refusal
from shim.introspection import is_installed

# These instructions, of Python 3.11 to 3.14, reach a stand-in only through its special methods.
_ALLOWED = frozenset(
    """
    BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP
    BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TUPLE CALL CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_KW
    CHECK_EXC_MATCH COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY COPY_FREE_VARS DELETE_ATTR
    DELETE_FAST DELETE_SUBSCR DICT_MERGE DICT_UPDATE END_FOR EXTENDED_ARG FORMAT_SIMPLE
    FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_ITER JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT
    JUMP_FORWARD JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND
    LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF
    LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW
    LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_GLOBAL LOAD_SMALL_INT LOAD_SPECIAL MAKE_CELL
    MAKE_FUNCTION MAP_ADD NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_FALSE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_TRUE
    POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_IF_TRUE POP_TOP PRECALL PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME
    RETURN_CONST RETURN_GENERATOR RETURN_VALUE SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE
    STORE_ATTR STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_SLICE STORE_SUBSCR SWAP
    TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE
    WITH_EXCEPT_START YIELD_VALUE
    """.split()  # noqa: SIM905
)
# Every other instruction is refused. The report has these words for the common ones.
_REFUSED = {
    "STORE_GLOBAL": "writes to a global",
    "DELETE_GLOBAL": "writes to a global",
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "has a match statement"),
}
_ALLOWED_DUNDERS = ("__getitem__", "__len__", "__call__")
# Installed code is traced only if our tests trace it. A name here stands for all that is inside it.
_TESTED = (
    "shim",
    "timm.data.dataset",
    "timm.data.readers",
    "torch.utils.data.dataset",
    "torchvision.datasets",
    "torchvision.transforms.transforms.Compose",
    "torchvision.transforms.transforms.Lambda",
)


def traceable(function: types.FunctionType) -> types.CodeType:
    """Return the code to run on stand-ins in place of the function's. Raise if there is none."""
    code = function.__code__
    module = str(function.__globals__.get("__name__"))
    name = f"{module}.{code.co_qualname}"
    is_tested = any(name.startswith(f"{each}.") for each in _TESTED)
    if is_installed(code.co_filename) and not is_tested:
        raise Refusal(f"runs {module.partition('.')[0]}'s {code.co_qualname}")
    found = _find_untraceable(code, code.co_freevars)
    if found is not None:
        doing, line = found
        refusal = Refusal(doing)
        refusal.site = code.co_filename, line
        raise refusal
    return _without_handlers(code)


@functools.lru_cache(256)
def _find_untraceable(code: types.CodeType, outer: tuple[str, ...]) -> tuple[str, int] | None:
    """Return the first thing that `code` does which cannot be traced, and its line.

    `outer` names the variables of real enclosing functions, which the code may not write to.
    """
    line = code.co_firstlineno
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return "is asynchronous", line
    for previous, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.positions is not None and instruction.positions.lineno:
            line = instruction.positions.lineno
        doing = _why_untraceable(instruction, previous, outer)
        if doing is not None:
            return doing, line
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found = _find_untraceable(inner, outer)
            if found is not None:
                return found
    return None


def _why_untraceable(
    instruction: dis.Instruction, previous: dis.Instruction, outer: tuple[str, ...]
) -> str | None:
    """Return what the instruction does without asking a stand-in, or None if it is safe."""
    opname = instruction.opname
    name = instruction.argval
    if opname in _ALLOWED:
        return None
    if opname in ("STORE_DEREF", "DELETE_DEREF"):
        return "writes to an enclosing variable" if name in outer else None
    if opname == "IS_OP":
        follows_none = previous.opname == "LOAD_CONST" and previous.argval is None
        if follows_none and not instruction.is_jump_target:
            return None
        return "compares with `is`, other than to None"
    if opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
        if name.startswith("__") and name not in _ALLOWED_DUNDERS:
            return f"uses {name}"
        return None
    return _REFUSED.get(opname, f"has the instruction {opname}")


@functools.lru_cache(256)
def _without_handlers(code: types.CodeType) -> types.CodeType:
    """Return a copy of `code` with no exception handlers, so that any exception ends the trace.

    A handler could mistake a stand-in's error for a real one, or retry a refusal for ever. The real
    handlers still run for a batch that raises, since that batch takes the general path.
    """
    constants = [
        _without_handlers(value) if type(value) is types.CodeType else value
        for value in code.co_consts
    ]
    return code.replace(co_consts=tuple(constants), co_exceptiontable=b"")
