"""Diffusion LoRAs as kohya and diffusers spell them: reading them for a base, and writing them."""
