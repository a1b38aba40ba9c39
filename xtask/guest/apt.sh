#!/bin/bash
# Comes before each recipe that unpacks Debian's packages. The mirrors are this machine's.
set -euo pipefail

# Takes an architecture and suites. This machine's own apt state is left alone.
use_suites() {
  local arch=$1 suite label
  shift
  mkdir -p apt/lists/partial
  for suite; do
    label=Debian
    if [[ $suite == *-security ]]; then label=Debian-Security; fi
    echo "deb $(apt-get indextargets --format '$(REPO_URI)' "Label: $label" | sed -n 1p) $suite main"
  done >apt/sources.list
  cat >apt/config <<CONFIG
Dir::State::Lists "$PWD/apt/lists";
Dir::State::status "/dev/null";
Dir::Cache "$PWD/apt";
Dir::Etc::SourceList "$PWD/apt/sources.list";
Dir::Etc::SourceParts "/dev/null";
APT::Architecture "$arch";
APT::Architectures { "$arch"; };
APT::Sandbox::User "root";
Acquire::Check-Valid-Until "false";
Acquire::Languages "none";
CONFIG
  export APT_CONFIG=$PWD/apt/config
  apt-get update -qq
  trap 'rm -rf apt' EXIT
}

# Into apt/files.
unpack() {
  (cd apt && apt-get download -qq "$@" && for deb in ./*.deb; do dpkg -x "$deb" files; done)
}
