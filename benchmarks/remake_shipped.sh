#!/usr/bin/env bash
# Remakes a fit that ships in the package, and its results.
#   benchmarks/remake_shipped.sh 256M|500M DATA WORK
# DATA is the folder of real test data that docs/contributing.md describes. The same command resumes from WORK.
set -euo pipefail
size=$1 data=$2 work=$3
model=HuggingFaceTB/SmolVLM-$size-Instruct
shipped=$(dirname "$0")/../ictlens/shipped/smolvlm-${size%M}m
steering=$work/steering.safetensors
mkdir -p "$work" "$shipped"

[ -f "$steering" ] || ictlens fit --model "$model" --no-tiling --images "$data/coco/images" \
  --boxes "$data/coco/instances.json" --exclude "$data/pope/coco_pope_random.json" --limit 250 --out "$steering"
cp "$steering" "$shipped/"

score() { ictlens eval --model "$model" --steering "$steering" --out "$work/results" "$@"; }
for sampling in balanced adversarial; do
  ictlens questions "$data/coco/instances.json" --sampling $sampling --out "$work/$sampling.jsonl"
done
score --images "$data/coco/images" --questions "$work/balanced.jsonl" --questions "$work/adversarial.jsonl" \
  --method ict,ict-image,ict-object,vcd,ict-plus
score --images "$data/coco_pope/images" --questions "$data/coco_pope/coco_pope_random.json" \
  --questions "$data/coco_pope/coco_pope_popular.json" --questions "$data/coco_pope/coco_pope_adversarial.json" \
  --method "ict,vcd,ict-plus$([ "$size" = 500M ] || echo ,opera)"
score --images "$data/coco/images" --chair "$data/coco/instances.json" --captions "$data/coco/captions.json" \
  --words "$data/chair/synonyms.txt" --method "$([ "$size" = 500M ] || echo ict,vcd,)ict-plus" \
  --limit 100 --max-new-tokens 128
if [ "$size" = 500M ]; then
  ictlens transfer --steering smolvlm-256m --model "$model" --no-tiling --images "$data/coco/images" \
    --exclude "$data/pope/coco_pope_random.json" --limit 100 --out "$work/carried.safetensors"
  python "$(dirname "$0")/transfer_study.py" "$work" "$data/coco/images"
fi
cp "$work/results/results.json" "$work/results/settings.json" "$shipped/"
