"""torch.profiler. torch >= 2.4."""

import torch

# A range costs several microseconds even when nothing records it. Asking costs 50 ns.
is_recording = torch.autograd._profiler_enabled  # type: ignore[attr-defined]
