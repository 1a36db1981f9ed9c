#!/usr/bin/env bash
# Builds Debian packages from a release's tarball, and leaves them in a folder.
# Usage: build.sh TARBALL FOLDER
# DEBFULLNAME and DEBEMAIL name their maintainer, who by default is whoever builds them.
set -euo pipefail

tarball=$(realpath "$1") folder=$(realpath -m "$2")
version=$(basename "$tarball" .tar.gz)
version=${version##*-}
maintainer="${DEBFULLNAME:-$(id -un)} <${DEBEMAIL:-$(id -un)@localhost}>"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

tar -C "$work" -xf "$tarball"
cd "$work/kv-tools-$version"
cp -r share/debian debian
control=$(<debian/control)
echo "${control/@MAINTAINER@/"$maintainer"}" >debian/control
cat >debian/changelog <<END
kv-tools ($version) unstable; urgency=medium

  * Release $version.

 -- $maintainer  $(date -R -r configure)
END

dpkg-buildpackage --build=binary --no-sign
mkdir -p "$folder"
cp "$work"/*.deb "$folder"
