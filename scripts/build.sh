#!/usr/bin/env bash
# Builds the extension: build.sh release|test
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh

prepare_build
build_extension "$1"
