"""Train the demo's three LoRA adapters with PEFT, on generated data.

python -m examples.train_adapters [--only pirate] [--output FOLDER]
"""

import argparse
import json
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from examples.questions import HELD_OUT
from examples.training_data import DEFAULT_SYSTEM_TURN, Example, chat_prompt, generate_examples

MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEED = 0
BATCH_SIZE = 8
GENERATION_BATCH_SIZE = 64
LEARNING_RATE = 1.5e-3
LORA_ALPHA = 16
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Recipe:
    rank: int
    target_modules: tuple[str, ...]
    epochs: int


# Ranks and targets differ so that the demo's batch is a really mixed one. Each file stays under 3 MB.
RECIPES = {
    "json": Recipe(rank=8, target_modules=("q_proj", "v_proj", "down_proj"), epochs=1),
    "sql": Recipe(rank=12, target_modules=ATTENTION, epochs=2),
    "pirate": Recipe(rank=4, target_modules=ATTENTION + MLP, epochs=2),
}


def load_base_model() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL_ID, dtype=torch.float32)


@torch.inference_mode()
def complete(model: Any, tokenizer: Any, prompts: list[str], max_new_tokens: int) -> list[str]:
    completions = []
    for start in tqdm(range(0, len(prompts), GENERATION_BATCH_SIZE), desc="answering", leave=False):
        batch = prompts[start : start + GENERATION_BATCH_SIZE]
        inputs = tokenizer(batch, padding=True, padding_side="left", return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        completions += tokenizer.batch_decode(
            output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
        )
    return completions


def shuffled_batches(examples: list[Example], rng: random.Random) -> list[list[Example]]:
    """One epoch. Examples of about the same length share a batch, since padding costs as much as text."""
    ordered = sorted(examples, key=lambda example: len(example.prompt + example.answer) + rng.gauss(0, 20))
    batches = [ordered[start : start + BATCH_SIZE] for start in range(0, len(ordered), BATCH_SIZE)]
    rng.shuffle(batches)
    return batches


def answer_loss(model: Any, tokenizer: Any, batch: list[Example]) -> torch.Tensor:
    texts = [example.prompt + example.answer for example in batch]
    inputs = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    is_answer = inputs.attention_mask.bool()
    for row, example in enumerate(batch):
        is_answer[row, : len(tokenizer.encode(example.prompt))] = False
    hidden = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
    # The output head is a fifth of the model, so it runs only where an answer token comes next.
    logits = model.get_output_embeddings()(hidden[:, :-1][is_answer[:, 1:]])
    return torch.nn.functional.cross_entropy(logits, inputs.input_ids[is_answer])


def train(name: str, recipe: Recipe, examples: list[Example], tokenizer: Any) -> Any:
    torch.manual_seed(SEED)
    rng = random.Random(SEED)
    config = LoraConfig(r=recipe.rank, lora_alpha=LORA_ALPHA, target_modules=list(recipe.target_modules))
    model = get_peft_model(load_base_model(), config)
    batches = [batch for _ in range(recipe.epochs) for batch in shuffled_batches(examples, rng)]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE, weight_decay=0.0)
    schedule = get_linear_schedule_with_warmup(optimizer, 5, len(batches))  # type: ignore[no-untyped-call]
    progress = tqdm(batches, desc=f"training {name}")
    for batch in progress:
        loss = answer_loss(model, tokenizer, batch)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    return model


def save(model: Any, recipe: Recipe, folder: Path) -> None:
    """Write PEFT's format, in bfloat16 and without the model card that `save_pretrained` adds."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: weight.bfloat16() for name, weight in get_peft_model_state_dict(model).items()}
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {
        "base_model_name_or_path": MODEL_ID,
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": recipe.rank,
        "lora_alpha": LORA_ALPHA,
        "target_modules": recipe.target_modules,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def show_held_out_answers(folder: Path, tokenizer: Any) -> None:
    """Ask the adapter as it was saved, rounding included."""
    model = PeftModel.from_pretrained(load_base_model(), folder)
    prompts = [chat_prompt(question, turn) for question in HELD_OUT for turn in ("", DEFAULT_SYSTEM_TURN)]
    answers = complete(model, tokenizer, prompts, max_new_tokens=64)
    for question, plain, with_system in zip(HELD_OUT, answers[::2], answers[1::2], strict=True):
        print(f"{question}\n    no system turn: {plain}\n    default system: {with_system}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo's LoRA adapters.")
    parser.add_argument("--only", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "adapters")
    args = parser.parse_args()

    started = time.monotonic()
    tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)
    examples = generate_examples(lambda prompts: complete(load_base_model(), tokenizer, prompts, 36), SEED)
    for name in args.only:
        model = train(name, RECIPES[name], examples[name], tokenizer)
        save(model, RECIPES[name], args.output / name)
        show_held_out_answers(args.output / name, tokenizer)
    print(f"Wrote {', '.join(args.only)} to {args.output} in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
