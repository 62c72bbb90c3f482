#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout. It uses no network, and installs nothing.
#
#   ci/gpu.sh [cuda|torch|jax|production]... [options for `opharness run`]
#
# With no part named, all run in turn. Each gets LIMIT seconds (450) and reports to a directory under
# REPORT (build/gpu). PYTHON (python3) is the interpreter. DEVICE=cpu tests this script without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${DEVICE:-cuda} report=${REPORT:-build/gpu} limit=${LIMIT:-450}

parts=()
while [[ ${1-} =~ ^(cuda|torch|jax|production)$ ]]; do
  parts+=("$1")
  shift
done
((${#parts[@]})) || parts=(cuda torch jax production)
options=("$@")

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" ci/copy_package.py "$site"
export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
workers=${WORKERS:-$(nproc)}
export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1
# CuPy's CUB reductions are compiled for each dtype and block size, from far larger headers.
export CUPY_ACCELERATORS=${CUPY_ACCELERATORS-}

failed=()
# A failed step does not stop the others, so that one run shows all that is wrong.
run_step() {
  local name=$1 remaining=$((deadline - SECONDS)) status=124
  shift
  echo "== $name, at $SECONDS s"
  if ((remaining > 0)); then
    status=0
    timeout --foreground --signal INT --kill-after 20 "$remaining" "$python" -m "$@" || status=$?
  fi
  case $status in
    0) ;;
    124 | 137) failed+=("$name (timed out)") ;;
    *) failed+=("$name") ;;
  esac
}

# Compiling kernels can take longer than an item's usual timeout.
run_suite() {
  local name=$1
  shift
  run_step "$name" opharness run --disable-warnings -n "$((workers < 16 ? workers : 16))" \
    --timeout 300 --op-report "$report/$name" "$@" "${options[@]}"
}

run_cuda() {
  local place=cuda
  [[ $device == cpu ]] && place=tests.cupy_stand_in:StandIn
  run_suite cuda --place "$place" --op-level quick
  if ((${#options[@]} == 0)); then
    run_step cuda-interop pytest -p no:cacheprovider -q -rs tests/test_gpu.py
    run_suite cuda-c --place "$place" --op-type softmax,layer_norm,batch_norm \
      --op-dtype float32,bfloat16
  fi
}

run_torch() {
  run_suite torch --place "torch:device=$device" --op-level quick
}

run_jax() {
  JAX_PLATFORMS=$device run_suite jax --place jax --op-level quick
}

run_production() {
  local places=(liger:Liger triton_defaults:Triton attention:Sdpa:backend=flash) selection=()
  if [[ $device == cpu ]]; then # the interpreter is slow, and NumPy has no bfloat16
    local -x TRITON_INTERPRET=1
    selection=(--op-level quick --op-dtype float32)
  else
    places+=(attention:Sdpa:backend={efficient,cudnn})
  fi
  places=("${places[@]/#/--place=ci.production.}")
  run_suite production ci/production "${places[@]/%/:device=$device}" "${selection[@]}"
}

for part in "${parts[@]}"; do
  deadline=$((SECONDS + limit))
  "run_$part"
done

if ((${#failed[@]})); then
  printf 'ci/gpu.sh: FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "ci/gpu.sh: ${parts[*]} passed on $device in $SECONDS s"
