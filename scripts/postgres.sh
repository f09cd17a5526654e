#!/usr/bin/env bash
# One Postgres cluster on loopback, kept in DIR, run by the programs in $PG_BIN.
#
#   postgres.sh create DIR [SETTING...]   more settings are read from standard input, for secrets
#   postgres.sh start|stop|running DIR
#   postgres.sh as-owner DIR COMMAND...   runs a program as the user that owns the cluster
source "$(dirname "$0")/lib/common.sh"

action=$1 directory=$2
shift 2
data=$directory/data

# Postgres refuses to run as root.
as_owner() (
    cd /
    ((EUID == 0)) || exec "$@"
    exec setpriv --reuid postgres --regid postgres --init-groups "$@"
)

running() {
    local pid
    pid=$(head -n 1 "$data/postmaster.pid" 2>/dev/null) && [[ $(as_owner readlink "/proc/$pid/cwd") == "$(realpath "$data")" ]]
}

create() {
    local port
    port=$(free_port)
    rm -rf "$directory"
    install -d -m 700 "$directory"
    new_password >"$directory/password"
    if ((EUID == 0)); then
        id postgres &>/dev/null || need_packages postgresql-common
        chown -R postgres: "$directory"
    fi
    as_owner "$PG_BIN/initdb" --pgdata "$data" --username postgres --pwfile "$directory/password" \
        --auth scram-sha-256 --encoding UTF8 --locale C.UTF-8 --data-checksums --no-sync >/dev/null
    {
        cat <<-END
			listen_addresses = '127.0.0.1'
			port = $port
			unix_socket_directories = ''
			shared_preload_libraries = 'ramal'
			wal_level = logical
			max_worker_processes = 48
			max_replication_slots = 48
			log_line_prefix = '%m [%p] %d '
		END
        printf '%s\n' "$@"
        cat
    } >>"$data/postgresql.conf"
    echo "$port" >"$directory/port"
}

start() {
    running && return
    # With RUST_BACKTRACE, pgrx would put a backtrace in the DETAIL of errors.
    as_owner env -u RUST_BACKTRACE -u PGPASSWORD -u PGPORT -u PGHOST -u PGUSER -u PGDATABASE \
        "$PG_BIN/pg_ctl" start --silent --timeout 300 --pgdata "$data" --log "$directory/log" </dev/null && return
    tail -n 20 "$directory/log" >&2
    die "Postgres did not start; its log is $directory/log"
}

# By signal, as the programs that started the cluster may be of any version, or gone.
stop() {
    local signal
    for signal in INT QUIT; do
        running || return 0
        kill -s "$signal" "$(head -n 1 "$data/postmaster.pid")"
        for _ in {1..600}; do
            running || return 0
            sleep 0.05
        done
    done
    die "Postgres in $directory does not stop"
}

case $action in
create) create "$@" ;;
start | stop | running) "$action" ;;
as-owner) as_owner "$@" ;;
*) die "unknown action $action" ;;
esac
