#!/usr/bin/env bash
# A real Hugging Face model goes in, is fine-tuned, stopped and resumed, and comes out again. Before and after,
# our float32 logits must be those of transformers. It downloads the model, and needs torch and transformers.
#
#   huggingface_round_trip.sh OPTIONS [key=value ...]
#
#   --model NAME              a hub name or a folder (default HuggingFaceTB/SmolLM2-135M-Instruct)
#   --torch-python PROGRAM    a Python that has torch and transformers; default: the one that runs the trainer
#   --output FOLDER           a new folder, which is kept; default: a temporary one
#   --tolerance T             for the largest difference of a logit (default 1e-3)
#   --dry-run                 print the commands, and do nothing
#
# The key=value arguments go to the trainer.

opt_model=HuggingFaceTB/SmolLM2-135M-Instruct opt_torch_python='' opt_output='' opt_tolerance=1e-3
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"
parse_options "$@"

make_scratch
out=${opt_output:-$scratch}
torch_python=${opt_torch_python:-$PYTHON}
logits=$REPOSITORY/end_to_end/huggingface_logits.py
config=$out/imported/config.yml
checkpoints=$out/finetune/checkpoints
$dry_run || "$torch_python" -c 'import torch, transformers' ||
  die "$torch_python lacks torch or transformers. Install them, or name another with --torch-python."

# same_logits MODEL STEP
same_logits() {
  run "$torch_python" "$logits" record "$1" "$scratch/logits.npz"
  run "$PYTHON" "$logits" compare "$scratch/logits.npz" "$config" "$2" --tolerance "$opt_tolerance"
}

# train_until STEPS
train_until() {
  run "$PYTHON" -m MaxText.train "$config" run_name=finetune "base_output_directory=$out" "steps=$1" \
    learning_rate_schedule_steps=4 max_target_length=32 per_device_batch_size=1 dtype=float32 \
    save_checkpoint_on_start=false "metrics_file=$out/metrics.jsonl" ${arguments[@]+"${arguments[@]}"}
}

echo "== Import"
run "$PYTHON" -m MaxText.ckpt import "$opt_model" "$out/imported"
same_logits "$opt_model" "$out/imported/0"

echo "== Fine-tune, stop and resume"
train_until 2
train_until 4
run "$PYTHON" -m MaxText.ckpt verify "$checkpoints"
if ! $dry_run; then
  trained=$(grep -c learning/loss "$out/metrics.jsonl")
  ((trained == 4)) || { echo "FAILED: $trained steps were trained, so it did not resume." >&2 && exit 1; }
fi

echo "== Export"
run "$PYTHON" -m MaxText.ckpt export "$checkpoints" "$out/exported"
same_logits "$out/exported" "$checkpoints"
$dry_run || echo PASSED
