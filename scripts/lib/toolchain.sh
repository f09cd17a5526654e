# shellcheck shell=bash
# Chooses the Postgres to build for, and builds the extension's files.

OLDEST_POSTGRES=15
NEWEST_POSTGRES=18

has_server() { [[ -x $("$1" --bindir 2>/dev/null)/postgres ]]; }

# The one on PATH, or else the newest of Debian's, whose pg_config may belong to the client library alone.
system_pg_config() {
    local candidate found=
    for candidate in /usr/lib/postgresql/*/bin/pg_config pg_config; do
        if has_server "$candidate"; then found=$candidate; fi
    done
    [[ $found ]] && echo "$found"
}

# Sets PG_CONFIG, PG_MAJOR and PG_KEY, which tells one installation from another.
choose_postgres() {
    if [[ -z ${PG_CONFIG:-} ]]; then
        system_pg_config >/dev/null || need_packages postgresql
        PG_CONFIG=$(system_pg_config) || die "found no Postgres server; pass PG_CONFIG=/path/to/pg_config"
    fi
    has_server "$PG_CONFIG" || die "PG_CONFIG=$PG_CONFIG is not the pg_config of a Postgres server"
    PG_CONFIG=$("$PG_CONFIG" --bindir)/pg_config
    PG_MAJOR=$("$PG_CONFIG" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/')
    ((PG_MAJOR >= OLDEST_POSTGRES && PG_MAJOR <= NEWEST_POSTGRES)) ||
        die "$PG_CONFIG is Postgres $PG_MAJOR; pass the PG_CONFIG= of $OLDEST_POSTGRES to $NEWEST_POSTGRES"
    PG_KEY=$PG_MAJOR-$(short_hash "$PG_CONFIG")
    export PG_CONFIG
}

# Installs the compilers and headers, and points cargo at the chosen Postgres.
prepare_build() {
    choose_postgres
    command -v cargo >/dev/null || die "cargo is not on PATH; install Rust with rustup"
    need_packages build-essential libclang-dev libssl-dev pkg-config
    [[ -e $("$PG_CONFIG" --includedir-server)/postgres.h ]] || need_packages "postgresql-server-dev-$PG_MAJOR"
    export PGRX_PG_CONFIG_PATH=$PG_CONFIG
    # Two installations in one directory would regenerate each other's bindings.
    if [[ $PG_CONFIG == /usr/lib/postgresql/* ]]; then
        export CARGO_TARGET_DIR=$ROOT/target
    else
        export CARGO_TARGET_DIR=$ROOT/target/pg$PG_KEY
    fi
    RELEASE_FEATURES=(--no-default-features --features "pg$PG_MAJOR")
    TEST_FEATURES=(--no-default-features --features "pg$PG_MAJOR,faults")
}

extension_version() { sed -nE "s/^default_version = '(.*)'/\1/p" ramal.control; }

# build_extension release|test: sets LIBRARY. A test build has fault points.
# --examples resolves features as `cargo test` and `cargo bench` do, so that they share dependencies.
build_extension() {
    case $1 in
    release)
        cargo build --release --lib --examples "${RELEASE_FEATURES[@]}"
        LIBRARY=$CARGO_TARGET_DIR/release/libramal.so
        ;;
    test)
        cargo build --lib --examples "${TEST_FEATURES[@]}"
        LIBRARY=$CARGO_TARGET_DIR/debug/libramal.so
        ;;
    esac
}

# Prints the script of CREATE EXTENSION.
extension_script() {
    local LC_ALL=C
    cat sql/[0-9]*.sql
}

# copy_extension LIBRARY_DIRECTORY EXTENSION_DIRECTORY: puts there what build_extension made.
# `install` replaces a file without writing into it, which would crash a server that has it loaded.
copy_extension() {
    install -D -m 755 "$LIBRARY" "$1/ramal.so"
    install -D -m 644 -t "$2" ramal.control sql/upgrade/*.sql
    install -m 644 <(extension_script) "$2/ramal--$(extension_version).sql"
}

# install_extension PREFIX: the same, to Postgres's own directories under PREFIX.
install_extension() {
    copy_extension "$1$("$PG_CONFIG" --pkglibdir)" "$1$("$PG_CONFIG" --sharedir)/extension"
}
