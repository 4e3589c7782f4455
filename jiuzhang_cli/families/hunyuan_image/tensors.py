"""The groups of tensors in the checkpoint. All are in one set of files, so each part says which it leaves unread."""

LAYERS = ("model.wte.weight", "model.layers.*")
TEXT_HEAD = ("model.ln_f.weight", "lm_head.weight")
LATENTS_IN = ("timestep_emb.*", "time_embed.*", "patch_embed.*")
LATENTS_OUT = ("time_embed_2.*", "final_layer.*")
DISTILLED = ("guidance_emb.*", "timestep_r_emb.*")
TOWER = ("vision_model.embeddings.*", "vision_model.encoder.*", "vision_model.post_layernorm.*", "vision_aligner.*")
VAE_ENCODER = ("vae.encoder.*",)
VAE_DECODER = ("vae.decoder.*",)
NEVER_READ = ("vision_model.head.*",)  # SigLIP2's pooling head

GROUPS = (LAYERS, TEXT_HEAD, LATENTS_IN, LATENTS_OUT, DISTILLED, TOWER, VAE_ENCODER, VAE_DECODER, NEVER_READ)


def all_but(*read: tuple[str, ...]) -> tuple[str, ...]:
    """List the patterns of every group of tensors but these."""
    return tuple(pattern for group in GROUPS if group not in read for pattern in group)
