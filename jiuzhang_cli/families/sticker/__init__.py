"""The rules that word the warnings of the bundled model, `sticker`. They decide no pixel."""
