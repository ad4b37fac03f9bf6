"""Workers only read JPEG files. A device_transform decodes and crops them, on the GPU if any."""

import importlib.util
import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import shim


def collate(rows: list[tuple[bytes, int]]) -> tuple[list[Any], torch.Tensor]:
    # The decoder wants the files on the host. NumPy arrays stay there, while tensors are moved.
    files = [np.frombuffer(bytearray(file), np.uint8) for file, _ in rows]
    return files, torch.tensor([label for _, label in rows])


def decode(files: list[Any], device: torch.device) -> list[torch.Tensor]:
    if importlib.util.find_spec("torchvision") is None:
        pictures = (np.array(Image.open(io.BytesIO(file)).convert("RGB")) for file in files)
        return [torch.from_numpy(picture).permute(2, 0, 1) for picture in pictures]
    from torchvision.io import ImageReadMode, decode_jpeg

    where = device if device.type == "cuda" else "cpu"  # nvJPEG, or libjpeg-turbo.
    return list(decode_jpeg(list(map(torch.from_numpy, files)), ImageReadMode.RGB, where))


def decode_and_crop(batch: Any, side: int = 224) -> list[torch.Tensor]:
    files, labels = batch
    crops = []
    for picture in decode(files, labels.device):
        top, left = (int(torch.randint(length - side + 1, ())) for length in picture.shape[1:])
        crops.append(picture[:, top : top + side, left : left + side])
    return [torch.stack(crops).to(labels.device).contiguous().float().div_(255), labels]


if __name__ == "__main__":
    jpeg = io.BytesIO()
    Image.radial_gradient("L").resize((500, 375)).save(jpeg, "JPEG")
    dataset: Any = [(jpeg.getvalue(), label) for label in range(32)]

    with shim.to_device_dataloader(seed=0, device_transform=decode_and_crop):
        loader = DataLoader(dataset, 16, shuffle=True, num_workers=2, collate_fn=collate)
    for images, _ in loader:
        print(f"{tuple(images.shape)} on {images.device}")
