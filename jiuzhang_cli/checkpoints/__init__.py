"""Finding, downloading and reading configs, weights and tokenizers."""
