#!/usr/bin/env bash
# The sandbox of `make up`, with a release build.
#
#   sandbox.sh up|env
#   sandbox.sh down    stops every server of this checkout, those of the tests too; data is kept
#   sandbox.sh clean   and removes their data
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh
source scripts/lib/sandbox.sh

case $1 in
up)
    prepare_build
    choose_sandbox up
    build_extension release
    start_sandbox 'shared_buffers = 256MB'
    say "The sandbox is up. To connect: eval \"\$(make -s env)\" && psql"
    ;;
env)
    choose_postgres
    choose_sandbox up
    print_environment
    ;;
down | clean)
    make_state_directory
    for sandbox in "$SANDBOXES"/*; do
        stop_servers_under "$sandbox"
    done
    [[ $1 == down ]] || rm -rf "$SANDBOXES"
    ;;
*) die "unknown action $1" ;;
esac
