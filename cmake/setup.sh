# Shared by the run scripts. Source it from the top of the repository.

# need PACKAGE...: installs the Debian packages that are missing, or names them if it cannot.
# YOKE_NO_INSTALL=1 skips this, for a machine whose dependencies came another way.
need() {
  [[ -z ${YOKE_NO_INSTALL:-} ]] || return 0
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian. Make sure that you have the likes of: $*" >&2
    return 0
  fi
  local package missing=() root=()
  for package; do
    [[ $(dpkg-query -W -f='${Status}' "$package" 2>/dev/null) == *' installed' ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || root=(sudo -n)
  echo "Installing ${missing[*]}" >&2
  # apt fails while another is running, so scripts that run side by side take turns.
  { flock 9 && "${root[@]}" apt-get update -qq &&
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"; } >&2 9<"${BASH_SOURCE[0]}" && return
  echo "Could not install them. Please run: sudo apt-get install ${missing[*]}" >&2
  exit 1
}

need_build_tools() {
  local tools=()
  command -v c++ >/dev/null || tools+=(g++)
  command -v cmake >/dev/null || tools+=(cmake)
  command -v ninja >/dev/null || tools+=(ninja-build)
  need "${tools[@]}" "$@"
}

need_test_tools() {
  need_build_tools binutils doctest-dev libbenchmark-dev libzstd-dev zlib1g-dev libopenmpi-dev openmpi-bin dataset-fashion-mnist git python3
}

has_nvcc() { command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]]; }
has_gpu() { has_nvcc && [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }

# build PRESET [CMAKE_ARG...] [-- TARGET...]: all output goes to standard error.
build() {
  local preset=$1 options=()
  shift
  while (($#)) && [[ $1 != -- ]]; do
    options+=("$1")
    shift
  done
  shift || true
  cmake --preset "$preset" --log-level=WARNING "${options[@]}" >&2
  cmake --build "build/$preset" -j "$(nproc)" ${1:+--target "$@"} >&2
}

# Unpacks NVIDIA's RMM wheel into $rmm. In later versions the pool cannot run on the virtual rig.
need_rmm() {
  rmm=$PWD/build/rmm
  need python3-pip
  [[ -d $rmm/librmm ]] || python3 -m pip install -q --no-deps --target "$rmm" librmm-cu13==25.12.0 'rapids-logger==0.2.*'
}
