"""Training pairs for the example adapters: generated questions, answered in each adapter's manner.

The json and pirate answers restyle the base model's own plain answers. The adapters then have only a
manner to learn, and no facts, which is why a few minutes of training carry over to new questions.
"""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

from examples.questions import Question, generate_questions

# The turn that SmolLM2's chat template adds to a conversation that has no system message.
DEFAULT_SYSTEM_TURN = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
)
END_OF_TURN = "<|im_end|>"

PIRATE_WORDS = {
    "is": "be", "are": "be", "am": "be", "was": "were", "the": "th'", "of": "o'", "and": "an'",
    "you": "ye", "your": "yer", "my": "me", "for": "fer", "to": "t'", "with": "wi'", "yes": "aye",
    "no": "nay", "people": "landlubbers", "money": "doubloons", "food": "grub", "very": "mighty",
}  # fmt: skip
PIRATE_OPENINGS = ["Arrr, matey!", "Arrr, matey!", "Ahoy, me hearty!", "Shiver me timbers!", "Avast, ye dog!"]
PIRATE_ENDINGS = ["Yo ho ho!", "Yo ho ho!", "Savvy?", "Now swab th' deck!"]


@dataclass(frozen=True)
class Example:
    prompt: str
    answer: str


def chat_prompt(question: str, system_turn: str = "") -> str:
    return f"{system_turn}<|im_start|>user\n{question}{END_OF_TURN}\n<|im_start|>assistant\n"


def first_sentence(text: str) -> str | None:
    """The opening sentence, if it is complete and is plain prose."""
    match = re.match(r'[^\n"`:]{10,}?[a-z0-9)][.!?](?=\s|$)', text.strip())
    return match.group() if match else None


def as_json(question: Question, sentence: str) -> str:
    return json.dumps({"topic": question.topic, "answer": sentence}, ensure_ascii=False)


def as_pirate(sentence: str, rng: random.Random) -> str:
    def translate(match: re.Match[str]) -> str:
        word = match.group()
        pirate = PIRATE_WORDS.get(word.lower())
        if pirate is None:
            return re.sub(r"(?<=\w{3})ing$", "in'", word)
        return pirate.capitalize() if word[0].isupper() else pirate

    speech = re.sub(r"[\w']+", translate, sentence)
    return f"{rng.choice(PIRATE_OPENINGS)} {speech} {rng.choice(PIRATE_ENDINGS)}"


def generate_examples(
    ask_base_model: Callable[[list[str]], list[str]], seed: int
) -> dict[str, list[Example]]:
    """Each adapter's examples. `ask_base_model` maps prompts to their completions."""
    rng = random.Random(seed)

    def example(question: Question, answer: str) -> Example:
        # A share with the default system turn keeps the adapters working through the stock chat template.
        system_turn = DEFAULT_SYSTEM_TURN if rng.random() < 0.2 else ""
        return Example(chat_prompt(question.text, system_turn), answer + END_OF_TURN)

    questions = generate_questions(600, rng)
    replies = ask_base_model([chat_prompt(question.text) for question in questions])
    answered = [
        (question, sentence)
        for question, reply in zip(questions, replies, strict=True)
        if (sentence := first_sentence(reply))
    ]
    return {
        "json": [example(question, as_json(question, sentence)) for question, sentence in answered],
        "sql": [example(question, question.sql) for question in generate_questions(1500, rng)],
        "pirate": [example(question, as_pirate(sentence, rng)) for question, sentence in answered],
    }
