#!/usr/bin/env bash
# Starts the sandbox and runs the tour in a new database, ramal_demo.
source "$(dirname "$0")/lib/common.sh"

scripts/sandbox.sh up
environment=$(scripts/sandbox.sh env)
eval "$environment"

# The last tour's graph would belong to a database that is gone.
PGOPTIONS='-c client_min_messages=warning' dropdb --if-exists --force ramal_demo
curl --silent --noproxy '*' --output /dev/null --config - --data '{"command": "drop database ramal_demo"}' \
    "$ARCADEDB_URL/api/v1/server" <<<"user = $ARCADEDB_USER:$ARCADEDB_PASSWORD"
createdb ramal_demo
psql --no-psqlrc --dbname ramal_demo --file scripts/demo/tour.sql

cat <<END
The sandbox is still running.

  eval "\$(make -s env)" && psql ramal_demo    carry on by hand
  $ARCADEDB_URL                      ArcadeDB's Studio; make -s env prints its password
  make down                                   stop
END
