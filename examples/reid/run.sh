#!/bin/sh
# Train and score recipe.toml on Market-1501, DukeMTMC-reID or MSMT17, as shipped.
# Run it again to go on after a stop.
set -eu

if [ $# -lt 2 ]; then
  echo "usage: $0 DATA OUT [options of centerloss train]" >&2
  exit 2
fi
data=$1 out=$2
shift 2

[ -d "$out/data" ] || centerloss convert "$data" "$out/data" --size 128x256 --colour
centerloss train "$out/data" "$out/run" --resume \
  --recipe "$(dirname "$0")/recipe.toml" "$@"

case " $* " in *" --gpu "*) gpu=--gpu ;; *) gpu= ;; esac
centerloss evaluate "$out/run" "$out/data" $gpu
