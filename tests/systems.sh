#!/bin/bash
# Tries the project as a new user would, in a bare Debian 13. Needs root.
#   systems.sh [debian] [conda] [wheel] [gpu-wheel]      default: the first three
# WORK holds the systems, which are kept, so a second run builds only what has
# changed. TARGETS replaces "demo test" in the first two.
set -euo pipefail
cd "$(dirname "$0")/.."
WORK=$(realpath -m "${WORK:-build/systems}")
TARGETS=${TARGETS:-demo test}
mkdir -p "$WORK"

# enter USER COMMAND: runs it in the system at $root. The mounts end with it.
# Of this machine it sees the folder $shared, and pip's settings and wheels.
enter() {
  unshare --mount bash -ec '
    for folder in /proc /sys /dev "$3" ${PIP_FIND_LINKS:-}; do
      [ -d "$folder" ] || continue
      mkdir -p "$0$folder"
      mount --rbind "$folder" "$0$folder"
    done
    exec chroot "$0" runuser -u "$1" -- env -u PYTHONPATH -u CONDA_PREFIX \
      -u CAFFE_BUILD PATH=/usr/sbin:/usr/bin LANG=C.UTF-8 bash -ec "cd; $2"' \
    "$root" "$1" "$2" "${shared:-}"
}

# system NAME [PACKAGE...]: makes it the current one, with only those packages.
system() {
  root=$WORK/$1
  shift
  if [ ! -d "$WORK/base" ]; then
    mirror=$(apt-get indextargets --format '$(REPO_URI)' "Label: Debian" | sed -n 1p)
    rm -rf "$WORK/partial"
    debootstrap --variant=minbase trixie "$WORK/partial" $mirror
    mv "$WORK/partial" "$WORK/base"
  fi
  [ ! -d "$root/home/user" ] || return 0
  rsync -a --delete "$WORK/base/" "$root"
  enter root "apt-get update -qq; DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends ca-certificates $* >/dev/null"
  cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
  cp /etc/hosts "$root/etc/"
  enter root "useradd --create-home user"
}

# copy_project FOLDER: files that are the same keep their times.
copy_project() {
  git ls-files | sed 's|^|/|' | rsync -rlpog --checksum --delete \
    --include-from - --exclude .git --exclude-from .gitignore \
    --chown "$(stat -c %u:%g "$root/home/user")" . "$1"
  rm -rf "$1/demo"
}

check_debian() {
  system debian make sudo
  echo "user ALL=(ALL) NOPASSWD: ALL" >"$root/etc/sudoers.d/user"
  copy_project "$root/home/user/project"
  enter user "cd project; make $TARGETS"
}

check_conda() {
  system conda  # Not even sudo or make.
  sh packages/environment.sh "$WORK/env"
  copy_project "$root/home/user/project"
  shared=$WORK/env enter user "export CONDA_PREFIX=$WORK/env PATH=$WORK/env/bin:\$PATH
    cd project; make $TARGETS"
}

# try_wheel ON|OFF: builds here, for the Python of a system that has only that.
try_wheel() {
  system python python3-venv
  copy_project "$WORK/project"
  rm -rf "$WORK/project/dist"
  make -C "$WORK/project" wheel CAFFE_GPU="$1" PYTHON="chroot $root python3"
  wheel=$(echo "$WORK"/project/dist/*.whl)
  du -m --apparent-size "$wheel"
  [ "$1" = ON ] || [ "$(stat -c %s "$wheel")" -lt 80000000 ]
  cat >"$root/home/user/solver.prototxt" <<'END'
net_param {
  layer { name: "in" type: "DummyData" top: "x" top: "y" dummy_data_param {
    shape { dim: [8, 3, 9, 9] } data_filler { type: "gaussian" }
    shape { dim: 8 } data_filler { type: "constant" } } }
  layer { name: "feature" type: "Convolution" bottom: "x" top: "feature"
    convolution_param { num_output: 4 kernel_size: 9 weight_filler { type: "xavier" } } }
  layer { name: "center" type: "CenterLoss" bottom: "feature" bottom: "y" top: "center"
    center_loss_param { num_output: 2 } } }
base_lr: 0.01 lr_policy: "fixed" max_iter: 5 solver_mode: CPU snapshot_prefix: "run"
END
  rm -f "$root"/home/user/*.whl
  cp "$wheel" "$root/home/user"
  wheel=$(basename "$wheel")
  enter user "rm -rf demo run_*; python3 -m venv venv-$1; . venv-$1/bin/activate
    pip uninstall --quiet --yes caffe-center-loss; pip install --quiet '$wheel'
    caffe train -solver solver.prototxt -minloglevel 1; test -s run_iter_5.caffemodel
    pip install --quiet '$wheel[examples]'; centerloss compare --out demo"
}
check_wheel() { try_wheel OFF; }
check_gpu_wheel() { try_wheel ON; }

for check in ${@:-debian conda wheel}; do
  echo "== $check"
  "check_${check/-/_}"
  echo "== $check passed"
done
