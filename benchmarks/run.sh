#!/usr/bin/env bash
# Takes the manual's GPU figures on one 80 GB GPU: benchmarks/run.sh [PART ...], by default all parts.
# Figures and logs go to $RESULTS, and plots to docs/images. A command that fails does not stop the others.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python}
results=${RESULTS:-benchmarks/results}
export PYTHONUNBUFFERED=1
status=0

logged() {
    "$@" 2>&1 | tee -a "$results/$part.log" || status=1
}

training() {
    local runs million=(--config launch/recipes/million-one-gpu.yaml --checkpoint.every 0)
    runs=$(mktemp -d)
    logged "$python" -m msa_dist train "${million[@]}" --output_dir "$runs/1m"
    logged "$python" -m benchmarks.sparse_against_dense_training "${million[@]}" --output_dir "$runs/128k" \
        --train.seq_len 131072 --train.steps 3 --memory.mlp_tiles 1
    logged "$python" -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2 \
        -m benchmarks.shared_gpu_rank train --config launch/recipes/llama-64k.yaml --model.backend triton \
        --checkpoint.every 0 --output_dir "$runs/64k"
    for run in 1m 128k 64k; do
        logged cp "$runs/$run/metrics.jsonl" "$results/training-$run.jsonl"
    done
    logged "$python" -m benchmarks.plan_memory "$runs/1m" "$runs/128k" "$runs/64k"
}

longest() {
    local runs gpu=H100 run=8b-512k
    runs=$(mktemp -d)
    if nvidia-smi --list-gpus | grep -q H200; then
        gpu=H200 run=8b-1m
    fi
    logged "$python" -m benchmarks.trainer_runs --output "$results/$run.json" --folder "$runs" "$run"
    logged "$python" -m benchmarks.plan_memory --gpu "$gpu" "$runs/$run"
    rm -r "$runs"
}

parts=(step decode slice elementwise 8b longest fp8 simulation saves ranks training retrieval memcheck)
(($#)) || set -- "${parts[@]}"
for part; do
    if [[ " ${parts[*]} " != *" $part "* ]]; then
        echo "$0: there is no part '$part'; choose from: ${parts[*]}" >&2
        exit 2
    fi
done
mkdir -p "$results"
for part; do
    : > "$results/$part.log"
    case $part in
        step)
            logged "$python" -m benchmarks.step --output "$results/step.json"
            logged "$python" -m benchmarks.step_report "$results/step.json" docs/images/step-time.png
            ;;
        decode) logged "$python" -m benchmarks.decode --output "$results/decode.json" ;;
        slice) logged "$python" -m benchmarks.model_slice --output "$results/slice.json" ;;
        elementwise) logged "$python" -m benchmarks.elementwise --output "$results/elementwise.json" ;;
        8b) logged "$python" -m benchmarks.trainer_runs --output "$results/8b.json" 8b-{plain,bf16,fp8,cudnn} ;;
        longest) longest ;;
        fp8) logged "$python" -m benchmarks.trainer_runs --output "$results/fp8.json" smollm2-{bf16,fp8} ;;
        simulation) logged "$python" -m benchmarks.simulated_rank --layers 4 --output "$results/simulated_rank.json" ;;
        saves) logged "$python" -m benchmarks.save_stall --output "$results/saves.json" ;;
        ranks)
            logged "$python" -m benchmarks.rank_balance --output "$results/ranks.json"
            logged "$python" -m benchmarks.projected_scaling "$results/ranks.json" docs/images/projected-scaling.png
            ;;
        training) training ;;
        retrieval) logged "$python" -m benchmarks.retrieval --output "$results/retrieval.json" ;;
        memcheck)
            # Without torch's cache every tensor is an allocation of its own, whose ends the sanitizer knows.
            logged env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
                compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
                "$python" -m pytest -m gpu \
                tests/op/test_attention.py::test_packed_documents \
                tests/op/test_flash_msa.py::test_sparse_matches_the_reference
            ;;
    esac
done
exit $status
