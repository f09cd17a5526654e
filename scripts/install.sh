#!/usr/bin/env bash
# Builds a release and installs it into the chosen Postgres, or under $DESTDIR. Restarts nothing.
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh

prepare_build
build_extension release

if [[ ${DESTDIR:-} ]]; then
    install_extension "$DESTDIR"
    exit
fi

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
install_extension "$stage"
while read -r file; do
    if [[ -w ${file%/*} ]]; then installer=(install); else installer=(as_root install); fi
    "${installer[@]}" -m "$(stat -c %a "$stage$file")" "$stage$file" "$file"
    say "Installed $file"
done < <(find "$stage" -type f -printf '/%P\n')

say "Next, add ramal to shared_preload_libraries and restart Postgres: see docs/getting-started.md"
