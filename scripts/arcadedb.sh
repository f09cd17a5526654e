#!/usr/bin/env bash
# One ArcadeDB server on loopback, kept in DIR. It keeps its port and password across restarts.
#
#   arcadedb.sh start DIR [JAVA_OPTION...]
#   arcadedb.sh stop|running DIR
source "$(dirname "$0")/lib/common.sh"

VERSION=26.10.2

action=$1 directory=$2
shift 2

# ArcadeDB's own Python package holds the server's jars and a Java runtime.
download() {
    python3 -m pip --version &>/dev/null || need_packages python3-pip
    say "Downloading ArcadeDB $VERSION"
    python3 -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
        --dest "$1" "arcadedb-embedded==$VERSION"
    python3 -m zipfile --extract "$1"/*.whl "$1"
    rm "$1"/*.whl
    chmod +x "$1"/arcadedb_embedded/jre/bin/*
}

running() {
    [[ -e $directory/pid && $(readlink "/proc/$(<"$directory/pid")/cwd") == "$(realpath "$directory")" ]]
}

start() {
    running && return
    command -v curl >/dev/null || need_packages curl
    cached "arcadedb-$VERSION" download
    local home=$CACHE/arcadedb-$VERSION/arcadedb_embedded
    install -d -m 700 "$directory"
    cd "$directory"
    [[ -e password ]] || new_password >password
    [[ -e port ]] || free_port >port
    # In a file, to keep the password off the command line.
    printf '%s\n' "-Darcadedb.server.rootPassword=$(<password)" \
        -Darcadedb.server.rootPath=. \
        -Darcadedb.server.httpIncomingHost=127.0.0.1 \
        "-Darcadedb.server.httpIncomingPort=$(<port)" "$@" >options
    setsid "$home/jre/bin/java" --add-modules jdk.incubator.vector @options \
        -cp "$home/jars/*" com.arcadedb.server.ArcadeDBServer </dev/null &>>output &
    echo $! >pid
    for _ in {1..1200}; do
        curl --silent --fail --noproxy '*' --max-time 5 "http://127.0.0.1:$(<port)/api/v1/ready" && return
        kill -0 $! 2>/dev/null || break
        sleep 0.1
    done
    tail -n 20 output >&2
    die "ArcadeDB did not start; its log is $directory/output"
}

stop() {
    local signal
    for signal in TERM KILL; do
        running || return 0
        kill -s CONT "$(<"$directory/pid")"
        kill -s "$signal" "$(<"$directory/pid")"
        for _ in {1..600}; do
            running || return 0
            sleep 0.05
        done
    done
    die "ArcadeDB in $directory does not stop"
}

case $action in
start) start "$@" ;;
stop | running) "$action" ;;
*) die "unknown action $action" ;;
esac
