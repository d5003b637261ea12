"""Writes `reference_features.json` with the original libraries: torch, timm and transformers."""

import json
from pathlib import Path

import numpy as np

NAMES = [
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "facebook/dinov2-small",
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
    "timm/vit_base_patch16_224.augreg_in21k",
]
SIZES = [(224, 224), (112, 448)]
FILE = Path(__file__).with_name("reference_features.json")


def waves(height, width):
    """One standardised image [1, H, W, 3]."""
    row, column, channel = np.indices((height, width, 3))
    return np.float32(np.sin(row * (channel + 1) / 17 + column**2 / 900))[None]


def original(name):
    import timm
    import torch
    import transformers

    if name.startswith("timm/"):
        model = timm.create_model(
            f"hf_hub:{name}", True, num_classes=0, dynamic_img_size=True
        ).eval()
    else:
        network = transformers.AutoModel.from_pretrained(name).eval()

        def model(images):
            return network(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]

    with torch.no_grad():
        rows = [model(torch.tensor(waves(*size)).permute(0, 3, 1, 2))[0] for size in SIZES]
    return [[round(value, 5) for value in row[:: len(row) // 12].tolist()] for row in rows]


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(original(name))}" for name in NAMES]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
