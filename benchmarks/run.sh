#!/usr/bin/env bash
# Takes the manual's GPU figures on one 80 GB GPU: benchmarks/run.sh [PART ...], by default all parts.
# $SMOLLM2 names a local copy of SmolLM2-135M for the parts `extension`, `far`, `selection`, `million`, `leads` and `quality`.
# The last two share their runs. $RUNS names a folder for them, to go on after a break.
# $SMOLLM2_INSTRUCT names a local copy of SmolLM2-135M-Instruct for `chat` and `distill`.
# Figures and logs go to $RESULTS, and plots to docs/images. A command that fails does not stop the others.
# Afterwards, `python -m benchmarks.tables` rewrites the tables of docs/benchmarks.md from the figures.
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
    local runs million=(--config launch/recipes/million-one-gpu.yaml --model.index_share FSSS --checkpoint.every 0)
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
    local runs
    runs=$(mktemp -d)
    logged "$python" -m benchmarks.trainer_runs --output "$results/8b-1m.json" --folder "$runs" 8b-1m{,-fp8}
    logged "$python" -m benchmarks.plan_memory --gpu H200 "$runs/8b-1m"
    rm -r "$runs"
}

# Copies these packages' long source files into the folder $1.
long_sources() {
    local folder=$1 site
    site=$("$python" -c 'import numpy; print(numpy.__path__[0])')/..
    shift
    mkdir -p "$folder"
    (cd "$site" && find "$@" -name '*.py' -size +64k -exec cp --parents -t "$folder" {} +)
}

# Trains the recipe $2 with the further arguments, and exports it to $1/export.
exported() {
    logged "$python" -m msa_dist train --config "${@:2}" --output_dir "$1/run" ${SMOLLM2:+--model.path "$SMOLLM2"}
    logged "$python" -m msa_dist export "$1/run" "$1/export"
}

# Trains the recipe $1 with the further arguments, and measures its retrieval.
retrieves() {
    local runs lengths='[32768, 131072, 1048576]'
    runs=$(mktemp -d)
    logged echo "$@"
    exported "$runs" "$@"
    logged "$python" -m msa_dist eval "$runs/export" --data.path python:scipy --seq_len 8192 --sequences 24 \
        --baselines '[]' --passkey.trials 0 --needles.lengths "$lengths" --quotes.lengths "$lengths" \
        --needles.trials 8 --index_candidates "${candidates:-0}" --output_dir "$runs/eval"
    rm -r "$runs"
}

million() {
    local runs lengths='[131072, 1048576]'
    runs=$(mktemp -d)
    exported "$runs" launch/recipes/smollm2-1m.yaml
    logged "$python" -m msa_dist eval "$runs/export" --data.path python:torch --seq_len 8192 --baselines '[]' \
        --passkey.trials 0 --needles.lengths "$lengths" --needles.trials 8 --quotes.lengths "$lengths" \
        --quotes.trials 4 --output_dir "$runs/eval"
    logged cp "$runs/eval/depths.png" docs/images/million.png
    rm -r "$runs"
}

extension() {
    local change yarn='--model.rope={"rope_type": "yarn", "factor": 128, "rope_theta": 100000}'
    for change in --seed=0 --model.rope.rope_theta=5.0e+8 "$yarn" --data.facts=0 --data.quotes=0 --train.reach=32768; do
        retrieves benchmarks/extension.yaml "$change"
    done
    retrieves benchmarks/extension.yaml "$yarn" --train.lr=6e-4
}

far() {
    local change short=(benchmarks/extension.yaml --model.index_dim=32 --model.local_blocks=4 --train.lr=5e-4)
    local rope='rope_type: llama3, factor: 8192, low_freq_factor: 1.0, high_freq_factor: 4.0, max_position_embeddings: 1048576'
    stopping() { echo "--model.rope={$rope, rope_theta: 1.0e+5, original_max_position_embeddings: $1}"; }
    for change in --train.lr={5e-4,2e-4,7e-5} --model.index_dim=64 "$(stopping 1024)" "$(stopping 4096)"; do
        retrieves "${short[@]}" "$(stopping 1900)" "$change"
    done
    retrieves "${short[@]}" "$(stopping 1024)" --model.local_blocks=1
    retrieves "${short[@]}" --model.rope.rope_theta=2.0e+10 --model.local_blocks=1
    retrieves "${short[@]}" "$(stopping 1900)" --model.lora.{rank,alpha}=64 --train.lr=2e-3
    retrieves "${short[@]}" "$(stopping 1900)" --train.distill=0.9 \
        '--stages=[{steps: 96, seq_len: 8192, reach: 8192, batch_size: 4}, {steps: 32}]'
    retrieves benchmarks/extension.yaml --model.rope=null
}

