"""Fine-tuning, by LoRA or of every weight. Start at loop.py, and at trainer.py for the devices."""
