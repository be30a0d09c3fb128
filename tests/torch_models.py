"""Small random transformers models, as independent answers."""

import tempfile
from pathlib import Path

import numpy as np
from small_models import IDS, noise, random_tensor, write_config, write_model
from support import log_softmax


def random_model(folder, options, **saving):
    """The model of `small_models.write_model`, as transformers itself builds and saves it."""
    import torch
    import transformers

    write_config(folder, options)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(torch.from_numpy(random_tensor(name, parameter.shape)))
    if any(".experts." in name for name in model.state_dict()):
        # The values follow the names in a file, and transformers renames and fuses those.
        with tempfile.TemporaryDirectory() as scratch:
            model.load_state_dict(their_model(write_model(Path(scratch), options)).state_dict())
    model.save_pretrained(folder, **saving)
    write_config(folder, options)  # in its own spelling
    return model


def their_logits(model, ids=IDS):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def their_greedy(model, prompt, count, bias=0):
    """Tokens chosen with `bias` added to the logits, and their log-probabilities without it."""
    tokens, logprobs = [], []
    for _ in range(count):
        logits = their_logits(model, prompt + tokens)[-1]
        tokens.append(int((logits + bias).argmax()))
        logprobs.append(log_softmax(logits)[tokens[-1]])
    return {"tokens": tokens, "logprobs": np.array(logprobs)}


def their_model(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(report.values())
    return model


def train_with_peft(model, folder, **options):
    """As if trained: everything that peft would train is moved at random."""
    import peft
    import torch

    config = peft.LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM", **options)
    adapted = peft.get_peft_model(model, config).eval()
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            change = torch.from_numpy(noise(name, parameter.shape))
            # peft's own first factors would follow torch's seed, and so could not be recorded.
            parameter.data.copy_(0.08 * change if "lora_" in name else parameter + 0.05 * change)
    adapted.save_pretrained(folder)
    return adapted


def open_with_peft(base, folder):
    import peft

    return peft.PeftModel.from_pretrained(their_model(base), folder).eval()
