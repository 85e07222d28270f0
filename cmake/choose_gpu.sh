#!/bin/sh
# choose_gpu.sh ON|AUTO
# Prints CUDA's major version, the architectures and the nvcc of a GPU build
# that can work. If there is none, it says why, and with ON it fails.
mode=$1
cards=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader \
  2>/dev/null | sed -n 's/^\([0-9]*\)\.\([0-9]\), *\([0-9]*\).*/\1\2:\3/p' | sort -nu)
[ -n "$cards" ] || [ "$mode" = ON ] || exit 0

# Sets `major` and `archs` for $nvcc, or else `why`.
suits() {
  release=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\).*/\1/p')
  major=${release%%.*}
  case $major in
    12) oldest_driver=525 ;;
    13) oldest_driver=580 ;;
    *) why="$nvcc is from CUDA $release. Install CUDA 12 or 13."; return 1 ;;
  esac
  if command -v "${CUDAHOSTCXX:-g++}" >/dev/null &&
      ! said=$("$nvcc" ${CUDAHOSTCXX:+-ccbin "$CUDAHOSTCXX"} -E -x cu /dev/null 2>&1 >/dev/null); then
    why="$nvcc fails with this C++ compiler. Set CUDAHOSTCXX to an older one. $said"
    return 1
  fi
  archs=${CUDAARCHS:-}  # Then the build may be for another machine's cards.
  [ -z "$archs" ] || return 0
  for card in $cards; do
    capability=${card%:*} driver=${card#*:}
    # Each comes with PTX, which a card newer than this nvcc can run.
    arch=$("$nvcc" --list-gpu-arch | tr -cd '0-9\n' | sort -n |
      awk -v most="$capability" '$1 <= most { arch = $1 } END { print arch }')
    if [ -z "$arch" ]; then
      why="CUDA $release has dropped cards as old as this one (sm_$capability)."
      [ "$major" = 12 ] || why="$why Install CUDA 12."
      return 1
    elif [ "$driver" -lt $oldest_driver ]; then
      why="CUDA $release needs driver $oldest_driver or later, and this is $driver."
      return 1
    fi
    archs="$archs${archs:+;}$arch"
  done
}

first_why=
for nvcc in "${CUDACXX:-nvcc}" "${CUDACXX:-/usr/local/cuda/bin/nvcc}"; do
  nvcc=$(command -v "$nvcc") || continue
  if suits; then
    echo "$major ${archs:-80} $nvcc"
    exit 0
  fi
  first_why=${first_why:-$why}
done
why=${first_why:-There is no nvcc. Put CUDA 12 or 13 on the PATH.}
if [ "$mode" = ON ]; then
  echo "There can be no GPU build: $why Or build for the CPU with CAFFE_GPU=OFF." >&2
  exit 1
fi
echo "There is a card, but this build is for the CPU: $why" >&2
