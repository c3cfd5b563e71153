"""Teach a pretrained ResNet new classes, from a folder with a subfolder of images for each.

Needs the zoo extra: pip install ".[zoo]"
"""

from pathlib import Path

import numpy as np
from common.flags import Parser

import flux

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # of ImageNet

parser = Parser(__doc__)
parser.add_argument("--data", type=Path, required=True, help="such as pets/cat/1.jpg, ...")
parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="on the hub, or a folder")
parser.add_count("--size", 224, "the side to resize images to")
parser.add_count("--epochs", 30)
parser.add_count("--batch-size", 16)
parser.add_out("resnet_transfer.h5")
args = parser.parse_args()

flux.seed(args.seed)
try:
    folder = flux.data.image_folder(args.data, args.size, crop=True)
    if len(folder.classes) < 2 or np.bincount(folder.labels).min() < 5:
        parser.error(f"{args.data} needs two or more subfolders, each with five or more images")
    print(f"{len(folder)} images of {', '.join(folder.classes)}")
    model = flux.models.pretrained(args.model, classes=len(folder.classes))
    if not isinstance(model, flux.models.ResNet):
        parser.error(f"--model must be a ResNet, but {args.model} is a {type(model).__name__}")
    model = flux.gpu(model, args.device)

    # The body does not change, so each image needs to pass through it only once.
    images = flux.mapobs(lambda image: (image - MEAN) / STD, folder.images)
    features = flux.predict(model.features, images, args.batch_size)
except (OSError, ValueError) as error:
    parser.error(str(error))

examples = features, folder.labels
training, held_out = flux.splitobs(examples, at=0.8, shuffle=True, stratified=folder.labels)
history = flux.fit(
    model.head,
    *training,
    flux.logitcrossentropy,
    flux.Adam(0.01),
    epochs=args.epochs,
    batch_size=min(args.batch_size, len(training[0])),
)
for epoch, value in enumerate(history.get("loss", []), 1):
    print(f"epoch {epoch}/{args.epochs}: loss {value:.4f}")

flux.save(args.out, model)
accuracy = flux.accuracy(flux.predict(model.head, held_out[0]), held_out[1])
print(f"test accuracy: {accuracy:.4f}")
