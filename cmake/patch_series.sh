#!/bin/sh
# patch_series.sh edit PATCHES FOLDER CAFFE    makes FOLDER a git repository of Caffe,
#                                              with a commit for each patch
# patch_series.sh save PATCHES FOLDER          writes those commits back as the patches
#
# A commit's subject is its patch's name, and its body is the reason.
set -eu
patches=$(realpath "$2") folder=$(realpath -m "$3")
git() { command git -C "$folder" -c core.autocrlf=false "$@"; }
commit() {
  git -c user.name=patches -c user.email=patches@localhost commit --quiet \
    --no-gpg-sign --no-verify --file -
}
fail() { echo "$*" >&2; exit 1; }

if [ "$1" = edit ]; then
  [ ! -e "$folder" ] || fail "$3 may hold unsaved work. Delete it to start again."
  stage=$(mktemp -d "$(dirname "$folder")/caffe.XXXXXX")
  trap 'rm -rf "$stage"' EXIT
  if [ -d "$4" ]; then cp -R "$4" "$stage/tree"; else
    mkdir "$stage/tree" && tar xf "$4" -C "$stage/tree"
  fi
  # Debian's tarball has no top folder, and GitHub's has one.
  mv "$(find "$stage/tree" -path '*/src/caffe/net.cpp' | sed 's#/src/caffe/net.cpp##')" "$folder"
  rm -rf "$folder/.git"
  git init --quiet
  git add --force .
  echo "BVLC Caffe" | commit
  git tag --no-sign upstream
  for patch in "$patches"/*.patch; do
    git apply --index --whitespace=nowarn "$patch"
    { basename "$patch" .patch | sed 's/^[0-9]*-//'; echo; sed '/^--- /,$d' "$patch"; } | commit
  done
  echo "Change the commits in $3, as with \`git rebase -i upstream\`. Then: make patches-save"
else
  [ -z "$(git status --porcelain)" ] || fail "$3 has changes that are not committed."
  git symbolic-ref --quiet HEAD >/dev/null || fail "Finish the rebase in $3 first."
  stage=$(mktemp -d "$patches.XXXXXX")
  trap 'rm -rf "$stage"' EXIT
  number=0
  for commit in $(git rev-list --reverse upstream..HEAD); do
    number=$((number + 1))
    name=$(git log -1 --format=%f "$commit")
    { git log -1 --format=%b "$commit"
      git diff-tree -p -U2 --no-commit-id "$commit" |
        sed '/^diff --git /d; /^index /d; s/^\(@@[^@]*@@\).*/\1/'
    } >"$stage/$(printf %02d $number)-$name.patch"
  done
  rm "$patches"/*.patch && mv "$stage"/*.patch "$patches"
fi
