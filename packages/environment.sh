#!/bin/sh
# environment.sh FOLDER [SED_SCRIPT]
# Makes environment.yml's environment, so edited, unless FOLDER has it already.
set -eu
wanted=$(sed "${2:-}" "$(dirname "$0")/../environment.yml")
[ "$wanted" != "$(cat "$1/environment.yml" 2>/dev/null)" ] || exit 0

conda=${MAMBA_EXE:-$(command -v micromamba || command -v mamba ||
  command -v "${CONDA_EXE:-conda}")} || {
  echo "This needs conda, mamba or micromamba on the PATH." >&2
  exit 1
}
rm -rf "$1"
mkdir -p "$(dirname "$1")"
echo "$wanted" >"$1.yml"
"$conda" env create --quiet --yes --prefix "$1" --file "$1.yml"
mv "$1.yml" "$1/environment.yml"
