#!/bin/sh
# Zhang, Wang and Lu's recipe (ICDAR 2017) on CASIA's GNT downloads.
# Run it again to go on after a stop.
set -eu

if [ $# -lt 3 ]; then
  echo "usage: $0 TRAINING_GNT TEST_GNT OUT [options of centerloss train]" >&2
  exit 2
fi
training=$1 test=$2 out=$3
shift 3

[ -d "$out/data/train" ] ||
  centerloss convert "$training" "$out/data/train" --level1 --size 120
[ -d "$out/data/test" ] ||
  centerloss convert "$test" "$out/data/test" --level1 --like "$out/data/train"

centerloss train "$out/data" "$out/run" --resume --backbone resnet50 --lambda 0.001 \
  --batch-size 32 --rate 0.01 --momentum 0.9 --weight-decay 0.0005 "$@"

case " $* " in *" --gpu "*) gpu=--gpu ;; *) gpu= ;; esac
centerloss evaluate "$out/run" "$out/data/test" $gpu
