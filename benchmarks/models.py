"""The models and corpora of the wide benchmark. Those that are made are made once in a folder."""

from itertools import cycle

import qkov
from qkov.training.sources import standard_library

ON_THE_HUB = {
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-70m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
NAMES = ["toy", "pythia", "smollm2", "medium"]


def source(name, folder):
    path = folder / name
    if name == "toy":
        qkov.train(output=path, steps=300)
    elif name == "medium" and not path.exists():
        import transformers

        config = transformers.GPT2Config(n_layer=24, n_head=16, n_embd=1024)
        transformers.set_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(path)
        transformers.AutoTokenizer.from_pretrained(ON_THE_HUB["gpt2"]).save_pretrained(path)
    return ON_THE_HUB.get(name, str(path))


def corpus(folder, megabytes):
    """Python's standard library, over and over."""
    path = folder / f"{megabytes}MB.txt"
    if not path.exists():
        with path.open("wb") as file:
            for text in cycle(standard_library()):
                if file.tell() >= megabytes * 1e6:
                    break
                file.write(text.encode())
    return path
