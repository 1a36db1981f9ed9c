#!/bin/sh
# Compiles NAME.cu into a fat binary, and writes that as the C file NAME_image.c, beside ptxas's report in NAME.ptxas.
# Usage: compile.sh NVCC SOURCE_ROOT OUTPUT_FOLDER NAME [NVCC_FLAG...]
set -eu
nvcc=$1 root=$2 out=$3/$4 name=$4
shift 4

# Code for X.0 runs on every X.Y, so one target for each major version from 8 covers all that this nvcc knows.
# From 9 on they are made from one PTX, which saves time, and which also serves the GPUs after them.
targets=${KV_CUDA_TARGETS:-$("$nvcc" --list-gpu-code | sed -nE 's/^sm_([89]0|[1-9][0-9]0)$/\1/p')}
older='' newer=''
for target in $(echo "$targets" | tr , ' '); do
    if [ "$target" -lt 90 ]; then older=$older,sm_$target; else newer=$newer,sm_$target; fi
done
[ -z "$older" ] || set -- "$@" --generate-code "arch=compute_80,code=[${older#,}]"

"$nvcc" -fatbin -std=c++17 --threads 0 --Werror all-warnings -Xptxas --verbose -Xfatbin --compress-all "$@" \
    --generate-code "arch=compute_90,code=[compute_90$newer]" \
    -I"$root/kernels" -I"$root/lib/include" "$root/kernels/cuda/$name.cu" -o "$out.fatbin" >"$out.ptxas" 2>&1 || {
    cat "$out.ptxas" >&2
    exit 1
}

{
    echo "_Alignas(16) const unsigned char kv_cuda_${name}_image[] = {"
    od -An -v -tu1 "$out.fatbin" | sed 's/[0-9][0-9]*/&,/g'
    echo '};'
} >"${out}_image.c.new"
mv "${out}_image.c.new" "${out}_image.c"
