"""Train on three quarters of the classes, and verify pairs from the others.

Usage: python verify.py CLASS_FOLDERS OUT [IMAGE IMAGE]
"""

import sys
from pathlib import Path

import centerloss

FAR = 0.01

if len(sys.argv) not in (3, 5):
    sys.exit(__doc__)
source, out, *images = map(Path, sys.argv[1:])

if not (out / "data").exists():
    centerloss.convert(source, out / "data", hold_out=0.25, hold_out_by="classes")
model = centerloss.train(out / "data", out / "run", resume=True)

# The threshold comes from classes that the net never saw, as its users' will be.
metrics = centerloss.evaluate(model, out / "data", fars=[FAR])["new"]
point = metrics["tar_at_far"][0]
if point["tar"] is None:
    sys.exit(f"{source} has too few images to measure a false accept rate of {FAR}")
print(f"rank-1 among {metrics['classes']} new classes: {metrics['rank1']:.1%}")
print(
    f"a similarity of {point['threshold']:.3f} or more accepts {point['tar']:.1%} of "
    f"same-class pairs and {FAR:.0%} of the others"
)

if images:
    same, similarity, _ = model.verify(*images, threshold=point["threshold"])
    print(f"similarity {similarity:.3f}: {'the same' if same else 'different'}")
