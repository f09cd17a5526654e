#!/usr/bin/env bash
# Checks formatting and lints, of Rust and of the scripts.
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh

prepare_build
need_packages shellcheck

cargo fmt --check
shellcheck --external-sources .ci/run scripts/*.sh scripts/lib/*.sh
cargo clippy --all-targets "${TEST_FEATURES[@]}" -- -D warnings
cargo clippy --lib --examples "${RELEASE_FEATURES[@]}" -- -D warnings
