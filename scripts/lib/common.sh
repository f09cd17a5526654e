# shellcheck shell=bash
# What every script needs: strict mode, messages, system packages and the state directory.
set -euo pipefail
shopt -s nullglob inherit_errexit
umask 022

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
cd "$ROOT"

# Servers live outside the checkout, which the user that runs Postgres may be unable to read.
STATE=$(realpath --canonicalize-missing --no-symlinks "${RAMAL_STATE_DIR:-/var/tmp/ramal-$EUID}")
export CACHE=$STATE/cache

say() { printf '%s\n' "$*" >&2; }

die() {
    say "error: $*"
    exit 1
}

short_hash() { printf %s "$1" | sha256sum | cut -c1-8; }

new_password() { od -An -N16 -tx1 /dev/urandom | tr -d ' \n'; }

# Below the ephemeral range, so that no client takes the port while its server restarts. Ports are given out in turn,
# as one that a starting or stopped server has been promised looks free.
free_port() {
    local port last=$STATE/last-port
    make_state_directory
    {
        flock 9
        read -r port <&9 || port=$((20000 + SRANDOM % 12000))
        while port=$((20000 + (port - 19999) % 12000)); do
            grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6 || break
        done
        echo "$port" | tee "$last"
    } 9<>"$last"
}

make_state_directory() {
    mkdir -p "$STATE"
    [[ -O $STATE && ! -L $STATE ]] || die "$STATE belongs to another user; set RAMAL_STATE_DIR"
    mkdir -p "$CACHE"
}

# cached NAME COMMAND...: has COMMAND fill $CACHE/NAME, its last argument, once for all checkouts.
cached() {
    local directory=$CACHE/$1
    shift
    make_state_directory
    (
        flock 9
        [[ -e $directory.complete ]] && exit
        rm -rf "$directory"
        "$@" "$directory" >&2
        touch "$directory.complete"
    ) 9>"$directory.lock"
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs those of the Debian packages that are missing, and asks for no upgrade of the others.
need_packages() {
    local package missing=()
    command -v dpkg-query >/dev/null || return 0
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
    as_root "${apt[@]}" update >&2
    as_root "${apt[@]}" install --no-install-recommends "${missing[@]}" >/dev/null
}
