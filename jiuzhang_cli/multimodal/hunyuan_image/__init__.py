"""How HunyuanImage-3.0 lays out a prompt and its references, whether it then writes or draws."""
