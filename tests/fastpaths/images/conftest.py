import pytest

from shim import native


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from tests.fastpaths.images.support import write_folder

    return write_folder(tmp_path_factory.mktemp("images"))


@pytest.fixture(params=["avx2", "portable", "Pillow is faster", "no compiler"])
def each_build(request, monkeypatch):
    from shim.fastpaths.images import kernels

    assert native.IS_BUILT, "Reinstall the project, with a C compiler."
    if request.param == "avx2" and not native.USE_AVX2:
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setattr(native, "USE_AVX2", request.param == "avx2")
    monkeypatch.setattr(native, "IS_BUILT", request.param != "no compiler")
    is_faster = request.param != "Pillow is faster"
    monkeypatch.setattr(kernels, "is_faster_than_pillow", lambda use_avx2: is_faster)
    return request.param
