#!/usr/bin/env bash
# Builds a release for the chosen Postgres, as a .deb and a tarball under dist/.
source "$(dirname "$0")/lib/common.sh"
source scripts/lib/toolchain.sh

prepare_build
build_extension release

version=$(extension_version)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p dist

copy_manual() {
    install -D -m 644 -t "$1" README.md CHANGELOG.md LICENSE
    install -D -m 644 -t "$1/docs" docs/*
}

make_tarball() {
    local name
    name=ramal-$version-pg$PG_MAJOR-linux-$(uname -m)
    copy_extension "$stage/$name/lib" "$stage/$name/extension"
    copy_manual "$stage/$name"
    tar --create --gzip --owner 0 --group 0 --sort name --file "dist/$name.tar.gz" --directory "$stage" "$name"
    echo "dist/$name.tar.gz"
}

make_deb() {
    local name=postgresql-$PG_MAJOR-ramal tree=$stage/deb architecture depends
    architecture=$(dpkg --print-architecture)
    install_extension "$tree"
    copy_manual "$tree/usr/share/doc/$name"
    cp LICENSE "$tree/usr/share/doc/$name/copyright"
    mkdir "$tree/DEBIAN"
    # dpkg-shlibdeps insists on a source package around it, and warns of each symbol of Postgres.
    install -D /dev/null "$stage/debian/control"
    depends=$(cd "$stage" && dpkg-shlibdeps --warnings=0 -O "$tree$("$PG_CONFIG" --pkglibdir)/ramal.so")
    depends=${depends#shlibs:Depends=}
    [[ $PG_CONFIG != /usr/lib/postgresql/* ]] || depends+=", postgresql-$PG_MAJOR"
    cat >"$tree/DEBIAN/control" <<-END
		Package: $name
		Version: $version
		Architecture: $architecture
		Section: database
		Priority: optional
		Maintainer: The ramal authors
		Depends: $depends
		Installed-Size: $(du -sk "$tree" | cut -f1)
		Description: $(sed -nE 's/^description = "(.*)"/\1/p' Cargo.toml)
	END
    dpkg-deb --root-owner-group --build "$tree" "dist/${name}_${version}_$architecture.deb" >/dev/null
    echo "dist/${name}_${version}_$architecture.deb"
}

make_tarball
make_deb
