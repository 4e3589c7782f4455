"""Llama, and the models that share its decoder: Mistral and SmolLM."""

from jiuzhang_cli.families.family import Family, ModelType, Published

FAMILY = Family(
    "Llama",
    model_types={
        "llama": ModelType("llama.configs:llama"),
        "mistral": ModelType(
            "llama.configs:mistral",
            tokenizer="TokenizersBackend",
            overrules_tokenizer=True,
            check_tokenizer="llama.formats:refuse_mended_words",
        ),
    },
    gguf={"llama": "llama.formats:GGUF"},
    word_rules={
        **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), "llama.formats:LLAMA3_WORDS"),
        **dict.fromkeys(("tekken", "pixtral"), "llama.formats:TEKKEN_WORDS"),
        "smollm": "llama.formats:SMOLLM_WORDS",
    },
    tokenizers={"LlamaTokenizer": "llama.formats:TOKENIZER", "CodeLlamaTokenizer": "llama.formats:CODE_TOKENIZER"},
    call_formats=("llama.formats:LLAMA_CALLS", "llama.formats:MISTRAL_CALLS", "llama.formats:MISTRAL_LISTED_CALLS"),
    aliases={
        "smollm2": Published("HuggingFaceTB/SmolLM2-135M-Instruct", "text", 269_000_000, "Apache-2.0"),
        "smollm2-360m": Published("HuggingFaceTB/SmolLM2-360M-Instruct", "text", 724_000_000, "Apache-2.0"),
        "smollm2-1.7b": Published(
            "HuggingFaceTB/SmolLM2-1.7B-Instruct", "text", 3_420_000_000, "Apache-2.0", draft="smollm2"
        ),
    },
)
