"""The path of a vision transformer's prediction, and where in the photo it ends.

python -m experiments.example_vit PHOTO
"""

import sys

from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import effpath

NAME = "google/vit-base-patch16-224"
model = AutoModelForImageClassification.from_pretrained(NAME)
inputs = AutoImageProcessor.from_pretrained(NAME)(Image.open(sys.argv[1]).convert("RGB"), return_tensors="pt")

(path,) = effpath.extract(model, inputs)

print(f"{model.config.id2label[path.target]}: {path.size():,} synapses, density {path.density():.4%}")
without = effpath.ablate(model, inputs, path)[0, path.target]
print(f"The logit is {path.logit:.2f}, and {without:.2f} without the path's neurons.")
patches = path.input_map().reshape(14, 16, 14, 16).sum((1, 3))
for row in patches / patches.max():
    print("".join(" .:*#"[round(4 * share)] * 2 for share in row))
