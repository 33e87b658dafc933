"""LoRA adapters: as PEFT stores them, and as the devices hold them."""
