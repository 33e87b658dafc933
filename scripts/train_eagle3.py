"""Trains a small EAGLE-3 head for a chat model, in some minutes on a CPU, to show that drafting with one pays.

    scripts/run python scripts/train_eagle3.py MODEL DESTINATION --torch-python PATH

meshserve writes the model's answers to simple questions, and torch then fits the head to the model's probabilities on
them. PATH is the interpreter of a separate environment that has torch and transformers. The head is of use only on
questions of this kind. `bench_speculation.py` asks about other topics than these.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

TOPICS = """
rivers volcanoes music chess coffee trains whales deserts clocks paper forests comets bicycles cheese castles
language mountains electricity penguins rain painting medicine ships gold farming the_moon libraries spiders football
tea computers snow lions cities salt history oceans flowers money robots dreams islands photography wind horses
mathematics earthquakes rice theatre magnets coral airplanes vaccines wood stars cats democracy chocolate caves radio
dinosaurs light pottery wolves rockets cotton memory fire ants poetry steel lakes yoga printing gravity mushrooms
schools diamonds birds soap"""
QUESTIONS = [
    *("Tell me something about {}.", "Tell me about {}.", "What should I know about {}?", "Explain {} to me."),
    *("Tell me an interesting fact about {}.", "Why do people care about {}?", "Describe {} in a paragraph."),
    "Tell me something about the history of {}.",
]
ANSWER_TOKENS = 112
DRAFT_VOCAB_SIZE = 4096
EPOCHS = 8
BATCH_SIZE = 4


def write_answers(model: str, file: Path) -> None:
    from meshserve import LLM, SamplingParams

    questions = [question.format(topic.replace("_", " ")) for topic in TOPICS.split() for question in QUESTIONS]
    chats = [[{"role": "user", "content": question}] for question in questions]
    with LLM(model, dtype="bfloat16") as llm:
        results = llm.chat(chats, SamplingParams(temperature=0.3, max_tokens=ANSWER_TOKENS))
    file.write_text(json.dumps([[result.prompt_token_ids, result.outputs[0].token_ids] for result in results]))


def train(model_name: str, file: Path) -> None:
    """Runs in the torch environment."""
    import torch
    from safetensors.torch import save_file
    from torch.nn.utils.rnn import pad_sequence
    from torch_eagle3 import Eagle3
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16).requires_grad_(False)
    examples = sorted(json.loads(file.read_text()), key=lambda example: sum(map(len, example)))
    counts = torch.tensor([token for _, answer in examples for token in answer]).bincount(
        minlength=model.config.vocab_size
    )
    vocabulary = counts.topk(DRAFT_VOCAB_SIZE).indices.sort().values
    stored = model.config.to_dict() | {"num_hidden_layers": 1, "draft_vocab_size": DRAFT_VOCAB_SIZE}
    stored |= {"architectures": ["LlamaForCausalLMEagle3"], "tie_word_embeddings": False, "fc_norm": True}
    head = Eagle3(stored)
    head.d2t = vocabulary - torch.arange(DRAFT_VOCAB_SIZE)
    # With so little text, the model's own output head is a better one than could be learned.
    head.lm_head.weight.data = model.lm_head.weight[vocabulary].float()
    head.lm_head.requires_grad_(False)

    batches = []
    for first in range(0, len(examples), BATCH_SIZE):
        own = examples[first : first + BATCH_SIZE]
        ids = pad_sequence([torch.tensor(prompt + answer) for prompt, answer in own], batch_first=True)
        in_answer = pad_sequence([torch.arange(len(p + a)) >= len(p) for p, a in own], batch_first=True)[:, 1:]
        states = model.model(ids, output_hidden_states=True).hidden_states
        batches.append(
            (model.model.embed_tokens(ids[:, 1:]), [each[:, :-1] for each in states], states[-1][:, 1:], in_answer)
        )

    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, EPOCHS * len(batches), pct_start=0.05)
    for epoch in range(EPOCHS):
        agreed = []
        for number in torch.randperm(len(batches)):
            embedded, hidden_states, last, in_answer = batches[number]
            with torch.autocast("cpu", torch.bfloat16):
                wanted = (head.lm_head(last[in_answer]).float() * 2).softmax(-1)
                merged = head.merge(hidden_states)
                states, logits = head(embedded, merged)
                # Later draft tokens come from its own states, so it learns from those too.
                _, later_logits = head(embedded, torch.cat([merged[:, :1], states[:, :-1]], 1))
            losses = [
                torch.nn.functional.cross_entropy(each[in_answer].float(), wanted) for each in (logits, later_logits)
            ]
            (losses[0] + losses[1] / 2).backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            agreed.append((logits[in_answer].argmax(-1) == wanted.argmax(-1)).float().mean())
        print(f"Epoch {epoch + 1}: {torch.stack(agreed).mean():.0%} of first draft tokens are the model's.", flush=True)
    (file.parent / "config.json").write_text(json.dumps(stored))
    save_file(head.bfloat16().state_dict(), file.parent / "model.safetensors", {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("destination", type=Path)
    role = parser.add_mutually_exclusive_group(required=True)
    role.add_argument("--torch-python", metavar="PATH")
    role.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    file = arguments.destination / "answers.json"
    if arguments.as_peer:
        train(arguments.model, file)
        return
    arguments.destination.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        write_answers(arguments.model, file)
    subprocess.run(
        [arguments.torch_python, sys.argv[0], arguments.model, arguments.destination, "--as-peer"], check=True
    )


if __name__ == "__main__":
    main()
