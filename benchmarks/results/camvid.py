"""Street scenes: does dropout or DropConnect point better at the wrong pixels?

Usage: python -m benchmarks.results.camvid CAMVID WORK
CAMVID has SegNet's folders, from train/ to testannot/. One network is trained without noise, and
then continued with each kind. It writes a table in README.md here.
"""

import sys
from pathlib import Path

from benchmarks.results.common import publish, trained

CLASSES = "sky,building,pole,road,pavement,tree,sign,fence,car,pedestrian,cyclist"
COMMON = (
    f"--ignore-value 11 --classes {CLASSES} --min-dice 0.5 --batch-size 12 --noise-from features"
)
START = "--net resnet18 --size 224 --noise none --epochs 12"
FAMILIES = ("bernoulli-dropout", "bernoulli-dropconnect")
SCORES = ("predictive_entropy", "mutual_information")
VALIDATION_FRAMES = 50


def with_calibration_split(camvid, out):
    """The later validation frames calibrate, so that all 367 training frames train."""
    for split in ("train", "val", "test"):
        for ending in ("", "annot"):
            for number, file in enumerate(sorted((camvid / f"{split}{ending}").iterdir())):
                later = split == "val" and number >= VALIDATION_FRAMES
                link = out / f"{'calibration' if later else split}{ending}" / file.name
                link.parent.mkdir(parents=True, exist_ok=True)
                if not link.exists():
                    link.symlink_to(file.resolve())
    return out


def main(camvid, work):
    data, start, rows = with_calibration_split(camvid, work / "camvid"), work / "start", []
    print(f"Without noise: mean IoU {trained(data, start, f'{COMMON} {START}')['mean_iou']:.1%}")
    for family in FAMILIES:
        found = trained(data, work / family, f"{COMMON} --from {start} --noise {family} --epochs 2")
        overall = [f"{found[key]:.1%}" for key in ("mean_iou", "pixel_accuracy", "mean_recall")]
        for score in SCORES:
            pixels = found["pixel_scores"][score]
            areas = [f"{pixels[key]:.3f}" for key in ("r_cc", "r_iu", "ua", "auroc")]
            rows.append([f"`{family}`", *overall, f"`{score}`", *areas])
    head = ["Noise", "Mean IoU", "Pixels", "Class mean", "Score", "R_cc", "R_iu", "UA", "AUROC"]
    publish("camvid", head, rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
