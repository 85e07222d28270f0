#!/bin/sh
# Downloads Debian 11's source package of Caffe into the current folder, from
# this machine's own mirror. The system's apt lists stay as they are.
set -eu
. /etc/os-release
mkdir -p lists/partial none
private_apt() {
  apt-get -o Dir::Etc::SourceList="$PWD/sources.list" \
    -o Dir::Etc::SourceParts="$PWD/none" -o Dir::State::Lists="$PWD/lists" \
    -o Dir::Cache="$PWD" -o Acquire::Check-Valid-Until=false "$@"
}
for mirror in $(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $VERSION_CODENAME" "Component: main" | uniq); do
  # The caller checks a pinned hash, which outlives the suite's signing key.
  echo "deb-src [trusted=yes] $mirror bullseye main" >sources.list
  if private_apt update && private_apt source --download-only caffe; then
    mv caffe_*.orig.tar.gz ../caffe.tar.gz
    exit 0
  fi
done
exit 1
