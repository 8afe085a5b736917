# Toolchains from conda-forge, in $tools. Source it from the top of the repository.
command -v micromamba >/dev/null || { echo "Please install micromamba." >&2 && exit 1; }
tools=$PWD/build/toolchains

create() { [[ -d $tools/$1/conda-meta ]] || micromamba create -q -y -p "$tools/$1" -c conda-forge "${@:2}"; }
create cuda12 cuda-version=12.9 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-cccl
