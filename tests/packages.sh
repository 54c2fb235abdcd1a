#!/bin/bash
# Installs the Debian package, the wheel and the git URL outside the checkout, runs a model on two
# ranks from each, embeds text with the last two, and removes them again.
# Needs root or sudo.
#
# Usage: tests/packages.sh BUILD
# The package is packed from BUILD. pip builds anew; with ccache as CMAKE_C_COMPILER_LAUNCHER, here
# and for BUILD, nothing is compiled again.
set -euo pipefail

build=$(realpath "$1")
checkout=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
sudo=()
((EUID == 0)) || sudo=(sudo)
work=$(mktemp -d -t meshc-packages-XXXXXX)
package_is_ours=

clean_up() {
    [[ ! $package_is_ours ]] || "${sudo[@]}" dpkg --purge meshc >/dev/null
    rm -rf "$work"
}
trap clean_up EXIT

step() { printf '[%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

fail() {
    echo "packages.sh: $*" >&2
    exit 1
}

# expect TEXT COMMAND...: the command must succeed, and print the text.
expect() {
    local said
    said=$(timeout -k 5 120 "${@:2}") || fail "${*:2} failed: $said"
    [[ $said == *"$1"* ]] || fail "${*:2} printed \"$said\", and not \"$1\""
}

# Committed or not, the files as they are now.
mkdir "$work/source"
git -C "$checkout" ls-files -z --cached --others --exclude-standard |
    tar -C "$checkout" --null --ignore-failed-read -T - -c | tar -C "$work/source" -x
cd "$work"
git init -q source
git -C source add -A
git -C source -c user.name=test -c user.email=test@example.org -c commit.gpgsign=false commit -qm Test

cat >sums.meshir <<'END'
mesh @both [x=2] devices [0, 1]
func @main(%x: f32[4] = f32[4] [1, 2, 3, 4]) {
  %y = cluster @both {
    %squares = Mul(%x, %x) : f32[4] <x>
    %sum = ReduceSum(%squares)
    yield %sum
  }
  return %y
}
END
try_program() { expect 'y: f32[1] = [30]' "$1" run sums.meshir -n 2; }

try_fortran() {
    expect 'step 40: peak 0.4395' mpirun --allow-run-as-root --oversubscribe -np 2 "$1" \
        source/examples/fortran_solver/rate.meshir
}

try_package() {
    step "The Debian package"
    [[ $(dpkg-query -W -f '${db:Status-Status}' meshc 2>/dev/null) != installed ]] ||
        fail "a package meshc is installed; remove it first"
    cpack --config "$build/CPackConfig.cmake" -B deb >/dev/null
    local depends library owner
    depends=$(dpkg-deb -f deb/meshc_*.deb Depends)
    package_is_ours=1
    "${sudo[@]}" apt-get -qq -o DPkg::Lock::Timeout=300 install -y "$work"/deb/meshc_*.deb >/dev/null
    # This machine has the libraries anyway, so running cannot show that one is not asked for.
    for library in $(objdump -p /usr/bin/meshc | awk '$1 == "NEEDED" { print $2 }'); do
        library=$(realpath "$(ldd /usr/bin/meshc | grep -m1 -oP "\S*/\Q$library\E(?= )")")
        owner=$(dpkg-query -S "${library#/usr}" 2>/dev/null || dpkg-query -S "$library")
        [[ " $depends," == *" ${owner%%:*}"[\ ,]* ]] || fail "the package does not need $owner"
    done
    [[ $depends == *openmpi-bin* ]] || fail "the package does not need mpirun"
    try_program /usr/bin/meshc
    cmake -S source/examples/solver -B solver -G Ninja --log-level=WARNING >/dev/null
    cmake --build solver >/dev/null
    expect 'step 0: peak 1.000000' mpirun --allow-run-as-root --oversubscribe -np 3 solver/solver \
        source/examples/solver/source.meshir
    cmake -S source/examples/fortran_solver -B fortran -G Ninja --log-level=WARNING >/dev/null
    cmake --build fortran >/dev/null
    try_fortran fortran/solver
}

# try_pip ENVIRONMENT REQUIREMENT
try_pip() {
    "$1/bin/pip" install -q --no-compile "meshc[text] @ $2"
    printf 'one\ntwo\n' >texts.txt
    expect '2 vectors of 384' "$1/bin/meshc" embed Xenova/all-MiniLM-L6-v2 texts.txt -o vectors.npy
    try_program "$1/bin/meshc"
    expect '[30.] True' "$1/bin/python" -c '
import meshc, pathlib
(y,) = meshc.InferenceSession("sums.meshir", ranks=2).run(None, {"x": [4, 3, 2, 1]})
print(y, pathlib.Path(meshc.__file__).with_name("py.typed").exists())'
}

try_package

python3 -m venv from-wheel from-git
export PIP_DISABLE_PIP_VERSION_CHECK=1
# ccache sees the same paths if each build lies right inside its sources, and those in its base.
mkdir pip-temporary
export TMPDIR=$work/pip-temporary CCACHE_BASEDIR=$work SKBUILD_BUILD_DIR=build-pip

step "The wheel"
from-wheel/bin/pip wheel -q --no-deps -w wheels ./source
try_pip from-wheel "file://$(echo "$work"/wheels/meshc-*.whl)"
module=$(from-wheel/bin/python -c 'import meshc; print(*meshc.__path__)')
mpifort "$module/meshc.f90" source/examples/fortran_solver/solver.f90 "$module/libmeshc.so.0" \
    -Wl,-rpath,"$module" -o fortran-on-wheel
try_fortran ./fortran-on-wheel
step "The git URL"
PIP_NO_CACHE_DIR=1 try_pip from-git "git+file://localhost$work/source"
step "All three run"