selection() {
    local seed short=(benchmarks/extension.yaml --model.rope.rope_theta=5.0e+9 --train.lr=5e-4)
    keeping() { echo "--stages=[{steps: 72}, {steps: 56, indexers: $1}]"; }
    for seed in 0 1; do
        retrieves "${short[@]}" --seed=$seed
        retrieves "${short[@]}" --seed=$seed --model.index_key_heads=1 --model.index_dim=128
    done
    retrieves "${short[@]}" "$(keeping 19)" --model.index_dim=32
    retrieves "${short[@]}" "$(keeping 14)"
    candidates=128 retrieves "${short[@]}" --model.index_candidates=128
    candidates=512 retrieves "${short[@]}" "$(keeping 22)" --model.index_candidates=512
}

# `leads` tries each change. `quality` measures $VARIANTS with two seeds, on other text and other facts.
# Neither measures again what its JSON file holds.
quality() {
    RUNS=${RUNS:-$(mktemp -d)}
    local runs=$RUNS model=(${SMOLLM2:+--model.path "$SMOLLM2"}) variants
    local recipe=(-- --data.path "$runs/train" --data.include '["*.py"]' --data.workers 4 "${model[@]}")
    local compare=("$python" -m benchmarks.long_context_quality --folder "$runs")
    long_sources "$runs/train" torch transformers numpy
    long_sources "$runs/tuning" scipy
    long_sources "$runs/held-out" sympy pandas
    if [[ $part == leads ]]; then
        logged "${compare[@]}" sparse+{rate,facts} sparse+facts+rate{,+wide,+topk,+wide+topk,+layers,+rewarm,+open,+heads} \
            --trials 40 --sequences 16 \
            --held-out "$runs/tuning" --output "$results/leads.json" "${recipe[@]}"
    else
        read -ra variants <<< "${VARIANTS:-dense+facts sparse+facts+wide+rate quarter+facts+wide+rate}"
        logged "${compare[@]}" "${variants[@]}" --seeds 0 1 --prompt-seed 1 --trials 100 \
            --held-out "$runs/held-out" --output "$results/quality.json" "${recipe[@]}"
    fi
}

defaults() {
    local runs run
    runs=$(mktemp -d)
    long_sources "$runs/train" torch transformers numpy
    long_sources "$runs/held-out" sympy pandas
    for run in recipe 135m 360m; do
        logged "$python" -m benchmarks.defaults "$run" --train "$runs/train" --held-out "$runs/held-out" \
            --folder "$runs/$run" --output "$results/defaults-$run.json"
    done
}

chat() {
    local runs
    runs=$(mktemp -d)
    long_sources "$runs/sources" torch transformers numpy scipy sympy pandas
    logged "$python" -m benchmarks.chat_records "$runs/sources" "$runs/chat.jsonl"
    SECONDS=0
    logged "$python" -m msa_dist train --config launch/recipes/smollm2-chat.yaml --output_dir "$runs/run" \
        --data.path "$runs/chat.jsonl" ${SMOLLM2_INSTRUCT:+--model.path "$SMOLLM2_INSTRUCT"}
    logged echo "The command took $SECONDS s"
    logged "$python" -m msa_dist export "$runs/run" "$runs/export"
    logged cp "$runs/run/metrics.jsonl" "$results/chat.jsonl"
}

