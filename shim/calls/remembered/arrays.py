"""The calls that read arrays, tensors and volumes from files."""

import os
import sys
from typing import Any

import torch

from shim.caching import files
from shim.calls.remembered.memo import Key, Reader, key_of_path, plain
from shim.patches import zarr

KIND = "arrays"
# A file with one of these endings holds all of its volume. An .mhd file, for one, names another.
_WHOLE_VOLUMES = (".nii", ".nii.gz", ".mha", ".dcm", ".png", ".tif", ".tiff")


def _key_of_load(path: Any, /, *args: Any, **kwargs: Any) -> Key | None:
    """With a memory map, a later write to the file must show in the result."""
    key = key_of_path(path, *args, **kwargs)
    return None if kwargs.get("mmap") or not torch.empty(0).is_cpu else key


def _key_of_member(archive: Any, name: Any) -> Key | None:
    file = archive.zip.fp
    if not files.is_path(file.name):
        return None
    return Key(plain((name, archive.max_header_size)), [files.identify(file.name, file.fileno())])


def _key_of_hdf5_read(dataset: Any, selection: Any) -> Key | None:
    file = dataset.file
    is_one_file = file.driver == "sec2" and not (dataset.is_virtual or dataset.external)
    if file.mode != "r" or file.swmr_mode or not is_one_file or dataset.name is None:
        return None
    identity = files.identify(file.filename, file.id.get_vfd_handle())
    return Key(plain((dataset.name, selection)), [identity])


def _key_of_zarr_read(array: Any, selection: Any = ..., *, fields: Any = None) -> Key | None:
    paths = None if fields else zarr.files_read(array, selection)
    if paths is None:
        return None
    # An array that is open keeps the metadata that it read, whatever its file says by now.
    settings = array.shape, array.dtype, array.order, array.fill_value
    return Key(plain((selection, settings)), list(map(files.identify, paths)))


def _key_of_volume(proxy: Any, /, *args: Any, **kwargs: Any) -> Key | None:
    """nibabel's `get_fdata` and slices of `dataobj` read through such a proxy."""
    if type(proxy) is not sys.modules["nibabel.arrayproxy"].ArrayProxy or hasattr(proxy, "_opener"):
        return None
    settings = proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter, proxy.order
    return key_of_path(proxy.file_like, settings, *args, **kwargs)


def _key_of_itk_file(path: Any, /, *args: Any, **kwargs: Any) -> Key | None:
    key = key_of_path(path, *args, **kwargs)
    return key if key and os.fspath(path).lower().endswith(_WHOLE_VOLUMES) else None


def _itk_fields(image: Any, /, *args: Any, **kwargs: Any) -> Any:
    itk = sys.modules["SimpleITK"]
    array = itk.GetArrayFromImage(image)
    is_vector = image.GetNumberOfComponentsPerPixel() > 1
    corner = array[(slice(1),) * image.GetDimension()]
    if itk.GetImageFromArray(corner, is_vector).GetPixelID() != image.GetPixelID():
        raise TypeError("the image's type of pixel would be lost")
    metadata = {name: image.GetMetaData(name) for name in image.GetMetaDataKeys()}
    for text in metadata.values():
        text.encode()  # This raises for bytes that are not UTF-8, which cannot be set again.
    place = image.GetOrigin(), image.GetSpacing(), image.GetDirection()
    return array, is_vector, place, metadata


def _itk_image(fields: Any, /, *args: Any, **kwargs: Any) -> Any:
    array, is_vector, (origin, spacing, direction), metadata = fields
    image = sys.modules["SimpleITK"].GetImageFromArray(array, is_vector)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    for name, text in metadata.items():
        image.SetMetaData(name, text)
    return image


READERS = [
    Reader(KIND, "numpy", "load", key_of_path),
    Reader(KIND, "numpy", "loadtxt", key_of_path),
    Reader(KIND, "numpy", "lib.npyio.NpzFile.__getitem__", _key_of_member),
    Reader(KIND, "torch", "load", _key_of_load),
    Reader(KIND, "h5py", "Dataset.__getitem__", _key_of_hdf5_read),
    Reader(KIND, "zarr", "Array.get_basic_selection", _key_of_zarr_read),
    Reader(KIND, "zarr", "Array.get_orthogonal_selection", _key_of_zarr_read),
    Reader(KIND, "nibabel.arrayproxy", "ArrayProxy.__array__", _key_of_volume),
    Reader(KIND, "nibabel.arrayproxy", "ArrayProxy.__getitem__", _key_of_volume),
    Reader(KIND, "SimpleITK", "ReadImage", _key_of_itk_file, _itk_fields, _itk_image),
]
