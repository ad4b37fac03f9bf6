import pytest

pytest.importorskip("torchvision")
