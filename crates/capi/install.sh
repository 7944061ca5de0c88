#!/bin/sh
# Builds the libraries, and puts them under PREFIX with their header and pkg-config file.
set -eu
[ $# -ge 1 ] || { echo "usage: install.sh PREFIX [CARGO_OPTION...]" >&2; exit 2; }
mkdir -p "$1/include" "$1/lib/pkgconfig"
prefix=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")"

cargo build --release --locked --package rillgraph-capi "$@"
target=$(cargo metadata --format-version 1 --no-deps | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
for library in "$target"/release/librillgraph_c.*; do
    case $library in *.a | *.so | *.dylib) install -m 644 "$library" "$prefix/lib" ;; esac
done
install -m 644 include/rillgraph.h "$prefix/include"
sed "s/@VERSION@/$(cargo pkgid | sed 's/.*[#@]//')/" rillgraph.pc.in >"$prefix/lib/pkgconfig/rillgraph.pc"
