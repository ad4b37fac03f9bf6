"""An error's note names the file that was being read."""

import json

import numpy as np
import pytest
import torch

from tests.support import Calls, Stream, make

need = pytest.importorskip


def with_pillow(path):
    image = need("PIL.Image").open(path)
    del path
    return image.convert("RGB").size


def with_opencv(path):
    image = need("cv2").imread(str(path))
    return image.shape


def with_json(path):
    with open(path) as file:
        del path
        return json.load(file)


READERS = [with_pillow, with_opencv, with_json, np.load, np.loadtxt, torch.load]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"cache": True}, {"threads": 2}])
@pytest.mark.parametrize("read", READERS)
@pytest.mark.fork
def test_an_error_names_the_index_and_the_file(tmp_path, read, options):
    path = tmp_path / "cut off"
    need("PIL.Image").effect_noise((64, 64), 50).save(path, "PNG")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(Exception, match=r"at index 1\. The code .* was using '.*/cut off'"):
        list(make(Calls(2, lambda index: index and read(path)), 2, options=options))


def test_a_streams_error_names_its_file(tmp_path):
    (path := tmp_path / "rows.json").write_text("[")
    with pytest.raises(ValueError, match=r"rows\.json"):
        list(make(Stream(2, lambda index: with_json(path))))


def test_an_error_that_has_no_file_names_none():
    with pytest.raises(ZeroDivisionError) as caught:
        list(make(Calls(1, lambda index, script=__file__, text="a\0b": 1 // index)))
    assert caught.value.__notes__ == ["Raised while loading the sample at index 0."]