# The divergence from the original after the frozen warm-up, and after $STEPS more steps, taught or frozen.
# A step has $BATCH sequences. It is measured on the CPU, since the GPU kernels take no float32.
distill() {
    RUNS=${RUNS:-$(mktemp -d)}
    local runs=$RUNS steps=${STEPS:-200} base=${SMOLLM2_INSTRUCT:-HuggingFaceTB/SmolLM2-135M-Instruct}
    local more=(--model.path "$runs/warm-export" --train.steps "$steps" --train.indexer_lr 1e-3)
    long_sources "$runs/train" torch transformers numpy
    long_sources "$runs/held-out" sympy pandas
    measured() {
        logged "$python" -m msa_dist train --config launch/recipes/smollm2-convert.yaml --output_dir "$runs/$1" \
            --model.dtype bfloat16 --train.batch_size "${BATCH:-8}" --data.path "$runs/train" --data.include '["*.py"]' "${@:2}"
        logged "$python" -m msa_dist export "$runs/$1" "$runs/$1-export"
        logged "$python" -m msa_dist eval "$runs/$1-export" --original "$base" --baselines '[]' \
            --data.path "$runs/held-out" --data.include '["*.py"]' --sequences 8 --passkey.trials 0 \
            --device cpu --dtype float32 --output_dir "$runs/$1-eval"
    }
    measured warm --model.path "$base"
    measured taught "${more[@]}" --warmup.steps 0 --train.distill 1 --train.lr 2e-5 --seed 1
    measured frozen "${more[@]}" --warmup.steps "$steps" --seed 1
}

parts=(step layer dense extension far selection million leads quality defaults chat distill decode generate serving launch tune slice elementwise 8b longest m3 hybrid fp8 simulation saves ranks training retrieval memcheck)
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
        layer) logged "$python" -m benchmarks.step --output "$results/layer.json" --peers cudnn flash-msa \
            --only '^(8K|32K|A|B|C)/(auto(/trained)?/fp8|flash-msa|cudnn)$' ;;
        dense) logged "$python" -m benchmarks.step --output "$results/dense.json" --peers cudnn \
            --only '^(32K|A|B)/(dense|cudnn|window|sinks)' ;;
        extension) extension ;;
        far) far ;;
        selection) selection ;;
        million) million ;;
        leads | quality) quality ;;
        defaults) defaults ;;
        chat) chat ;;
        distill) distill ;;
        decode) logged "$python" -m benchmarks.decode --output "$results/decode.json" ;;
        generate) logged "$python" -m benchmarks.generate --output "$results/generate.json" ;;
        serving) logged "$python" -m benchmarks.serving speed --output "$results/serving.json" ;;
        launch) logged "$python" -m benchmarks.launch --output "$results/launch.json" ;;
        tune)
            logged env MSA_DIST_TILES="$(mktemp -d)" "$python" -m msa_dist tune --heads 64 --kv-heads 4 --from-generic
            ;;
        slice)
            slice=("$python" -m benchmarks.model_slice --settings bf16 fp8 --tokens 131072)
            logged "${slice[@]}" --output "$results/slice.json"
            logged "${slice[@]}" --output "$results/slice-30b.json" --model qwen3-30b-a3b
            ;;
        elementwise) logged "$python" -m benchmarks.elementwise --output "$results/elementwise.json" ;;
        8b) logged "$python" -m benchmarks.trainer_runs --output "$results/8b.json" 8b 30b ;;
        longest) longest ;;
        m3) logged "$python" -m benchmarks.m3_layers --output "$results/m3_layers.json" ;;
        hybrid) logged "$python" -m benchmarks.hybrid --output "$results/hybrid.json" ;;
        fp8) logged "$python" -m benchmarks.trainer_runs --output "$results/fp8.json" smollm2-{bf16,fp8} ;;
        simulation) logged "$python" -m benchmarks.simulated_rank --layers 4 --output "$results/simulated_rank.json" ;;
        saves) logged "$python" -m benchmarks.save_stall --output "$results/saves.json" ;;
        ranks)
            logged "$python" -m benchmarks.rank_balance --output "$results/ranks.json"
            logged "$python" -m benchmarks.projected_scaling "$results/ranks.json" docs/images/projected-scaling.png
            logged "$python" -m benchmarks.rank_balance --dense --tokens 131072 --degrees 8 --rounds 2 \
                --output "$results/ranks-dense.json"
            ;;
        training) training ;;
        retrieval) logged "$python" -m benchmarks.retrieval --output "$results/retrieval.json" ;;
        memcheck)
            # Without torch's cache every tensor is an allocation of its own, whose ends the sanitizer knows.
            logged env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
                compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
                "$python" -m pytest -m gpu \
                tests/op/test_attention.py::test_packed_documents \
                tests/op/test_shared_tiles.py::test_tiles_take_many_edges_and_change_no_output \
                tests/op/test_candidates.py::test_selects_as_the_reference \
                tests/op/test_decode.py::test_decodes_as_the_reference \
                tests/op/test_flash_msa.py::test_sparse_matches_the_reference
            ;;
    esac
done
exit $status
