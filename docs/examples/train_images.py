"""An ordinary torchvision script, which knows nothing of shim. Compare the two commands:

    python train_images.py [FOLDER]
    python -m shim run --backend cpu train_images.py [FOLDER]

With no folder it trains on made-up pictures.
"""

import hashlib
import sys
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def made_up_pictures(root: Path) -> Path:
    for number in range(128):
        kind, shift = number % 2, number / 500
        image = Image.effect_mandelbrot((500, 375), (-2 + shift, -1, 1 - kind, 1), 30)
        (root / f"class{kind}").mkdir(exist_ok=True)
        image.convert("RGB").save(root / f"class{kind}" / f"{number}.jpg", quality=95)
    return root


def train(root: Path) -> None:
    torch.manual_seed(0)
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    dataset = datasets.ImageFolder(root, transform)
    loader = DataLoader(dataset, batch_size=32, shuffle=True)
    model = nn.Sequential(
        nn.Conv2d(3, 8, kernel_size=4, stride=16),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Flatten(),
        nn.LazyLinear(len(dataset.classes)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    started = time.perf_counter()
    for _ in range(8):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    print(f"trained in {time.perf_counter() - started:.1f} s")
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"weights {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(Path(sys.argv[1]) if sys.argv[1:] else made_up_pictures(Path(folder)))
