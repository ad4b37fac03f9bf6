"""Whether anything is recording or redirecting torch's operations. torch >= 2.4."""

import torch

_is_tracing = torch._C._is_tracing
_has_function_mode = torch._C._is_torch_function_mode_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_transforms = torch._C._are_functorch_transforms_active


def is_eager() -> bool:
    """Whether operations simply run on this thread. A default device is a mode too."""
    return not (_has_function_mode() or _dispatch_modes() or _is_tracing() or _has_transforms())
