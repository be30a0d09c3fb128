"""LoRA adapters: PEFT's folders, and putting one on a model or into a checkpoint."""
