"""What text and pictures share: prompts with pictures in them, reading those pictures, and running their encoders."""
