#!/usr/bin/env bash
# Brings a private Python environment up to date, with kvtools linked to the libkv under LIBKV_PREFIX.
# Usage: prepare.sh FOLDER LIBKV_PREFIX REQUIREMENTS [CONDA_PACKAGE...]
# Given conda packages and micromamba, it starts from those. Otherwise it is a venv, and pip brings everything.
set -euo pipefail

folder=$1 prefix=$2 requirements=$3 conda_packages=("${@:4}")
recipes=$(cd "$(dirname "$0")" && pwd)
package=${recipes%/*}
log=$(mktemp)
trap 'status=$?; ((status == 0)) || cat "$log" >&2; rm -f "$log"' EXIT
export PYTHONNOUSERSITE=1

# Usage: unless_done STEP INPUTS. Runs the function STEP, unless it has succeeded before on the same inputs.
unless_done() {
    local stamp=$folder/$1.done sum
    sum=$(sha256sum <<<"$folder $2")
    [[ $(cat "$stamp" 2>/dev/null) != "$sum" ]] || return 0
    rm -f "$stamp"
    "$1" 3>&2 &>"$log"
    echo "$sum" >"$stamp"
}

create() {
    echo "setup: making a Python environment in $folder" >&3
    rm -rf "$folder"
    if ((${#conda_packages[@]})) && command -v micromamba; then
        micromamba create --yes --prefix "$folder" --override-channels --channel conda-forge pip "${conda_packages[@]}"
    else
        python3 -m venv "$folder"
    fi
}

# Few of the modules are ever imported, and Python compiles those when they are.
install_requirements() {
    echo "setup: installing ${requirements##*/}" >&3
    "$folder/bin/python" -m pip install --no-compile --requirement "$requirements"
}

install_kvtools() {
    echo "setup: installing kvtools" >&3
    KVTOOLS_LIBKV=$prefix "$folder/bin/python" -m pip install "$package"
}

sources() {
    find "$package" "$prefix/include/kv" -regextype egrep -regex '.*\.(py|pyi|c|h|toml)' -exec sha256sum {} + | sort
}

unless_done create "${conda_packages[*]}"
unless_done install_requirements "$(cat "$requirements" "$recipes"/*.txt)"
unless_done install_kvtools "$prefix $(sources)"
