#!/usr/bin/env bash
# The long tests, on a build of Postgres with assertions: every seeded test at its full length,
# Postgres's own suites in a branch, and the fault campaign.
#
#   soak.sh [TEST_BINARY [FILTER]]   soak.sh replay isolation
source "$(dirname "$0")/lib/common.sh"

RAMAL_POSTGRES_SOURCE=$(scripts/fetch-postgres.sh source)
PG_CONFIG=$(scripts/fetch-postgres.sh assert)
export RAMAL_POSTGRES_SOURCE PG_CONFIG RAMAL_SOAK=1

exec scripts/test.sh --then-stop ${1:+--test "$1"} -- --include-ignored --nocapture "${@:2}"
