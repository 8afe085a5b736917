name: CI
on: [push, pull_request]

jobs:
  ci:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 60
    steps:
      - name: Install git, CUDA 13 and NCCL
        run: |
          apt-get update
          apt-get install -y --no-install-recommends bzip2 ca-certificates curl git g++
          curl -fsSLO https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i cuda-keyring_1.1-1_all.deb
          apt-get update
          apt-get install -y --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-nvtx-13-0 libnccl-dev
          echo /usr/local/cuda-13.0/bin >>"$GITHUB_PATH"
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: git config --global --add safe.directory "$PWD" && .ci/run
