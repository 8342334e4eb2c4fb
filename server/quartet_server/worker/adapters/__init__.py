"""A pod's LoRA adapters. `files` keeps every listed one on the disk and checked, and `memory` loads those in use."""
