#!/usr/bin/env bash
# Builds with fault points, installs into the test sandbox, makes a new cluster there and runs tests.
# The servers stay up afterwards, with the databases of failed tests; `make down` stops them.
#
#   test.sh [CARGO_TEST_ARGUMENT...]              test.sh --test branch merge::
#   test.sh --then-stop [CARGO_TEST_ARGUMENT...]  leaves nothing running
#   test.sh --reload                              builds and restarts only, and keeps the data
#   test.sh --run COMMAND...                      runs a client in the sandbox as it is: test.sh --run psql
#   test.sh --log                                 prints the server's log
#   test.sh --programs                            prints where the sandbox's Postgres programs are
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh
source scripts/lib/sandbox.sh

prepare_build
choose_sandbox test

start() {
    build_extension test
    start_sandbox 'fsync = off' 'max_connections = 200' 'max_prepared_transactions = 20'
}

case ${1:-} in
--run)
    enter_sandbox
    cd "$OLDPWD"
    exec "${@:2}"
    ;;
--log) exec cat "$SANDBOX/postgres/log" ;;
--programs) exec echo "$PG_BIN" ;;
--reload)
    start
    exit
    ;;
--then-stop)
    shift
    trap 'stop_servers_under "$SANDBOX"' EXIT
    ;;
esac

need_packages pgbouncer python3-sqlalchemy python3-psycopg2
stop_servers_under "$SANDBOX/private"
scripts/postgres.sh stop "$SANDBOX/postgres"
rm -rf "$SANDBOX/postgres" "$SANDBOX/private"
scripts/arcadedb.sh running "$SANDBOX/arcadedb" || rm -rf "$SANDBOX/arcadedb"
start
enter_sandbox
# Tests mostly wait, for a lock or a server.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-4}
# A failed test names its line and its statement; a backtrace would bury them.
unset RUST_BACKTRACE
cargo test --no-fail-fast "${TEST_FEATURES[@]}" "$@"
