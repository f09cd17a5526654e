#!/usr/bin/env bash
# Builds a release of the extension.
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh

prepare_build
build_extension release
