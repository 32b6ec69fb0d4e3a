#!/usr/bin/env bash
# Remakes a fit that ships in the package, and its results. On a CPU it takes most of a day.
#   benchmarks/remake_shipped.sh 256M|500M DATA WORK
# DATA is the folder of real test data that docs/contributing.md describes. The same command resumes from WORK.
set -euo pipefail
size=$1 data=$2 work=$3 here=$(dirname "$0")
model=(--model "HuggingFaceTB/SmolVLM-$size-Instruct" --dtype float32)
shipped=$here/../ictlens/shipped/smolvlm-${size%M}m
steering=$work/steering.safetensors
mkdir -p "$work" "$shipped"

[ -f "$steering" ] || ictlens fit "${model[@]}" --no-tiling --images "$data/coco/images" \
  --boxes "$data/coco/instances.json" --exclude "$data/pope/coco_pope_random.json" --limit 250 --out "$steering"
cp "$steering" "$shipped/"

score() { ictlens eval "${model[@]}" --steering "$steering" --out "$work/results" "$@"; }
ours=ict,ict-plus,look-again,ict-plus+look-again
yes_no=(--method "$ours,ict-image,ict-object,vcd,vicrop")
for name in pai vista vicrop_half; do yes_no+=(--method "$here/tuned.py:$name"); done

for sampling in balanced adversarial; do
  ictlens questions "$data/coco/instances.json" --sampling $sampling --out "$work/$sampling.jsonl"
done
score --images "$data/coco/images" --questions "$work/balanced.jsonl" --questions "$work/adversarial.jsonl" "${yes_no[@]}"

pope=(--images "$data/coco_pope/images")
for file in "$data"/coco_pope/coco_*pope_*.json; do pope+=(--questions "$file"); done
[ "$size" = 500M ] || pope+=(--method opera)
score "${pope[@]}" "${yes_no[@]}"

score --images "$data/coco/images" --chair "$data/coco/instances.json" --captions "$data/coco/captions.json" \
  --words "$data/chair/synonyms.txt" --method "$ours,vcd" --limit 100 --max-new-tokens 128

if [ "$size" = 500M ]; then
  ictlens transfer --steering smolvlm-256m "${model[@]}" --no-tiling --images "$data/coco/images" \
    --exclude "$data/pope/coco_pope_random.json" --limit 100 --out "$work/carried.safetensors"
  python "$here/transfer_study.py" "$work" "$data/coco/images"
fi
cp "$work"/results/{results,settings,seconds}.json "$shipped/"
