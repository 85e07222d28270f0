#!/bin/sh
# Installs those Debian packages in the given list that are missing.
set -eu
here=$(dirname "$0")
# Without apt, the build's own checks name what is missing.
[ -z "$(sh "$here/conda_prefix.sh")" ] && command -v apt-get >/dev/null || exit 0
missing=
for package in $(cat "$1"); do
  dpkg-query --show --showformat='${Status}\n' "$package" 2>/dev/null |
    grep -q 'ok installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "Installing system packages:$missing"
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
# One broken third-party source need not stop packages that come from Debian.
$sudo sh -c "apt-get update -qq; DEBIAN_FRONTEND=noninteractive \
  apt-get install -qq --no-install-recommends $missing >/dev/null" || {
  echo "They could not be installed."
  cat "$here/remedy.txt"
  exit 1
}
