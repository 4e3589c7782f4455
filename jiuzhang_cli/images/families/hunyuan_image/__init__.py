"""Drawing with HunyuanImage-3.0. Its template and references are in `multimodal/hunyuan_image`."""
