#!/usr/bin/env bash
# Starts work on a version, once the present one is released: next-version.sh 0.2.0
#
# Freezes the released SQL, which the tests then update from, and adds an empty update script.
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh

released=$(extension_version) next=${1:-}
[[ $next =~ ^[0-9]+\.[0-9]+\.[0-9]+$ && $next != "$released" ]] || die "give the version that follows $released"

mkdir -p sql/released sql/upgrade
extension_script >"sql/released/ramal--$released.sql"
echo "-- Takes a database from $released to $next. Its branches and mappings must stay whole." \
    >"sql/upgrade/ramal--$released--$next.sql"
sed -i "s/^default_version = .*/default_version = '$next'/" ramal.control
sed -i "0,/^version = .*/s//version = \"$next\"/" Cargo.toml
say "From now on, make each change to sql/ in sql/upgrade/ramal--$released--$next.sql too."
