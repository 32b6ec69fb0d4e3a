"""OPERA step by step as its description runs, with a full pass of the bare model for every beam and candidate."""

import copy
from collections import Counter, defaultdict
from functools import cache

import oracle
import torch


def opera(model, inputs, limit, shift=None, *, beams=5, candidates=5, scale=50.0, penalty=1.0, threshold=15):
    """The reply, and the steps that were rolled back to. `model` must use eager attention."""
    n_prompt, ends = inputs["input_ids"].shape[1], oracle.ends(model)
    image = (inputs["input_ids"][0] == model.hf_model.config.image_token_id).nonzero()[:, 0]
    counted = n_prompt - len(image) + 1  # the original holds the image as one id

    @cache
    def whole_pass(*tokens):
        output, _ = oracle.run(model, inputs, tokens, shift, output_attentions=True)
        return output.logits[0, -1].clone(), output.attentions[-1][0]

    def logits_of(sequences):
        return torch.stack([whole_pass(*tokens)[0] for tokens in sequences])

    def judge(tokens):
        rows = whole_pass(*tokens)[1].max(0).values
        rows = rows / rows.sum(1, keepdim=True)
        window = scale * rows[n_prompt:, n_prompt:]
        columns = torch.stack([1e-7 * window[j:, j].prod() for j in range(len(tokens))]).half()
        bonus = rows[-1, image[0] : image[-1] + 1].sum()
        return penalty * (bonus if len(tokens) <= 10 else -columns.max().float()), int(columns.argmax())

    state = {"sequences": [[]] * beams, "scores": [0.0] + [-1e9] * (beams - 1), "finished": [], "picks": []}
    snapshots, histories = [], [[] for _ in range(beams)]
    used, rejected, rollbacks = Counter(), defaultdict(list), []
    while True:
        step, raw = len(state["sequences"][0]), logits_of(state["sequences"])
        logits = torch.full_like(raw, -999.0)
        for beam, tokens in enumerate(state["sequences"]):
            locations = []
            for token in raw[beam].topk(candidates).indices.tolist():
                change, location = judge([*tokens, token])
                logits[beam, token] = raw[beam, token] + change
                locations.append(location)
            histories[beam].append(int(torch.tensor(locations).mode().values))
        summary = int(torch.tensor([history[-1] for history in histories]).mode().values)
        snapshots.append(copy.deepcopy(state))

        if summary >= 10 and all(history.count(summary) > threshold for history in histories):
            target = summary + 1 if used[summary + 1] < candidates else summary
            if used[target] < candidates:
                used[target] += 1
                assert target < step
                rollbacks.append(target)
                rejected[target] += snapshots[target + 1]["picks"]
                rejected = defaultdict(list, {at: pairs for at, pairs in rejected.items() if at <= target})
                snapshots, histories = snapshots[: target + 1], [history[: target + 1] for history in histories]
                state, step = copy.deepcopy(snapshots[-1]), target
                logits = logits_of(state["sequences"])
                for beam, token in rejected[target]:
                    logits[beam, token] = logits[beam].min()

        totals = (logits.log_softmax(1) + torch.tensor(state["scores"])[:, None]).flatten()
        following = {"sequences": [], "scores": [], "finished": state["finished"], "picks": []}
        for rank, index in enumerate(totals.topk((1 + len(ends)) * beams).indices.tolist()):
            beam, token = divmod(index, logits.shape[1])
            sequence = [*state["sequences"][beam], token]
            if token in ends or step + 1 == limit:
                length = counted + len([each for each in sequence if each not in ends])
                following["finished"] += [(float(totals[index]) / length, sequence)] * (rank < beams)
            elif len(following["picks"]) < beams:
                following["sequences"].append(sequence)
                following["scores"].append(float(totals[index]))
                following["picks"].append((beam, token))
        state = following
        best = state["finished"] = sorted(state["finished"], key=lambda entry: -entry[0])[:beams]
        if step + 1 == limit or (len(best) == beams and totals.max() / (counted + step + 1) <= best[-1][0]):
            return oracle.text(model, best[0][1]), rollbacks
