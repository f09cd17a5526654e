#!/usr/bin/env bash
# Runs the benchmark against a release build, in a new sandbox with stock durability.
#
#   bench.sh [WORD...]   only the cases whose name contains one of the words
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh
source scripts/lib/sandbox.sh

prepare_build
choose_sandbox bench
build_extension release
cargo bench --bench bench --no-run "${RELEASE_FEATURES[@]}"

remove_sandbox
trap 'stop_servers_under "$SANDBOX"' EXIT
# No checkpoint and no read from disk falls on one side of a pair.
start_sandbox 'shared_buffers = 2GB' 'max_wal_size = 16GB' 'checkpoint_timeout = 1h'
enter_sandbox
RUST_BACKTRACE=0 cargo bench --quiet --bench bench "${RELEASE_FEATURES[@]}" -- "$@"
remove_sandbox
