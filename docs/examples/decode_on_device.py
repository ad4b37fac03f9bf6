"""Workers only read JPEG files. A device_transform decodes and crops them, on the GPU if any."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchcodec.decoders import decode_jpeg

import shim


def prepare(file: bytes) -> Any:
    """A plain JPEG's bytes. Any other file, such as a PNG named .jpg, is decoded here."""
    image = Image.open(io.BytesIO(file))
    if image.format == "JPEG" and image.mode in ("RGB", "L"):
        return np.frombuffer(bytearray(file), np.uint8)
    return np.array(image.convert("RGB")).transpose(2, 0, 1)


def collate(rows: list[tuple[bytes, int]]) -> tuple[list[Any], torch.Tensor]:
    # The decoder wants the files on the host. NumPy arrays stay there, while tensors are moved.
    return [prepare(file) for file, _ in rows], torch.tensor([label for _, label in rows])


def decode(files: list[Any], device: torch.device) -> list[torch.Tensor]:
    tensors = list(map(torch.from_numpy, files))
    jpegs = [each for each in tensors if each.ndim == 1]
    where = device if device.type == "cuda" else "cpu"  # nvJPEG, or libjpeg-turbo.
    decoded = iter(decode_jpeg(jpegs, device=where) if jpegs else ())
    return [next(decoded) if each.ndim == 1 else each.to(where) for each in tensors]


def decode_and_crop(batch: Any, side: int = 224) -> list[torch.Tensor]:
    files, labels = batch
    crops = []
    for picture in decode(files, labels.device):
        top, left = (int(torch.randint(length - side + 1, ())) for length in picture.shape[1:])
        crops.append(picture[:, top : top + side, left : left + side])
    return [torch.stack(crops).to(labels.device).contiguous().float().div_(255), labels]


if __name__ == "__main__":
    dataset: Any = []
    for label, (kind, mode) in enumerate(
        [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "P")] * 8
    ):
        Image.radial_gradient("L").resize((500, 375)).convert(mode).save(file := io.BytesIO(), kind)
        dataset.append((file.getvalue(), label))

    with shim.to_device_dataloader(seed=0, device_transform=decode_and_crop):
        loader = DataLoader(dataset, 16, shuffle=True, num_workers=2, collate_fn=collate)
    for images, _ in loader:
        print(f"{tuple(images.shape)} on {images.device}")
