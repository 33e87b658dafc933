"""Writes the drafts and logits of `tests/tiny_heads.py`, from transformers' MTP layer and a torch EAGLE-3 head.

From the repository's root, in an environment with torch, transformers, Pillow and ml_dtypes:

    python -m tests.references.make_heads
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers.modeling_layers import MtpLayer

from scripts.torch_eagle3 import Eagle3
from tests import tiny_heads
from tests.references.make import load_model
from tests.references.make_recent import kind_of
from tests.tiny_heads import DRAFT_TOKENS, EAGLE_HEADS, FORCED_TOKENS, MTP_HEADS, write_model_with_head
from tests.tiny_models import VOCAB_SIZE

LOGITS_KEPT = 16


def as_torch(tensors):
    return {key: torch.from_numpy(x if key == "d2t" else x.astype(np.float32)) for key, x in tensors.items()}


def eagle(name, model):
    """Returns what makes the head's first states of the model's, its step, and the ids of its logits."""
    tensors = as_torch(tiny_heads.eagle_tensors(name))
    table = tensors.pop("embed_tokens.weight", model.get_input_embeddings().weight)
    head = Eagle3(EAGLE_HEADS[name]).eval()
    head.load_state_dict({key.replace("layers.0", "midlayer"): x for key, x in tensors.items() if key != "t2d"})
    return head.merge, lambda ids, states: head(table[ids], states), head.d2t + torch.arange(len(head.d2t))


def mtp(name, model):
    number, (layer, *others) = MTP_HEADS[name]
    decoder = model.get_decoder()
    tensors = as_torch(tiny_heads.mtp_tensors(name))
    head = MtpLayer(decoder.config, type(decoder.layers[number]), type(decoder.norm), number).eval()
    modules = zip(("eh_proj", "enorm", "hnorm", "post_norm"), others, strict=True)
    state = {f"{ours}.weight": tensors.pop(f"{theirs}.weight") for ours, theirs in modules}
    state |= {key.replace(layer, "mtp_block"): x for key, x in tensors.items()}

    def stacked(projection):
        keys = [key for key in state if re.search(rf"\.experts\.\d+\.{projection}", key)]
        return torch.stack([state.pop(key) for key in sorted(keys, key=lambda key: int(key.split(".")[3]))])

    state["mtp_block.mlp.experts.gate_up_proj"] = torch.cat([stacked("gate_proj"), stacked("up_proj")], 1)
    state["mtp_block.mlp.experts.down_proj"] = stacked("down_proj")
    head.load_state_dict(state)

    def step(ids, states):
        positions = torch.arange(ids.shape[1])[None]
        mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        rotation = decoder.rotary_emb(states, positions.expand(3, 1, -1) if "qwen" in name else positions)
        states = head(decoder.embed_tokens(ids), states, rotation, mask, positions, None)
        return states, model.lm_head(states)

    return lambda hidden_states: hidden_states[-1], step, torch.arange(decoder.config.vocab_size)


@torch.no_grad()
def case_of(name, model, prompt):
    merge, step, token_ids = (mtp if name in MTP_HEADS else eagle)(name, model)
    whole = list(prompt)
    drafts = {}
    for forced in FORCED_TOKENS:
        outputs = model(input_ids=torch.tensor([whole]), output_hidden_states=True)
        whole.append(forced if name == "eagle3_speculators" else int(outputs.logits[0, -1].argmax()))
        ids = whole[1:]
        states = merge(outputs.hidden_states)
        for number in range(DRAFT_TOKENS):
            next_states, logits = step(torch.tensor([ids]), states)
            if number == 0:
                first_logits = logits[0, -4:, :LOGITS_KEPT]
            ids.append(int(token_ids[logits[0, -1].argmax()]))
            states = torch.cat([states, next_states[:, -1:]], 1)
        drafts[len(whole)] = ids[-DRAFT_TOKENS:]
    logits = first_logits.double().numpy().round(5).tolist()
    return {"prompt": prompt, "output": whole[len(prompt) :], "drafts": drafts, "logits": logits}


if __name__ == "__main__":
    rng = np.random.RandomState(1)
    prompts = [rng.randint(VOCAB_SIZE, size=length).tolist() for length in (7, 45)]
    references = {}
    for name in (*EAGLE_HEADS, *MTP_HEADS):
        with tempfile.TemporaryDirectory() as folder:
            write_model_with_head(name, folder)
            model = load_model(folder, kind_of(name)) if name in MTP_HEADS else load_model(folder)
            references[name] = [case_of(name, model, prompt) for prompt in prompts]
    Path(__file__).with_name("heads.json").write_text(json.dumps(references, separators=(",", ":")) + "\n")
