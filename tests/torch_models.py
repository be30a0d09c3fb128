"""Small random transformers models, as independent answers."""

import json
import shutil

import numpy as np
from support import REFERENCE

IDS = np.random.default_rng(0).integers(512, size=60).tolist()


def random_model(folder, options, **saving):
    import torch
    import transformers

    values = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
        "max_position_embeddings": 128,
        "eos_token_id": 2,
    }
    text = json.dumps(values | options)
    folder.mkdir()
    (folder / "config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        # Its own initialisation has zero biases and nearly flat attention, which hide mistakes.
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    model.save_pretrained(folder, **saving)
    (folder / "config.json").write_text(text)
    shutil.copy(REFERENCE / "olmo-tied" / "tokenizer.json", folder)
    return model


def their_logits(model, ids=IDS):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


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
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def open_with_peft(base, folder):
    import peft

    return peft.PeftModel.from_pretrained(their_model(base), folder).eval()
