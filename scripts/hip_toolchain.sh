#!/bin/bash
# Makes a HIP toolchain in DIR for a Debian machine with no AMD GPU. Use it as ROCM_HOME=DIR.
# It compiles, links and loads real AMD code, but its runtime only ever reports that there is no device.
# Usage: hip_toolchain.sh DIR
set -euo pipefail

root=$(realpath -m "${1:?usage: hip_toolchain.sh DIR}")
llvm=22
for tool in clang++ ld.lld clang-offload-bundler; do
  command -v "$tool-$llvm" >/dev/null && continue
  echo "There is no $tool-$llvm. Run: apt-get install clang-$llvm clang-tools-$llvm lld-$llvm llvm-$llvm" \
    "libclang-rt-$llvm-dev" >&2
  exit 1
done

debs=$(mktemp -d)
trap 'rm -rf "$debs"' EXIT
# Debian 12's own HIP is too old. These names end in a version, which changes as that release moves.
SUITE=forky "$(dirname "$0")/unpack_debs.sh" "$debs" libamdhip64-dev \
  '?name(^libamdhip64-[0-9]+$)?version(.)' '?name(^rocm-device-libs-[0-9]+$)?version(.)'

mkdir -p "$root"/{amdgcn,bin,include,lib,share}
cp -r "$debs/usr/include/hip" "$root/include"
cp -r "$debs/usr/share/hip" "$root/share"
cp -r "$(find "$debs" -type d -name bitcode | sort -V | tail -n 1)" "$root/amdgcn"

# clang knows gfx1250, but these libraries may be too old to hold the one constant that names it.
isa_library=$root/amdgcn/bitcode/oclc_isa_version_1250.bc
[ -e "$isa_library" ] || echo '@__oclc_ISA_version = linkonce_odr hidden addrspace(4) constant i32 12500' |
  "clang-$llvm" -x ir - --target=amdgcn-amd-amdhsa -nogpulib -Wno-override-module -emit-llvm -c -o "$isa_library"

# HIP 6's headers read a macro that clang no longer defines.
cat >>"$root/include/hip/hip_version.h" <<'EOF'
#if defined(__HIP__) && !defined(__AMDGCN_WAVEFRONT_SIZE)
#if defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
#define __AMDGCN_WAVEFRONT_SIZE 64
#else
#define __AMDGCN_WAVEFRONT_SIZE 32
#endif
#endif
EOF

# The real runtime needs a newer glibc. This one has its name and its exports, so a call that the real one
# lacks still fails to link, and a program linked here runs against the real one elsewhere.
real_runtime=$(echo "$debs"/usr/lib/*/libamdhip64.so)
soname=$(objdump -p "$real_runtime" | awk '$1 == "SONAME" { print $2 }')
nm --dynamic --defined-only --without-symbol-versions "$real_runtime" | awk '
  BEGIN { print "enum { hipErrorNoDevice = 100 };" }
  $2 != "T" || $3 !~ /^(__)?hip/ || seen[$3]++ { next }
  $3 ~ /^hipGetError/ { print "const char* " $3 "() { return \"this HIP runtime has no devices\"; }"; next }
  { print "long " $3 "() { return hipErrorNoDevice; }" }' |
  cc -x c - -shared -fPIC "-Wl,-soname,$soname" -o "$root/lib/$soname"
ln -sf "$soname" "$root/lib/libamdhip64.so"

cat >"$root/bin/hipcc" <<EOF
#!/bin/bash
# Does what hipcc does for this project: hands clang the toolchain's paths.
mode=(--hip-link "-L$root/lib" "-Wl,-rpath,$root/lib")
for argument in "\$@"; do
  case \$argument in -c | -E | -S | -fsyntax-only) mode=(-x hip) ;; esac
done
exec clang++-$llvm "--rocm-path=$root" -O3 "\${mode[@]}" "\$@"
EOF
chmod +x "$root/bin/hipcc"
echo "HIP $(sed -n 's/^HIP_VERSION_M[A-Z]*=//p' "$root/share/hip/version" | paste -sd.) with clang $llvm is in $root"
