#!/bin/sh
# fetch_caffe.sh DEBIAN_ARCHIVE UPSTREAM_ARCHIVE REPOSITORY COMMIT
# Writes one of the two archives. The current folder is scratch.

# The system's own lists stay as they are.
private_apt() {
  apt-get -o Dir::Etc::SourceList="$PWD/sources.list" \
    -o Dir::Etc::SourceParts="$PWD/none" -o Dir::State::Lists="$PWD/lists" \
    -o Dir::Cache="$PWD" -o Acquire::Check-Valid-Until=false "$@"
}
mkdir -p lists/partial none
. /etc/os-release
for mirror in $(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $VERSION_CODENAME" "Component: main" | uniq); do
  # The caller checks a pinned hash, which outlives the suite's signing key.
  echo "deb-src [trusted=yes] $mirror bullseye main" >sources.list
  private_apt update && private_apt source --download-only caffe &&
    mv caffe_*.orig.tar.gz "$1" && exit 0
done

# git names what it receives by hashing it, so only the right files can have
# this commit's name.
export GIT_DIR="$PWD/caffe.git" GIT_TERMINAL_PROMPT=0
git init --quiet --bare && git fetch --quiet --depth 1 "$3" "$4" &&
  git -c core.autocrlf=false archive --output caffe.tar "$4" && mv caffe.tar "$2"
