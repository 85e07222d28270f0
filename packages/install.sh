#!/bin/sh
# Installs those Debian packages in the given list that are missing.
set -eu
if ! command -v apt-get >/dev/null; then
  echo "There is no apt here. Install your system's counterparts of $1 yourself."
  exit 0
fi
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
$sudo apt-get update -qq || true
$sudo env DEBIAN_FRONTEND=noninteractive \
  apt-get install -qq --no-install-recommends $missing >/dev/null
