"""Domain adaptation by Diffusion-OT."""
