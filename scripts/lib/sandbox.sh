# shellcheck shell=bash
# A sandbox is a private copy of Postgres with ramal installed, a cluster of it, and an ArcadeDB.
# Each checkout has its own, by name and by Postgres installation.

SANDBOXES=$STATE/$(short_hash "$ROOT")

choose_sandbox() {
    make_state_directory
    SANDBOX=$SANDBOXES/$1-$PG_KEY
    PG_BIN=$SANDBOX/install$("$PG_CONFIG" --bindir)
    export PG_BIN
}

# Postgres finds its files relative to its programs, so a copy that keeps the layout runs anywhere.
copy_postgres() {
    local part
    mkdir -p "$SANDBOX/install"
    for part in bindir sharedir pkglibdir; do
        part=$("$PG_CONFIG" "--$part")
        mkdir -p "$SANDBOX/install$part"
        cp -a --update --no-preserve=ownership --remove-destination "$part/." "$SANDBOX/install$part"
        repoint_conda_path "$part"
    done
    # With the sandbox on PATH, builds must still find the real installation.
    rm -f "$PG_BIN/pg_config"
}

# conda writes its prefix into a padded slot of the program, which defeats that search.
# The padding leaves room to put the sandbox in front. Other builds have no such slot.
repoint_conda_path() {
    OLD=$1 FRONT=$SANDBOX/install perl -0777 -pi -e \
        'my $room = "\0" x length $ENV{FRONT}; s/\0\Q$ENV{OLD}\E\0$room/\0$ENV{FRONT}$ENV{OLD}\0/g' "$PG_BIN/postgres"
}

# start_sandbox [SETTING...]: installs what build_extension made and starts Postgres afresh.
# Data is kept, and so is an ArcadeDB that is running. The settings apply to a new cluster.
start_sandbox() {
    scripts/postgres.sh stop "$SANDBOX/postgres"
    copy_postgres
    install_extension "$SANDBOX/install"
    scripts/arcadedb.sh start "$SANDBOX/arcadedb"
    if [[ ! -e $SANDBOX/postgres/port ]]; then
        scripts/postgres.sh create "$SANDBOX/postgres" \
            "ramal.arcadedb_url = 'http://127.0.0.1:$(<"$SANDBOX/arcadedb/port")'" "$@" \
            <<<"ramal.arcadedb_password = '$(<"$SANDBOX/arcadedb/password")'"
    fi
    scripts/postgres.sh start "$SANDBOX/postgres"
}

# Also stops the private servers that an interrupted test left under the sandbox.
stop_servers_under() {
    local directory
    for directory in "$1"/postgres* "$1"/private/postgres*; do
        scripts/postgres.sh stop "$directory"
    done
    for directory in "$1"/arcadedb* "$1"/private/arcadedb*; do
        scripts/arcadedb.sh stop "$directory"
    done
}

remove_sandbox() {
    stop_servers_under "$SANDBOX"
    rm -rf "$SANDBOX"
}

print_environment() {
    scripts/postgres.sh running "$SANDBOX/postgres" || die "no sandbox of Postgres $PG_MAJOR is running; run make up"
    # These would win over the rest, and could lead a client to another server.
    echo 'unset PGSERVICE PGHOSTADDR PGSSLMODE PGOPTIONS'
    printf 'export %s=%q\n' \
        PATH "$PG_BIN:$PATH" \
        PGHOST 127.0.0.1 \
        PGPORT "$(<"$SANDBOX/postgres/port")" \
        PGUSER postgres \
        PGPASSWORD "$(<"$SANDBOX/postgres/password")" \
        PGDATABASE postgres \
        PGDATA "$SANDBOX/postgres/data" \
        ARCADEDB_URL "http://127.0.0.1:$(<"$SANDBOX/arcadedb/port")" \
        ARCADEDB_USER root \
        ARCADEDB_PASSWORD "$(<"$SANDBOX/arcadedb/password")" \
        ARCADEDB_PID "$(<"$SANDBOX/arcadedb/pid")"
}

enter_sandbox() {
    local environment
    environment=$(print_environment)
    eval "$environment"
    export RAMAL_SANDBOX=$SANDBOX
}
