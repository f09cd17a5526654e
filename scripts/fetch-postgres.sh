#!/usr/bin/env bash
# Gets another Postgres for the tests, once, outside the checkout, and prints where it is.
#
#   fetch-postgres.sh 18       that major version from conda-forge, with pgvector: prints its pg_config
#   fetch-postgres.sh source   Debian's source of the chosen Postgres: prints its directory
#   fetch-postgres.sh assert   that source built with assertions: prints its pg_config
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh

install_from_conda() {
    command -v micromamba >/dev/null || die "Postgres $1 comes from conda-forge: install micromamba"
    # Copies, as files linked to root's package cache may be closed to the user that runs Postgres.
    micromamba create --yes --quiet --always-copy --prefix "$2" --override-channels --channel conda-forge \
        "postgresql=$1" pgvector
    # Its pg_config.h can name a header that glibc no longer has.
    echo '#include <locale.h>' >"$("$2/bin/pg_config" --includedir-server)/xlocale.h"
}

# With apt lists of its own, so that the system's need no deb-src lines.
download_source() {
    local list
    need_packages dpkg-dev bzip2
    mkdir -p "$1"/{sources,lists/partial}
    cd "$1"
    for list in /etc/apt/sources.lis[t] /etc/apt/sources.list.d/*.{list,sources}; do
        sed -E 's/^Types:.*/Types: deb-src/; /^deb-src /d; s/^deb /deb-src /' "$list" >"sources/${list##*/}"
    done
    local apt=(apt-get -qq -o Dir::Etc::SourceList=/dev/null -o "Dir::Etc::SourceParts=$1/sources"
        -o "Dir::State::Lists=$1/lists" -o "Dir::Cache=$1" -o "APT::Sandbox::User=$(id -un)")
    # Third-party repositories often have no sources.
    "${apt[@]}" update || true
    "${apt[@]}" source --download-only "postgresql-$PG_MAJOR"
    mkdir postgres
    tar --extract --no-same-owner --strip-components 1 --directory postgres --file ./*.orig.tar.bz2
}

build_with_assertions() {
    need_packages build-essential bison flex zlib1g-dev
    say "Building Postgres $PG_MAJOR with assertions"
    mkdir -p "$2/build"
    cd "$2/build"
    # An outer make's flags would keep Postgres from generating its headers.
    unset MAKEFLAGS MAKELEVEL
    "$1/configure" --quiet --prefix "$2" --enable-cassert --enable-debug --without-readline --without-icu CFLAGS=-O1
    make --silent --jobs "$(nproc)" install-world-bin >/dev/null
    cd ..
    rm -rf build
}

case ${1:-} in
[0-9][0-9])
    cached "postgres-$1" install_from_conda "$1"
    echo "$CACHE/postgres-$1/bin/pg_config"
    ;;
source)
    choose_postgres
    cached "postgres-$PG_MAJOR-source" download_source
    echo "$CACHE/postgres-$PG_MAJOR-source/postgres"
    ;;
assert)
    choose_postgres
    tree=$(scripts/fetch-postgres.sh source)
    cached "postgres-$PG_MAJOR-assert" build_with_assertions "$tree"
    echo "$CACHE/postgres-$PG_MAJOR-assert/bin/pg_config"
    ;;
*) die "usage: fetch-postgres.sh MAJOR|source|assert" ;;
esac
